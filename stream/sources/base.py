"""The interface that every input connector implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import polars as pl

from pagecast.stream.formats.parser import Parser


class Source(ABC):
    """Input that is read in batches of `RECORD_SCHEMA` rows. A subclass implements `read_batch`.

    Attributes:
        is_pipe: Whether reading may block until a writer sends more.
        name: The path or description by which messages and rejected records refer to it.
        has_ended: Whether it will never have more records.
        size_bytes: Its size when it was created, or 0 if that is unknown.
        offset: How many of those bytes have been read, or 0 if that is unknown.
    """

    is_pipe = False
    _parser: Parser | None = None

    def __init__(self, name: str) -> None:
        """Create an unread source called `name`."""
        self.name = name
        self.has_ended = False
        self.size_bytes = 0
        self.offset = 0

    @property
    def has_more(self) -> bool:
        """Whether another `read_batch` call may return records."""
        return not self.has_ended

    @abstractmethod
    def read_batch(self, timeout_s: float | None = None) -> pl.DataFrame:
        """Return the next records, which may be none. Only a pipe waits: up to `timeout_s`, or for None until data.

        Raises:
            InputError: The source cannot be read or parsed.
        """

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield one or more batches, up to the end of the source or the current end of a followed file."""
        yield self.read_batch()
        while self.has_more:
            yield self.read_batch()

    def read_all(self) -> pl.DataFrame:
        """Return all that `read_batches` yields as one table, after `finalize_records`."""
        return self.finalize_records(pl.concat(self.read_batches()))

    def finalize_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Return this source's concatenated batches, with the rows that are totals of others marked as filtered."""
        return self._parser.finalize_records(records) if self._parser else records

"""Transparent reading of gzip, which is detected by content and not by file name."""

import gzip
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)  # what reading corrupt or truncated data raises
MAX_LINE_BYTES = 1 << 16  # the limit of one `readline` call
_GZIP_MAGIC = b"\x1f\x8b"


def decompress_if_gzip(file: BinaryIO) -> BinaryIO:
    """Return a decompressing reader of the buffered `file` if it holds gzip, and otherwise `file` itself."""
    is_gzip = file.peek(2).startswith(_GZIP_MAGIC)  # type: ignore[attr-defined]
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_gzip else file


def read_first_line(path: Path) -> bytes:
    """Return the first line of a plain or gzip file, up to `MAX_LINE_BYTES`, or no bytes if it cannot be read."""
    with suppress(OSError, *GZIP_ERRORS), path.open("rb") as raw_file:
        return decompress_if_gzip(raw_file).readline(MAX_LINE_BYTES)
    return b""

"""The input that exists when a run starts. It decides whether the run is live, and supplies the step."""

from collections.abc import Sequence
from itertools import chain

from pagecast.stream.core.settings import Settings
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.finite import FiniteInput, ProgressCallback
from pagecast.stream.sources.live import LiveInput, read_available_records
from pagecast.stream.sources.rotated_parts import NamedRecords, find_missed_parts_by_log
from pagecast.stream.sources.scanning import FileDiscovery


class InitialInput:
    """Holds the initial records until a `pop` method hands them over, so that they can then be freed.

    Attributes:
        is_live: Whether a source is still open, or new files may appear.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        sources: Sequence[Source],
        settings: Settings,
        follow: bool,
        preaggregate: bool,
        report_progress: ProgressCallback,
    ) -> None:
        """Read the records that `sources` have now. It blocks until a pipe has given a record or has closed.

        Args:
            patterns: The source arguments, as the user gave them.
            sources: The unread sources that `patterns` expanded to.
            settings: How to parse the records.
            follow: Whether files and directories are followed.
            preaggregate: Whether raw events may be summed. It applies only without `follow` and without a pipe.
            report_progress: Receives the number of bytes read, also only without `follow` and without a pipe.

        Raises:
            InputError: A source cannot be read.
        """
        self._followed_patterns = patterns if follow else []
        self._sources = sources
        self._settings = settings
        self._missed_parts: dict[str, list[NamedRecords]] = {}
        if follow or any(source.is_pipe for source in sources):
            self._input = FiniteInput([(source.name, read_available_records(source, follow)) for source in sources])
        else:
            self._input = FiniteInput.from_sources(sources, settings, preaggregate, report_progress)
        discovery = FileDiscovery(self._followed_patterns, [source.name for source in sources], settings)
        self.is_live = discovery.has_patterns or not all(source.has_ended for source in sources)

    def read_missed_parts(self, ingested_files: IngestedFiles, last_read_s: float) -> None:
        """Add the rotated parts that have records which `ingested_files` lacks, ahead of their logs.

        Args:
            ingested_files: The fingerprints from the snapshot.
            last_read_s: The wall time of the snapshot, in Unix seconds.
        """
        files = self._input.files
        parts_by_log = find_missed_parts_by_log(self._sources, files, self._settings, ingested_files, last_read_s)
        if self.is_live:
            self._missed_parts = parts_by_log
        else:
            self._input = FiniteInput([*chain.from_iterable(parts_by_log.values()), *files])

    def require_readable(self, allow_empty: bool) -> None:
        """Raise `InputError` if finite input has a file of only rejected records, or has no records.

        Args:
            allow_empty: Whether to accept input without records, such as a log just after its rotation.
        """
        if not self.is_live and (len(self._input.records) or not allow_empty):
            self._input.require_readable()

    def choose_step(self, infer: bool) -> int:
        """Return the step in seconds: that of the counts read, ignoring outliers, if `infer`, or else the settings'.

        With `infer`, counts that are evenly spaced a week or more apart raise `InputError`.
        """
        return self._input.reject_time_outliers().choose_step(self._settings, infer)

    def pop_finite_input(self) -> FiniteInput:
        """Return the records read, and drop this object's reference to them."""
        finite_input = self._input
        self._input = FiniteInput([])
        return finite_input

    def pop_live_input(self, settings: Settings, ingested_files: IngestedFiles) -> LiveInput:
        """Return a `LiveInput` that starts with the records read, and drop the references to them and the sources.

        Args:
            settings: The run's settings, with its final step.
            ingested_files: Gains a fingerprint for each file.
        """
        files = self.pop_finite_input().files
        sources = [(source, records) for source, (_, records) in zip(self._sources, files, strict=True)]
        live_input = LiveInput(self._followed_patterns, sources, self._missed_parts, settings, ingested_files)
        self._sources = []
        self._missed_parts = {}
        return live_input

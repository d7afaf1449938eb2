"""The embedded engine's two directories: snapshots, and the output files whose lengths they record."""

import os
import sys
import zlib
from pathlib import Path

from filelock import FileLock, Timeout

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.outputs import OUTPUT_NAMES, Outputs
from pagecast.stream.state.schema import StoredStruct
from pagecast.stream.state.snapshot import Snapshot, load_newest_snapshot

_TAIL_BYTES = 4096


class OutputEnd(StoredStruct, array_like=True):
    """Where an output file ended at a checkpoint. It is stored as a JSON array, so the field order is fixed.

    Attributes:
        size_bytes: The file's length.
        tail_checksum: The CRC-32 of its last `_TAIL_BYTES`, which identifies the file.
    """

    size_bytes: int
    tail_checksum: int


class StateDirectory:
    """The `--state` directory, which keeps the newest two snapshots.

    Attributes:
        path: The directory.
    """

    def __init__(self, path: Path) -> None:
        """Refer to the directory at `path`, without creating or locking it."""
        self.path = path
        self._valid_snapshot_path: Path | None = None  # the last one that was loaded or saved
        self._lock = FileLock(path / "lock", blocking=False)

    def acquire_lock(self) -> None:
        """Create the directory if needed and lock it, or raise `ConfigurationError` if another run has it."""
        try:
            self._lock.acquire()
        except Timeout:
            raise ConfigurationError(
                f"Another pagecast is running on {self.path}. Stop it, or use a new --state directory."
            ) from None

    def release_lock(self) -> None:
        """Let another run use the directory."""
        self._lock.release()

    def load_snapshot(self) -> Snapshot | None:
        """Return the newest snapshot that is not corrupt, or None if there are no snapshots.

        The next `save_snapshot` keeps the file that was loaded.

        Raises:
            CorruptStateError: All are corrupt.
            IncompatibleStateError: A snapshot has a newer format.
        """
        paths = self._list_snapshots()
        if not paths:
            return None
        remedy = f"Restore {self.path}, or use a new --state directory."
        snapshot, self._valid_snapshot_path = load_newest_snapshot(paths, Snapshot.from_file, remedy)
        return snapshot

    def save_snapshot(self, snapshot: Snapshot) -> None:
        """Write `snapshot` as the newest, and delete all others but the last valid one before it."""
        older_paths = self._list_snapshots()
        sequence_number = int(older_paths[-1].stem) + 1 if older_paths else 1
        path = self.path / f"{sequence_number:012}.snapshot"
        snapshot.write_file(path)
        for stale_path in set(older_paths) - {self._valid_snapshot_path}:
            stale_path.unlink()
        self._valid_snapshot_path = path

    def _list_snapshots(self) -> list[Path]:
        """Return the paths of the snapshot files, oldest first."""
        return sorted(self.path.glob("[0-9]" * 12 + ".snapshot"))


class OutputDirectory:
    """The `--out` directory, with an open JSON Lines file for each output.

    Attributes:
        path: The directory.
        written_counts: How many records this run has written, by output name.
        checkpointed_alert_bytes: The length of `alerts.jsonl` at the last checkpoint. No restart truncates it further.
    """

    def __init__(self, path: Path, ends: dict[str, OutputEnd] | None) -> None:
        """Open and lock the files, and truncate each to its checkpointed end, since the rest will be written again.

        A file that was rotated or replaced since the checkpoint is not truncated. On Windows, nothing is locked.

        Args:
            path: The directory, which is created if needed.
            ends: The checkpoint's result of `sync_files`, or None to empty the files.

        Raises:
            ConfigurationError: Another run is writing to the directory.
        """
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.written_counts = dict.fromkeys(OUTPUT_NAMES, 0)
        self._files = {name: (path / f"{name}.jsonl").open("a+b") for name in OUTPUT_NAMES}
        self._acquire_lock()
        for name, file in self._files.items():
            end = ends[name] if ends else OutputEnd(0, 0)
            # A file that was rotated or replaced since the checkpoint is only appended to.
            if self._compute_tail_checksum(name, end.size_bytes) == end.tail_checksum:
                file.truncate(end.size_bytes)
        self.checkpointed_alert_bytes = self._files["alerts"].seek(0, os.SEEK_END)

    def write_outputs(self, outputs: Outputs) -> None:
        """Append each record of `outputs` as a line to its file's buffer, and count it in `written_counts`."""
        for name, _, line in outputs.encode_records():
            self._files[name].write(line + b"\n")
            self.written_counts[name] += 1

    def flush_files(self) -> None:
        """Make the buffered lines visible to readers of the files."""
        for file in self._files.values():
            file.flush()

    def sync_files(self) -> dict[str, OutputEnd]:
        """Flush and fsync every file, and return where each ends, by output name."""
        self.flush_files()
        ends = {}
        for name, file in self._files.items():
            os.fsync(file.fileno())
            size_bytes = file.seek(0, os.SEEK_END)
            ends[name] = OutputEnd(size_bytes, self._compute_tail_checksum(name, size_bytes))
        return ends

    def close(self) -> None:
        """Close the files, which releases the lock."""
        for file in self._files.values():
            file.close()

    def _acquire_lock(self) -> None:
        """Lock the forecasts file, so that no lock file is needed, or close all and raise `ConfigurationError`.

        It does nothing on Windows.
        """
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(self._files["forecasts"], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ConfigurationError(
                f"Another pagecast is writing to {self.path}. Stop it, or use another --out."
            ) from None

    def _compute_tail_checksum(self, name: str, end_offset: int) -> int:
        """Return the CRC-32 of up to `_TAIL_BYTES` before `end_offset` in the file of the output `name`."""
        start_offset = max(end_offset - _TAIL_BYTES, 0)
        file = self._files[name]
        file.seek(start_offset)
        return zlib.crc32(file.read(end_offset - start_offset))

"""Writing state files so that a crash or a power loss cannot corrupt them."""

import os
from collections.abc import Buffer, Iterable
from pathlib import Path


def write_atomically(path: Path, parts: Iterable[Buffer]) -> None:
    """Replace `path` with the concatenated `parts`, through a synced `PATH.partial`.

    Raises:
        OSError: The file cannot be written. `path` is then unchanged.
    """
    temporary_path = path.with_name(path.name + ".partial")
    with temporary_path.open("wb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)

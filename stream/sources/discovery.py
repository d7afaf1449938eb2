"""Paths on disk: the files that a source argument names, and the rotated parts of a log."""

import glob
import os
import re
import time
from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from pagecast.stream.core.errors import InputError

STANDARD_INPUT = "-"
WIKIPEDIA_PREFIX = "wikipedia:"
# As in access.log.1, access.log.2.gz and access.log-20270104. The lookahead finds every index where a suffix starts.
_ROTATION_SUFFIX = re.compile(r"(?=(?:[.-]\d[\d_.T-]*(?:\.gz)?|\.gz)\Z)")
_MAX_ROTATION_INDEX = 99_999  # A larger number in a suffix is a date.


def expand_sources(sources: Sequence[str], allow_empty: bool = False) -> dict[str, bool]:
    """Expand directories and glob patterns to the files in them, listing each file once.

    In a directory, names that start with `.`, `_` or `~$` are skipped. A missing path without wildcards is returned.

    Args:
        sources: Files, directories, glob patterns, `-` or `wikipedia:` articles. The last two are passed through.
        allow_empty: Whether a directory or pattern may have no files.

    Returns:
        For each path, whether it is explicit: itself one of `sources`, and not found through one.

    Raises:
        InputError: A source is a URL, or has no files.
    """
    entries_by_real_path: dict[str, tuple[str, bool]] = {}
    resolve_directory = cache(os.path.realpath)
    for source in sources:
        if re.match(r"\w+://", source):
            scheme = source.partition("://")[0]  # The rest may hold a password.
            raise InputError(f"{scheme}:// is not a source here. Give files, or - for standard input.")
        if source == STANDARD_INPUT or source.startswith(WIKIPEDIA_PREFIX):
            entries_by_real_path[source] = (source, True)
            continue
        is_literal = Path(source).exists() or not re.search(r"[*?[]", source)
        matches = [source] if is_literal else sorted(glob.glob(source, recursive=True))  # noqa: PTH207
        paths = [path for match in matches for path in _walk_files(match)]
        if not paths and not allow_empty:
            raise InputError(
                f"There are no files in the directory {source}." if is_literal else f"No file matches {source}."
            )
        for path in paths:
            directory, name = os.path.split(path)
            real_path = f"{resolve_directory(directory)}{os.sep}{name}"
            if os.path.islink(path):  # noqa: PTH114 (a Path for each file would double the time of a scan)
                real_path = os.path.realpath(path)
            if path == source or real_path not in entries_by_real_path:
                entries_by_real_path[real_path] = (path, path == source)
    return dict(entries_by_real_path.values())


def derive_log_names(path: str) -> list[str]:
    """Return the paths of the logs of which `path` could be a rotated part, shortest first."""
    return [path[: suffix.start()] for suffix in _ROTATION_SUFFIX.finditer(path)]


def is_rotated_part(path: str, log_paths: Container[str]) -> bool:
    """Return whether `path` is one of `log_paths` plus a rotation suffix, such as `.1` or `-20270104.gz`."""
    return any(name in log_paths for name in derive_log_names(path))


def list_rotated_parts(log_path: str) -> list[Path]:
    """Return a log's rotated parts, newest first. One that is being compressed is listed once, as its plain file."""
    log = Path(log_path)
    names = list_directory(log.parent)
    candidates = names[bisect_left(names, f"{log.name}-") : bisect_left(names, f"{log.name}/")]
    part_names = {name for name in candidates if is_rotated_part(name, {log.name})}
    sort_keys = {}
    for name in part_names - {f"{part_name}.gz" for part_name in part_names}:
        suffix_number = int("".join(re.findall(r"\d", name[len(log.name) :])) or 0)
        age_rank = suffix_number if suffix_number <= _MAX_ROTATION_INDEX else -suffix_number
        path = log.parent / name
        with suppress(FileNotFoundError):
            sort_keys[path] = (-path.stat().st_mtime_ns, age_rank, name)
    return sorted(sort_keys, key=sort_keys.__getitem__)


def stat_rotated_parts(log_path: str) -> dict[Path, os.stat_result]:
    """Return the file status of each of a log's rotated parts, newest first."""
    return {path: status for path in list_rotated_parts(log_path) if (status := stat_path(path))}


def stat_path(path: str | Path) -> os.stat_result | None:
    """Return the file status of `path`, or None if it is missing or inaccessible."""
    with suppress(OSError):
        return os.stat(path)  # noqa: PTH116 (it is called for every file in every scan)
    return None


def list_directory(directory: Path) -> Sequence[str]:
    """Return the sorted names in `directory`, or none if it cannot be listed.

    The result is cached until the directory changes, so a call for each of its files takes linear time in total.
    """
    try:
        status = directory.stat()
        # A second change within the resolution of the file system's timestamps would not invalidate the cache.
        resolution_ns = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
        is_cacheable = abs(time.time_ns() - status.st_ctime_ns) > resolution_ns
        list_names = _list_names if is_cacheable else _list_names.__wrapped__
        return list_names(directory.absolute(), (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return ()


@lru_cache(maxsize=4)
def _list_names(directory: Path, version: tuple[int, ...]) -> Sequence[str]:
    """Return the sorted names in `directory`. `version` is only a cache key, which changes when the directory does."""
    return sorted(os.listdir(directory))  # noqa: PTH208


def _walk_files(path: str) -> Iterator[str]:
    """Yield the files under the directory `path` in sorted order, or `path` itself if it is not a directory.

    Names that start with `.` or `_` are skipped, and so are Office's `~$` lock files.
    """
    if not Path(path).is_dir():
        yield path
        return
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "_")))
        prefix = str(Path(directory, "_")).removesuffix("_")
        yield from (prefix + name for name in sorted(names) if not name.startswith((".", "_", "~$")))

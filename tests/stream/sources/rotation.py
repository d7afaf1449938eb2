"""An access log that is written and rotated as logrotate does it."""

import gzip
import shutil
from datetime import UTC, datetime
from pathlib import Path

from tests.traffic import MONDAY

SCHEMES = ("rename", "copytruncate", "compress", "delaycompress", "dateext", "dateext-compress")


def format_line(offset_s, page="/", status=200):
    """Return a line of an access log, for a request of `page` made `offset_s` seconds after `MONDAY`."""
    timestamp = f"{datetime.fromtimestamp(MONDAY + offset_s, UTC):%d/%b/%Y:%H:%M:%S %z}"
    return f'192.0.2.1 - - [{timestamp}] "GET {page} HTTP/1.1" {status} 512 "-" "Mozilla/5.0 Firefox/140.0"\n'


def append_lines(path, offsets_s, page="/"):
    """Append to the log at `path` a view of `page` at each of `offsets_s` seconds after `MONDAY`."""
    with Path(path).open("a") as file:
        file.writelines(format_line(offset_s, page) for offset_s in offsets_s)


def compress_file(path):
    """Replace `path` by its gzip, which does not keep its modification time."""
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    Path(path).unlink()


class RotatingLog:
    """An access log with evenly spaced views.

    Attributes:
        path: The current log file.
        scheme: How it is rotated: one of `SCHEMES`.
        interval_s: The time between views, in seconds.
        line_count: How many lines have been written, to any part.
        rotation_count: How many times it has been rotated.
    """

    def __init__(self, path, scheme="rename", interval_s=3):
        """Create the directory of `path`. The log itself appears at the first write."""
        self.path = Path(path)
        self.path.parent.mkdir(exist_ok=True)
        self.scheme = scheme
        self.interval_s = interval_s
        self.line_count = 0
        self.rotation_count = 0

    def write_lines(self, line_count, suffix=""):
        """Append the next `line_count` views to the log, or to its part that has `suffix`."""
        indexes = range(self.line_count, self.line_count + line_count)
        append_lines(f"{self.path}{suffix}", (index * self.interval_s for index in indexes))
        self.line_count += line_count

    def rotate_file(self):
        """Turn the log into its newest part as `scheme` prescribes, and leave an empty log."""
        self.rotation_count += 1
        if self.scheme.startswith("dateext"):
            part = f"{self.path}-{20240100 + self.rotation_count}"
        else:
            part = f"{self.path}.1"
            if self.scheme == "delaycompress" and Path(part).exists():
                compress_file(part)
            for index in range(self.rotation_count - 1, 0, -1):
                for extension in "", ".gz":
                    older_part = Path(f"{self.path}.{index}{extension}")
                    if older_part.exists():
                        older_part.rename(f"{self.path}.{index + 1}{extension}")
        (shutil.copy if self.scheme == "copytruncate" else shutil.move)(self.path, part)
        self.path.write_text("")
        if self.scheme in ("compress", "dateext-compress"):
            compress_file(part)

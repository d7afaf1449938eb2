"""CPU time and memory of `pagecast count` on an access log, against GoAccess.

    python -m benchmarks.logs ACCESS_LOG [--megabytes 1000]

The log is repeated, with its dates shifted forward, until it has the requested size.
"""

import re
import subprocess
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from benchmarks.arguments import create_parser
from benchmarks.timing import PAGECAST_COMMAND, measure_command

AWK_PROGRAM = '{ sub(/[?#].*/, "", $7); views[$7]++ } END { for (page in views) print views[page], page }'
DATE_PATTERN = re.compile(rb"\[\d\d/\w+/\d+")
DATE_FORMAT = "[%d/%b/%Y"
COPIES_PER_DATE = 10  # Copies that share their dates simulate a busier site.


def shift_dates(log: bytes, offset: timedelta) -> bytes:
    """Return the access log `log` with `offset`, a whole number of days, added to each date."""
    replacements = {}
    for date_text in set(DATE_PATTERN.findall(log)):
        shifted = datetime.strptime(date_text.decode(), DATE_FORMAT) + offset
        replacements[date_text] = shifted.strftime(DATE_FORMAT).encode()
    return DATE_PATTERN.sub(lambda match: replacements[match[0]], log)


def write_repeated_log(sample: bytes, output_path: Path, min_bytes: int) -> None:
    """Write copies of the access log `sample`, on successively later dates, until they exceed `min_bytes`."""
    day_count = len(set(DATE_PATTERN.findall(sample)))
    with output_path.open("wb") as file:
        for copy_index in range(min_bytes // len(sample) + 1):
            file.write(shift_dates(sample, timedelta(copy_index // COPIES_PER_DATE * day_count)))


def matches_awk_counts(log_path: Path) -> bool:
    """Return whether `pagecast count --keep all` and an awk program give the same total for every page of a log."""
    count_command = [*PAGECAST_COMMAND, "count", str(log_path), "--keep", "all"]
    counts_csv = subprocess.run(count_command, capture_output=True, check=True).stdout
    actual = dict(pl.read_csv(counts_csv).group_by("page").agg(pl.sum("views")).rows())
    awk_output = subprocess.run(["awk", AWK_PROGRAM, log_path], capture_output=True, check=True, text=True).stdout
    expected = {page: int(views) for views, page in map(str.split, awk_output.splitlines())}
    return actual == expected


def main() -> None:
    """Print pagecast's usage at a tenth of the size and at the full size, and GoAccess's at the full size."""
    parser = create_parser(__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    print("With --keep all, the counts by page equal awk's:", matches_awk_counts(arguments.log))
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory) / "access.log"
        for megabytes in arguments.megabytes // 10, arguments.megabytes:
            write_repeated_log(arguments.log.read_bytes(), log_path, megabytes * 10**6)
            usage = measure_command(*PAGECAST_COMMAND, "count", log_path)
            print(f"{megabytes} MB: pagecast {usage.cpu_s:.1f} CPU-s and {usage.peak_mb:.0f} MB", flush=True)
        report_path = Path(directory) / "report.json"
        peer_usage = measure_command("goaccess", log_path, "--log-format=COMBINED", "--no-progress", "-o", report_path)
    ratio = peer_usage.cpu_s / usage.cpu_s
    print(f"GoAccess {peer_usage.cpu_s:.1f} CPU-s and {peer_usage.peak_mb:.0f} MB: {ratio:.1f} times the CPU time")


if __name__ == "__main__":
    main()

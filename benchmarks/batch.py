"""`pagecast forecast` on 10,000 pages x 3 years from empty state, against AutoETS and Prophet on 20 of the pages.

    python -m benchmarks.batch --peer-python PATH

That interpreter needs statsforecast, prophet and pyarrow. pagecast's time covers the whole command, with its kernels
cached. The peers' time excludes start-up and reading the input.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks import simulation
from benchmarks.arguments import create_parser
from benchmarks.timing import PAGECAST_COMMAND, measure_command

PAGE_COUNT = 10_000
DAY_COUNT = 3 * 365
SAMPLE_PAGE_COUNT = 20
PEER_SCRIPT = Path(__file__).with_name("peers") / "fit_per_page.py"


def measure_peers(peer_python: str, sample_path: Path) -> dict[str, float]:
    """Run the peers on a Parquet file under the interpreter `peer_python`, and return each one's CPU-seconds a page."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([peer_python, PEER_SCRIPT, sample_path], capture_output=True, check=True, env=environment)
    return json.loads(result.stdout)


def main() -> None:
    """Print the CPU time and memory of a forecast from Parquet and from CSV, and the speedup over each peer."""
    parser = create_parser(__doc__)
    parser.add_argument("--peer-python", required=True, type=os.path.abspath)
    arguments = parser.parse_args()
    table = simulation.simulate_daily_table(PAGE_COUNT, DAY_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        sample_path = Path(directory) / "sample.parquet"
        table.head(SAMPLE_PAGE_COUNT * DAY_COUNT).write_parquet(sample_path)
        peer_cpu_s = measure_peers(arguments.peer_python, sample_path)
        print("per page:", ", ".join(f"{peer} {cpu_s:.2f} CPU-s" for peer, cpu_s in peer_cpu_s.items()))
        measure_command(*PAGECAST_COMMAND, "forecast", sample_path)  # Populates the kernel cache.
        table.write_parquet(Path(directory) / "views.parquet")
        table.write_csv(Path(directory) / "views.csv")
        for file_name in "views.parquet", "views.csv":
            usage = measure_command(*PAGECAST_COMMAND, "forecast", Path(directory) / file_name)
            speedups = [f"{cpu_s * PAGE_COUNT / usage.cpu_s:.0f} x {peer}" for peer, cpu_s in peer_cpu_s.items()]
            print(f"{file_name}: {usage.cpu_s:.1f} CPU-s, {usage.peak_mb:,.0f} MB; {', '.join(speedups)}")


if __name__ == "__main__":
    main()

"""Run the speed and memory benchmarks in sequence. Each also runs alone, and its --help describes its method."""

import subprocess
import sys

from benchmarks.arguments import create_parser


def main() -> None:
    """Run each benchmark in a subprocess, and stop at the first failure."""
    parser = create_parser(__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter with statsforecast, prophet and pyarrow")
    parser.add_argument("--quix-python", required=True, help="an interpreter with quixstreams")
    parser.add_argument("--access-log", required=True, help="an access log in the combined format")
    arguments = parser.parse_args()
    arguments_by_module = {
        "update": [],
        "batch": ["--peer-python", arguments.peer_python],
        "logs": [arguments.access_log],
        "interfaces": [],
        "million_pages": [],
        "serving": [],
        "throughput": ["--quix-python", arguments.quix_python],
        "latency": [],
        "failover": [],
        "soak": [],
    }
    for module, module_arguments in arguments_by_module.items():
        print(f"\n## {module}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *module_arguments], check=True)


if __name__ == "__main__":
    main()

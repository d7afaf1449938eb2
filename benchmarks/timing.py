"""CPU time and memory of a command or, on Linux, of a running process."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PAGECAST_COMMAND = (sys.executable, "-m", "pagecast")
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_s = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, time.monotonic() - start_s, usage.ru_maxrss * 1024 / 1e6)
"""


class ResourceUsage(NamedTuple):
    """The user plus system CPU time, wall time and peak resident memory of a finished command."""

    cpu_s: float
    wall_s: float
    peak_mb: float


def measure_command(*command: str | Path, working_directory: Path | None = None) -> ResourceUsage:
    """Run `command` to completion, discarding its output, and return its resource usage.

    A small launcher process starts it, because a child's peak memory includes its parent's at the fork.

    Raises:
        CalledProcessError: The command failed.
    """
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, command)]
    result = subprocess.run(launcher, capture_output=True, check=True, cwd=working_directory)
    return ResourceUsage(*map(float, result.stdout.split()))


def read_cpu_time_s(pid: int) -> float:
    """Return the user plus system CPU time that the running process `pid` has used so far, in seconds."""
    fields_after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields_after_name[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def read_memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Return the resident memory of the running process `pid`: current for `field` "VmRSS", peak for "VmHWM"."""
    [kibibytes] = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6

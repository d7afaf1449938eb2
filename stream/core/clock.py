"""The wall clock. Engines read it and pass the time to the steps, which never do."""

import time


def get_wall_time_ms() -> int:
    """Return the current Unix time in milliseconds."""
    return time.time_ns() // 1_000_000

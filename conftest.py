import os
import subprocess
import sys
from pathlib import Path

# Before numba is imported, and for every process that a test starts.
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parent / ".cache" / "numba")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Tests run side by side, and its threads would spin.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of processes would each compile the package.
for variable in [name for name in os.environ if name.startswith("PAGECAST_")]:
    del os.environ[variable]


def pytest_sessionstart(session):
    """Compile once, so that no test waits for it or sees its notice."""
    if not hasattr(session.config, "workerinput"):
        subprocess.run([sys.executable, "-m", "pagecast.precompile"], check=True)

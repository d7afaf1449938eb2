"""The disk cache of compiled kernels, and the imports that must stay free of numba."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pagecast.models import jit
from pagecast.models.types import create_record_dtype

CALLEE = """
from copied.jit import inline

@inline
def get_constant():
    return {}
"""
CALLER = """
from copied.jit import kernel
from copied.subpackage.callee import get_constant

@kernel
def call_callee():
    return get_constant()
"""


def test_editing_a_callee_in_a_subpackage_invalidates_the_cache(tmp_path):
    package = tmp_path / "copied"
    (package / "subpackage").mkdir(parents=True)
    shutil.copy(Path(jit.__file__), package)
    (package / "caller.py").write_text(CALLER)
    program = "from copied.caller import call_callee as f; print(f(), sum(f.stats.cache_hits.values()))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DISABLE_JIT": "0"}

    def run_kernel(constant):
        """Return the kernel's result and its number of cache hits, in a new process."""
        (package / "subpackage" / "callee.py").write_text(CALLEE.format(constant))
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
        return tuple(map(int, output.split()))

    assert run_kernel(1) == (1, 0)
    assert run_kernel(1) == (1, 1)
    assert run_kernel(22) == (22, 0)  # A different file size also invalidates Python's bytecode within one second.


@pytest.mark.parametrize(("module", "forbidden"), [("pagecast.models", "numpy"), ("pagecast.models.types", "numba")])
def test_base_modules_avoid_heavy_imports(module, forbidden):
    program = f"import sys, {module}; print({forbidden!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"False"


def test_a_field_that_numpy_would_shadow_is_rejected():
    with pytest.raises(ValueError, match="size"):
        create_record_dtype(level="f8", size="f4")

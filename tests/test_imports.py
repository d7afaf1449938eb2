import ast
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def list_imported_packages(directory):
    """Return the top-level names that the modules under `directory` import."""
    names = set()
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    return {name.partition(".")[0] for name in names}


def test_models_depend_only_on_array_libraries():
    assert list_imported_packages("models") - sys.stdlib_module_names == {"pagecast", "numpy", "numba"}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    initializers = (ROOT / "pagecast").glob("**/__init__.py", recurse_symlinks=True)
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in initializers}
    assert packages | {"pagecast.web.static"} == set(listed)


def test_the_command_line_starts_without_the_heavy_packages():
    program = "import sys, pagecast.cli; print(*{'numba', 'numpy', 'polars', 'httpx'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""

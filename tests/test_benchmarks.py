"""Smoke tests of the benchmarks, which are too slow to run in full."""

import re
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks import kafka_harness

ROOT = Path(__file__).parents[1]
MODULE_PATHS = sorted((ROOT / "benchmarks").rglob("*.py"))
OPTIONAL_LIBRARIES = {"faust", "playwright", "prophet", "quixstreams", "river", "sklearn", "statsforecast"}


@pytest.mark.parametrize("path", MODULE_PATHS, ids=lambda path: path.stem)
def test_module_imports_and_prints_help(path, capsys):
    """Every module imports, and one that parses arguments prints its usage for `--help` and exits with code 0."""
    exit_code = None
    try:
        with patch.object(sys, "argv", [str(path), "--help"]):
            runpy.run_path(str(path), run_name="__main__")
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_LIBRARIES:
            raise
        pytest.skip(f"{error.name} is not installed.")
    except SystemExit as exit_request:
        exit_code = exit_request.code
    if "parse_args()" in path.read_text():
        assert exit_code == 0
        assert "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["performance.md", "accuracy.md"])
def test_documented_modules_exist(page):
    """Each `python -m benchmarks.NAME` command in the docs names a module."""
    documented = set(re.findall(r"-m benchmarks\.([a-z_]+)", (ROOT / "docs" / page).read_text()))
    assert documented
    assert documented <= {path.stem for path in MODULE_PATHS}


@pytest.mark.parametrize(
    "message",
    [
        kafka_harness.STARTED_MESSAGE,
        kafka_harness.MODEL_READY_MESSAGE,
        kafka_harness.RESTORED_MESSAGE,
        kafka_harness.TASK_RESTART_MESSAGE,
    ],
)
def test_matched_log_message_exists(message):
    """The log text that the Kafka benchmarks match is in the engine, so rewording it cannot disable their checks."""
    assert any(message in path.read_text() for path in (ROOT / "stream/engines/kafka").glob("*.py"))

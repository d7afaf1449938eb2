"""The whole pipeline, alarms included, with the compiler off. Python checks indexes and integer ranges."""

import os

import numpy as np
import pytest

from tests.processes import read_output
from tests.traffic import DAY, HOUR, MINUTE, make_count_records, write_lines


def create_records(step_s, bucket_count):
    """Return two sections' counts with a page's surge, a section's drop, a silence and a page's level shift."""
    rates = np.full((5, bucket_count), 300.0)
    start = bucket_count // 2
    rates[0, start : start + 3] *= 8
    rates[2:4, start + 15 : start + 19] *= 0.1
    rates[4, start + 45 :] *= 2
    views = np.random.default_rng(0).poisson(rates).astype(float)
    views[:, start + 30 : start + 33] = np.nan
    return make_count_records(dict(zip(["/a/1", "/a/2", "/b/1", "/b/2", "/c"], views, strict=True)), step_s)


def is_numeric(value):
    """Return whether a JSON value is a float or a list that contains one."""
    return isinstance(value, float) or (isinstance(value, list) and any(map(is_numeric, value)))


@pytest.mark.parametrize(
    ("step", "step_s", "bucket_count"), [("1d", DAY, 160), ("1h", HOUR, 400), ("5m", 5 * MINUTE, 2000)]
)
def test_uncompiled_run_matches_compiled_run(pagecast, step, step_s, bucket_count):
    write_lines("views.jsonl", create_records(step_s, bucket_count))
    for directory, disable_jit in ("compiled", "0"), ("uncompiled", "1"):
        environment = os.environ | {"NUMBA_DISABLE_JIT": disable_jit, "PYTHONWARNINGS": "error::RuntimeWarning"}
        pagecast("run", "views.jsonl", "--step", step, "--out", directory, env=environment)

    alerts = {(alert["page"], alert["kind"], alert["status"]) for alert in read_output("compiled", "alerts")}
    for page, kind in ("/a/1", "surge"), ("/b/*", "drop"), ("(site)", "silence"), ("/c", "surge"):
        assert {(page, kind, "firing"), (page, kind, "resolved")} <= alerts
    for name in "alerts", "impulses", "forecasts":
        expected_records = read_output("compiled", name)
        assert expected_records
        for actual, expected in zip(read_output("uncompiled", name), expected_records, strict=True):
            assert actual.keys() == expected.keys()
            for key, value in expected.items():  # Python rounds to single precision in more intermediate results.
                assert actual[key] == (pytest.approx(value, rel=0.005) if is_numeric(value) else value), (name, key)

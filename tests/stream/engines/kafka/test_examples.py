"""The programs in `examples/`, on a real broker."""

import os
from pathlib import Path

import pytest

from tests.processes import wait_until
from tests.traffic import MINUTE, MONDAY, make_count_records

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.parametrize("engine", ["kafka"])
def test_kafka_python_examples_send_views_and_read_forecasts(deployment, pagecast):
    deployment.create_topic(1).start_worker("--step", "1m")
    pagecast.start_script(EXAMPLES / "send_views.py", deployment.address, deployment.topic)
    wait_until(deployment.read_status)
    reader = pagecast.start_script(EXAMPLES / "read_forecasts.py", deployment.address, deployment.name)
    wait_until(lambda: "'/pricing' at" in reader.log())


@pytest.mark.parametrize("engine", ["faust"])
def test_faust_app_example_prints_alert(deployment, pagecast):
    deployment.create_topic(2).send_records(make_count_records({"/a": [100] * 50 + [9000]}, MINUTE))
    deployment.send_complete_through(MONDAY + 51 * MINUTE)
    variables = {"BROKER": deployment.address, "TOPIC": deployment.topic, "NAME": deployment.name}
    app = pagecast.start_script(EXAMPLES / "faust_app.py", "worker", env=os.environ | variables)
    wait_until(lambda: "Surge on /a" in app.log() or app.poll() is not None)
    assert "Surge on /a" in app.log()

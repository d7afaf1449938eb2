"""The `run` command, `pagecast.run` and `pagecast.mount` validate and apply settings alike."""

import os
import re
from pathlib import Path

import faust
import pytest

import pagecast as api
from pagecast.api.launch import RunConfig
from tests.processes import read_output
from tests.stream.hooks.scenarios import write_recent_surges

TOPIC_URL = "kafka://127.0.0.1:1/views"
# Ends a command at the `Cluster` constructor, with the argument in the error message.
REPORT_REPLICATION_FACTOR = """
from unittest.mock import patch
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.kafka.cluster import Cluster

def raise_replication_factor(self, url, name, client_settings, replication_factor):
    raise ConfigurationError(f"replication_factor={replication_factor!r}")

patch.object(Cluster, "__init__", raise_replication_factor).start()
"""


@pytest.mark.parametrize(
    ("sources", "keywords", "expected"),
    [
        (["views.jsonl"], {"history": "old.csv"}, "--history is for a Kafka source"),
        (["views.jsonl", TOPIC_URL], {}, "must be the only source"),
        (["views.jsonl"], {"engine": "flink"}, "--engine must be kafka or faust, not 'flink'"),
        (["views.jsonl"], {"slack": "example"}, "--slack needs a URL"),
        ([TOPIC_URL], {"replication_factor": 0}, "--replication-factor must be"),
    ],
)
def test_command_and_function_raise_same_error(pagecast, sources, keywords, expected):
    write_recent_surges({})
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in keywords.items()]
    with pytest.raises(api.PagecastError, match=re.escape(expected)) as raised:
        api.run(*sources, **keywords)
    assert pagecast.expect_error("run", *sources, *arguments) == f"Error: {raised.value}"
    assert not Path("pagecast-out").exists()


def test_run_takes_hook_flags_as_keywords(pagecast, endpoint):
    write_recent_surges({"/a": 20})
    api.run(Path("views.jsonl"), webhook=endpoint.url, out=Path("out"))
    assert [body["data"] for body in endpoint.accepted] == read_output("out", "alerts") != []


def test_mount_passes_settings_to_job(monkeypatch, tmp_path, endpoint):
    jobs = []
    monkeypatch.setattr("pagecast.stream.engines.faust.agents.PagecastService", lambda app, job: jobs.append(job))
    app = faust.App("shop", broker="kafka://127.0.0.1:1", datadir=tmp_path)
    api.mount(app, "views", step=None, slack=endpoint.url, history="old.csv", replication_factor=3)
    (job,) = jobs
    assert job.engine == "faust"
    assert job.infer_step
    assert job.history == ["old.csv"]
    assert job.cluster.replication_factor == 3
    assert [hook.name for hook in job.hooks] == ["slack"]
    with pytest.raises(api.PagecastError, match="no setting 'state'"):
        api.mount(app, "views", state="state")


@pytest.mark.parametrize("command", [["run"], ["send", "views.jsonl"], ["topics"]])
def test_replication_factor_reaches_cluster(pagecast, command):
    Path("pagecast.toml").write_text("replication-factor = 2")
    environment = os.environ | {"PAGECAST_REPLICATION_FACTOR": "3"}
    arguments = [*command, TOPIC_URL]
    processes = [
        pagecast.start(*arguments, prelude=REPORT_REPLICATION_FACTOR),
        pagecast.start(*arguments, prelude=REPORT_REPLICATION_FACTOR, env=environment),
        pagecast.start(*arguments, "--replication-factor=4", prelude=REPORT_REPLICATION_FACTOR, env=environment),
    ]
    for expected, process in enumerate(processes, 2):
        assert process.wait(60) == 2
        assert process.log() == f"Error: replication_factor={expected}\n"


def test_kafka_config_may_be_path(tmp_path):
    path = tmp_path / "client.properties"
    path.write_text("isolation.level=read_uncommitted")
    with pytest.raises(api.PagecastError, match="exactly once"):
        RunConfig.parse([TOPIC_URL], kafka_config=path)

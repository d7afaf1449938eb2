"""Every example in the README and the docs runs as written, apart from addresses, and prints what it should.

A `text` block directly after an example is its documented output. Each of its lines must be printed, apart from
numbers, ids and dates. Every `pagecast` command must also print what `EXPECTED_OUTPUT_PATTERNS` requires.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from tests.broker import PASSWORD, find_free_ports
from tests.processes import find_program, wait_until
from tests.stream.formats import test_logs as logs
from tests.traffic import make_frame, simulate_pages

ROOT = Path(__file__).parents[1]
DOCUMENTS = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search("```(sh|python)", path.read_text())
]
# A block's language and content, and the content of a `text` block that directly follows it.
BLOCK_PATTERN = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
# CI itself runs `make` and `pip`. The others need Docker, external data, or up to an hour.
SKIPPED_COMMAND_PATTERN = r"make |pip install |(\S+=.* )?docker |python -m (training|benchmarks|tests)"
LONG_RUNNING_PATTERN = r"--follow|--serve|run kafka://|follow=True"
# The first key that matches an example selects the pattern that its output must contain.
EXPECTED_OUTPUT_PATTERNS = {
    r"pagecast .*--help": r"Usage:",
    r"pagecast topics": r"(?s)kafka-topics\.sh .*kafka-acls\.sh ",
    r"pagecast run kafka://": r"(?s)Reading \S+ at a \w+ step.*runs the model",
    r"pagecast run .*--serve": r"http://\S+:\d+",
    r"--follow|follow=True": r"",  # The test waits for a snapshot instead.
    r"pagecast run": r"Wrote to \S+: [1-9][\d,]* forecasts",
    r"pagecast (count|forecast|backtest)": r"Read [\d,]+ records: [1-9][\d,]* counted",
    r"(?m)^print\(": r"\S",
}


@pytest.fixture
def run_example(pagecast, local_broker, endpoint):
    """A function that runs one example, in a directory that has the files that the examples name."""
    write_example_files()
    shutil.copy(local_broker.certificate, "ca.pem")
    topic = uuid.uuid4().hex
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PASSWORD": PASSWORD,
        "ROUTING_KEY": "key",
        "URL": endpoint.url,
        "SLACK_URL": endpoint.url,
    }
    replacements = {
        "localhost:9092": local_broker.address,
        "broker:9092": local_broker.address,
        "/views": f"/{topic}",
        "broker:9093": f"127.0.0.1:{local_broker.ports['SASL_SSL']}",
        "8000": str(find_free_ports(1)[0]),
    }

    def run_source(language, source):
        """Run a shell command or a Python program, check its exit status and output, and return that output."""
        if "kafka://" in source and not Path("sent").exists():
            Path("sent").write_text(pagecast("send", "export.csv", f"kafka://{local_broker.address}/{topic}").stderr)
            grant_all_operations(local_broker, topic)
        for documented, actual in replacements.items():
            source = source.replace(documented, actual)
        is_long_running = re.search(LONG_RUNNING_PATTERN, source)
        if language == "sh":
            command = ["bash", "-c", f"exec env {source}" if is_long_running else source]
        else:
            command = [sys.executable, "-c", source]
        environment = os.environ | variables | {"PAGECAST_NAME": f"{topic}-{uuid.uuid4().hex[:4]}"}
        process = pagecast.start_program(command, env=environment)
        if is_long_running:
            wait_until(lambda: has_started(process) or process.poll() is not None)
            assert process.poll() is None, source
            process.send_signal(signal.SIGINT)
        assert process.wait(60) in ((0, -signal.SIGINT) if "follow=True" in source else (0,)), source
        shutil.rmtree("state", ignore_errors=True)
        patterns = (pattern for key, pattern in EXPECTED_OUTPUT_PATTERNS.items() if re.search(key, source))
        assert re.search(next(patterns, ""), process.log()), source
        return process.log()

    return run_source


def write_example_files():
    """Write the input files that the examples name to the working directory."""
    daily_views = simulate_pages(2, 120, 1)
    views = make_frame({"/": daily_views["/page/0"], "/pricing": daily_views["/page/1"]})
    views.write_csv("export.csv")
    views.head(120).write_parquet("2025.parquet")
    views.tail(120).write_parquet("2026.parquet")
    Path("access.log").write_text("".join(logs.format_apache_line("/", second=7 * index) for index in range(2000)))
    Path("events.jsonl").write_text("".join(logs.create_event_lines(logs.format_segment_line)))


def has_started(process):
    """Return whether a long-running example has restored its model, read all of its input or written a snapshot."""
    return re.search("runs the model|stays up", process.log()) or any(Path().glob("state/*.snapshot"))


def grant_all_operations(broker, prefix):
    """Allow the user `pagecast` everything on the topics, groups and transactional ids that start with `prefix`."""
    resource_types = ResourceType.TOPIC, ResourceType.GROUP, ResourceType.TRANSACTIONAL_ID
    permission = ResourcePatternType.PREFIXED, "User:pagecast", "*", AclOperation.ALL, AclPermissionType.ALLOW
    acls = [AclBinding(resource_type, prefix, *permission) for resource_type in resource_types]
    admin = AdminClient({"bootstrap.servers": broker.address})
    for future in admin.create_acls(acls).values():
        future.result()


def normalize_lines(output):
    """Return the non-empty lines of `output`, with `#` for each id, date and run of numbers, and single spaces."""
    masked = re.sub(r"\b[0-9a-f]{24}\b|\b[A-Z][a-z]{2} \d+ [A-Z][a-z]{2}\b|\d[\d.,]*", "#", output)
    return [" ".join(line.split()) for line in masked.splitlines() if line.strip()]


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_examples_print_expected_output(run_example, document):
    blocks = BLOCK_PATTERN.findall(document.read_text())
    assert blocks
    for language, source, documented_output in blocks:
        match language:
            case "sh":
                commands = [line for line in source.splitlines() if not re.match(SKIPPED_COMMAND_PATTERN, line)]
                outputs = [run_example(language, command) for command in commands]
            case "python":
                outputs = [run_example(language, source)]
            case "properties":
                Path("client.properties").write_text(source)
                outputs = []
            case "toml":
                Path("pagecast.toml").write_text(source)
                outputs = [run_example("sh", "pagecast run export.csv")]  # Its alerts are old, so none is sent.
            case "promql":
                rules = {"groups": [{"name": "a", "rules": [{"record": "a", "expr": source}]}]}
                Path("rule.yml").write_text(json.dumps(rules))
                subprocess.run([find_program("promtool"), "check", "rules", "rule.yml"], check=True)
                outputs = []
            case _:
                outputs = []
        if outputs:
            actual_lines = normalize_lines("\n".join(outputs))
            assert [line for line in normalize_lines(documented_output) if line not in actual_lines] == [], source


def test_notebook_runs(pagecast):
    cells = json.loads((ROOT / "examples/tour.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "pagecast.forecast" in code
    assert pagecast.start_script("-c", code).wait(120) == 0

"""Resume a saved deployment through the command line, HTTP and Kafka only.

`generate.py` calls these functions with a released version, and the tests call them with the current one. A fixture
directory has the input before the save in `first.jsonl`, and the input after it in `second.jsonl`.
"""

import json
import os
import sys

import httpx

from tests.processes import wait_for_address, wait_until

OUTPUT_NAMES = ("forecasts", "impulses", "alerts", "rejected")
RUN_FLAGS = ("--step", "5m", "--horizon", "6", "--exclude", "/internal/*")
INPUT_PARTITION_COUNT = 2
CHART_PAGES = ("(site)", "/pricing", "/docs/install")
HTTP_CLIENT = httpx.Client(timeout=60, trust_env=False)


class Deployment:
    """Runs pagecast on one fixture.

    Args:
        processes: Starts the processes, and kills them on exit.
        webhook: Local endpoint that receives the alerts.
        directory: Working directory of `processes`, which has the files of the fixture.
        released_python: Interpreter that has a released version installed. The default runs the current version.
    """

    def __init__(self, processes, webhook, directory, released_python=None):
        self.directory = directory
        self.webhook = webhook
        self._processes = processes
        self._python = released_python or sys.executable
        self._environment = dict(os.environ)
        if released_python:
            self._environment.pop("PYTHONPATH", None)

    def start(self, *arguments, prelude=None):
        """Start the command line with `arguments`, after the Python code in `prelude`."""
        entry = ["-c", f"{prelude}\nfrom pagecast.cli import main\nmain()"] if prelude else ["-m", "pagecast"]
        return self._processes.start_program([self._python, *entry, *arguments], env=self._environment)

    def start_embedded(self, *flags, prelude=None):
        """Start the embedded engine on `views.jsonl`, with state, a server and the webhook."""
        paths = ("views.jsonl", "--state", "state", "--out", "output")
        services = ("--serve", "0", "--webhook", self.webhook.url)
        return self.start("run", *paths, *RUN_FLAGS, *services, *flags, prelude=prelude)

    def start_worker(self, address, engine, *flags, prelude=None):
        """Start a Kafka worker with the webhook."""
        source = (f"kafka://{address}/{get_input_topic(engine)}", "--name", get_name(engine), "--engine", engine)
        return self.start("run", *source, *RUN_FLAGS, "--webhook", self.webhook.url, *flags, prelude=prelude)

    def read_lines(self, file_name):
        """Return the lines of a file in the directory, as bytes with their line endings."""
        return (self.directory / file_name).read_bytes().splitlines(keepends=True)

    def append_input(self, lines):
        """Append `lines` to the embedded engine's input file."""
        with (self.directory / "views.jsonl").open("ab") as file:
            file.write(b"".join(lines))

    def wait_for_delivery(self, incident_id, status):
        """Wait until the webhook has accepted the alert with `status` for `incident_id`."""
        wait_until(lambda: (incident_id, status) in {(one["incident"], one["status"]) for one in self.get_deliveries()})

    def get_deliveries(self):
        """Return the alerts that the webhook has accepted, without the link, which has the server's port."""
        return [{key: value for key, value in body["data"].items() if key != "url"} for body in self.webhook.accepted]


def get_name(engine):
    """Return the `--name` of the fixture of `engine`. It is a prefix of all its topics and groups."""
    return f"released-{engine}"


def get_input_topic(engine):
    """Return the input topic of the fixture of `engine`."""
    return f"{get_name(engine)}-views"


def send_input(client, engine, lines):
    """Send `lines` round-robin to the input topic, and a `complete_through` record to every partition."""
    partitions = [
        [line for index, line in enumerate(lines) if index % INPUT_PARTITION_COUNT == partition or b"complete_" in line]
        for partition in range(INPUT_PARTITION_COUNT)
    ]
    client.send_values(get_input_topic(engine), partitions)


def fetch_json(process, route, **parameters):
    """Return the JSON body of an API route, or an empty dict while the server answers 503."""
    assert process.poll() is None, process.log()
    response = HTTP_CLIENT.get(f"{wait_for_address(process).rstrip('/')}/api/{route}", params=parameters)
    return {} if response.status_code == 503 else response.raise_for_status().json()


def wait_for_status(process, **expected):
    """Wait until `/api/status` has the `expected` values, and return it."""

    def get_matching_status():
        status = fetch_json(process, "status")
        return status if expected.items() <= status.items() else None

    return wait_until(get_matching_status, 180)


def stop_process(process):
    """Send SIGTERM, and wait for the exit."""
    process.terminate()
    process.wait(60)


def resume_embedded(deployment, follow):
    """Append `second.jsonl` to the input, run on the saved state, and return everything that a user can observe."""
    scenario = json.loads((deployment.directory / "scenario.json").read_text())
    deployment.append_input(deployment.read_lines("second.jsonl"))
    process = deployment.start_embedded(*(["--follow"] if follow else []))
    wait_for_status(process, closed_before=scenario["closed_before"], **({} if follow else {"state": "ended"}))
    deployment.wait_for_delivery(scenario["open_incident"], "resolved")
    result = {
        "incidents": fetch_json(process, "incidents")["items"],
        "history": {page: fetch_json(process, "history", page=page, limit=1000) for page in CHART_PAGES},
    }
    stop_process(process)
    status_process = deployment.start("status", "--state", "state", "--json")
    assert status_process.wait(60) == 0, status_process.log()
    result["account"] = _select_account(json.loads(status_process.log()))
    result["deliveries"] = deployment.get_deliveries()
    for name in OUTPUT_NAMES:
        result[name] = [json.loads(line) for line in deployment.read_lines(f"output/{name}.jsonl")]
    return result


def resume_kafka(deployment, client, engine):
    """Send `second.jsonl`, run a worker on the saved topics, and return everything that a user can observe."""
    scenario = json.loads((deployment.directory / "scenario.json").read_text())
    name = get_name(engine)
    send_input(client, engine, deployment.read_lines("second.jsonl"))
    process = deployment.start_worker(client.address, engine, "--serve", "0")
    status = wait_for_status(process, closed_before=scenario["closed_before"], lag=0)
    deployment.wait_for_delivery(scenario["open_incident"], "resolved")

    def read_output(output_name):
        values = client.read_values(f"{name}.{output_name}")
        # The faust engine delivers at least once: it may repeat a record, but only byte for byte.
        return [json.loads(value) for value in (dict.fromkeys(values) if engine == "faust" else values)]

    def has_final_forecasts():
        pages = {one["page"] for one in read_output("forecasts") if one["start"] == scenario["closed_before"]}
        return len(pages) == status["pages"] + 1  # One more for the site.

    wait_until(has_final_forecasts)
    result = {"account": _select_account(fetch_json(process, "status"))}
    stop_process(process)
    result["deliveries"] = deployment.get_deliveries()
    return result | {output_name: read_output(output_name) for output_name in OUTPUT_NAMES}


def _select_account(status):
    """Return the fields of `status` that depend on the input alone."""
    counters = ("read_records", "counted_records", "filtered_records", "rejected_records", "late_views")
    return {key: status[key] for key in (*counters, "filtered_by_reason", "pages", "open_incidents", "closed_before")}

"""Each credential gets a distinct marker, which must reach its client and no output or file."""

import base64
import json
import logging
import os
import pickle
import re
import signal
import socket
import sys
import traceback
from pathlib import Path

import httpx
import orjson
import pytest
import standardwebhooks

import pagecast as api
from pagecast.api.launch import RunConfig
from pagecast.stream.core.secret import Secret
from pagecast.stream.hooks.sample import send_sample_incident
from tests.processes import LocalServer, wait_for_address, wait_until
from tests.stream.hooks.scenarios import create_hook, write_recent_surges

MARKER_PATTERN = re.compile(r"Marker\w*", re.IGNORECASE)
SIGNING_KEY = "whsec_MarkerSigningKey"
TOKEN = "MarkerToken"
COMMANDS = ("run", "forecast", "backtest", "fill", "count", "send", "status", "topics", "demo", "hooks", "hooks test")
PYTHON_RUN = """
import json, logging, sys
import pagecast
logging.basicConfig(level="DEBUG")
logging.getLogger("numba").setLevel("WARNING")
pagecast.run(sys.argv[1], **json.loads(sys.argv[2]))
"""


class RecordingServer(LocalServer):
    """Fails the first request to each path with 500, and accepts the rest.

    Attributes:
        requests: The headers and raw body of each request, by path.
    """

    def __init__(self):
        """Start the server."""
        super().__init__()
        self.requests = {}

    def create_response(self, path, body, request):
        """Record the request, and return 500 if it is the first to `path`, otherwise 200."""
        requests = self.requests.setdefault(path, [])
        requests.append((dict(request.headers), request.sent))
        return 500 if len(requests) == 1 else 200, {"path": path}


def create_secret_flags(address):
    """Return a marked value for each secret flag but `--pagerduty`, whose flag cannot take a local URL."""
    command_script = (
        "import os, sys; is_retry = os.path.exists('command.out'); "
        "open('command.out', 'w').write(sys.argv[1][::-1]); sys.exit(not is_retry)"
    )
    return {
        "webhook": f"{address}/MarkerWebhook",
        "webhook_secret": SIGNING_KEY,
        "slack": f"{address}/MarkerSlack",
        "alertmanager": address.replace("//", "//MarkerUser:MarkerPassword@") + "/MarkerAlertmanager",
        "command": f'{sys.executable} -c "{command_script}" MarkerCommand',
        "token": TOKEN,
    }


def create_hook_tables(flags):
    """Return the `[[hooks]]` tables that are equivalent to a result of `create_secret_flags`."""
    tables = [{kind: flags[kind]} for kind in ("slack", "alertmanager", "command")]
    return [*tables, {"webhook": flags["webhook"], "secret": flags["webhook_secret"]}]


def write_config(keys, tables=()):
    """Write a `pagecast.toml` with the top-level `keys`, and a `[[hooks]]` entry for each of `tables`."""
    sections = [keys, *tables]
    texts = ["".join(f"{key} = {json.dumps(value)}\n" for key, value in section.items()) for section in sections]
    Path("pagecast.toml").write_text("[[hooks]]\n".join(texts))


def format_arguments(flags):
    """Return `flags` as `--name=value` arguments."""
    return [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]


def create_environment(flags):
    """Return the current environment with `flags` added as `PAGECAST_*` variables."""
    return os.environ | {f"PAGECAST_{key.upper()}": value for key, value in flags.items()}


def find_markers(*texts):
    """Return every credential marker that occurs in `texts`."""
    return MARKER_PATTERN.findall("\n".join(texts))


def start_run(pagecast, channel, flags, pagerduty_table):
    """Start a run with a local PagerDuty hook, pass it `flags` by the mechanism `channel`, and return the process."""
    arguments = ["run", "views.jsonl", "--state", "state", "--serve", "0"]
    keywords = {"state": "state", "serve": 0}
    tables = [pagerduty_table, *create_hook_tables(flags)]
    match channel:
        case "flag":
            write_config({}, [pagerduty_table])
            return pagecast.start(*arguments, *format_arguments(flags))
        case "variable":
            write_config({}, [pagerduty_table | {"pagerduty": "${ROUTING_KEY}"}])
            environment = create_environment(flags) | {"ROUTING_KEY": pagerduty_table["pagerduty"]}
            return pagecast.start(*arguments, env=environment)
        case "toml_key":
            write_config(flags, [pagerduty_table])
            return pagecast.start(*arguments)
        case "toml_table":
            write_config({"token": TOKEN}, tables)
            return pagecast.start(*arguments)
        case "python_keyword":
            keywords |= flags | {"hooks": [pagerduty_table]}
        case "python_table":
            keywords |= {"token": TOKEN, "hooks": tables}
    return pagecast.start_script("-c", PYTHON_RUN, "views.jsonl", json.dumps(keywords))


@pytest.mark.parametrize("channel", ["flag", "variable", "toml_key", "toml_table", "python_keyword", "python_table"])
def test_secrets_reach_only_their_clients(pagecast, channel):
    write_recent_surges({"/a": 20})
    with RecordingServer() as server:
        pagerduty_table = {"pagerduty": "MarkerRoutingKey", "url": f"{server.address}/MarkerPagerDuty"}
        process = start_run(pagecast, channel, create_secret_flags(server.address), pagerduty_table)
        wait_until(lambda: "stays up" in process.log() or process.poll() is not None)
        assert process.poll() is None
    with httpx.Client(base_url=wait_for_address(process), headers={"authorization": f"Bearer {TOKEN}"}) as client:
        responses = [client.get(path) for path in ("/", "/metrics", "/api/status", "/api/incidents", "/openapi.json")]
        assert client.get("/metrics", headers={"authorization": "Bearer other"}).status_code == 401
    assert [response.status_code for response in responses] == [200] * len(responses)
    process.send_signal(signal.SIGINT)
    process.wait(30)
    status = pagecast("status", "--state", "state", "--json")

    headers, body = server.requests["/MarkerWebhook"][-1]
    assert standardwebhooks.Webhook(SIGNING_KEY).verify(body, headers)["type"] == "alert.resolved"
    headers, _ = server.requests["/MarkerAlertmanager/api/v2/alerts"][-1]
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"MarkerUser:MarkerPassword"
    assert json.loads(server.requests["/MarkerPagerDuty"][-1][1])["routing_key"] == "MarkerRoutingKey"
    assert len(server.requests["/MarkerSlack"]) == 3
    assert Path("command.out").read_text()[::-1] == "MarkerCommand"
    hook_names = ("webhook", "slack", "pagerduty", "alertmanager", "command")
    assert json.loads(status.stdout)["hook_failures"] == dict.fromkeys(hook_names, 1)

    paths = [path for path in Path().rglob("*") if path.is_file() and path.name != "pagecast.toml"]
    assert {"process-0.log", "hook-slack.json", "alerts.jsonl"} <= {path.name for path in paths}
    file_texts = [f"{path}\n{path.read_bytes().decode('latin-1')}" for path in paths]
    bodies = [
        body.decode() for path in server.requests if path != "/MarkerPagerDuty" for _, body in server.requests[path]
    ]
    assert (
        find_markers(*file_texts, *bodies, status.stdout, status.stderr, *(response.text for response in responses))
        == []
    )


def test_kafka_secrets_are_not_logged(pagecast):
    settings = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "pagecast",
        "sasl.password": "MarkerSaslPassword",
        "ssl.key.password": "MarkerKeyPassword",
        "schema.registry.basic.auth.user.info": "user:MarkerRegistryPassword",
        "debug": "all",
    }
    Path("client.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    environment = create_environment({f"kafka_{key.replace('.', '_')}": value for key, value in settings.items()})
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"kafka://127.0.0.1:{reserved.getsockname()[1]}/views"
        processes = [
            pagecast.start("run", url, "--kafka-config", "client.properties"),
            pagecast.start("status", url, env=environment),
            pagecast.start_script("-c", PYTHON_RUN, url, json.dumps({"kafka_config": settings})),
        ]
        assert [process.wait(120) for process in processes] == [2, 2, 1]
    for process in processes:
        assert "sasl_plaintext://127.0.0.1" in process.log()
        assert find_markers(process.log()) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_no_configured_value(pagecast, endpoint, command):
    flags = create_secret_flags(endpoint.address) | {"pagerduty": "MarkerRoutingKey"}
    write_config(flags | {"kafka_config": "sasl.password=MarkerInline", "wikipedia_url": flags["alertmanager"]})
    result = pagecast(*command.split(), "--help", env=create_environment(flags))
    assert f"Usage: pagecast {command}" in result.stdout
    assert find_markers(result.stdout, result.stderr) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["hooks", "test", "http://127.0.0.1/Marker"], "1 unexpected extra argument"),
        (["hooks", "test", "--command", "true", "Marker"], "1 unexpected extra argument"),
        (["hooks", "http://127.0.0.1/Marker"], "No such command [redacted]"),
        (["forcast"], "No such command 'forcast'"),
        (["--token Marker", "run"], "No such option: --token"),
        (["run", "views.csv", "--token Marker"], "No such option: --token"),
        (["run", "views.csv", "--token:Marker"], "No such option: --token"),
        (["run", "views.csv", "--tokn=Marker"], "No such option: --tokn"),
        (["run", "views.csv", "--step", "--token=Marker"], "'--step' requires an argument"),
        (["run", "views.csv", "--out", "--token", "Marker"], "'--out' requires an argument"),
        (["run", "--pagerduty", "Marker"], "Missing argument"),
        (["run", "views.csv", "http://127.0.0.1/Marker"], "Source 2 is an HTTP URL"),
        (["count", "kafka://user:Marker@127.0.0.1/views"], "URL with credentials"),
        (["status", "kafka://user:Marker@127.0.0.1/views"], "--kafka-config"),
        (["status", "kafka://127.0.0.1:1/views", "--kafka-config", "sasl.password=Marker"], "path of a file"),
        (["run", "views.csv", "--serve", "http", "--token", "Marker"], "--serve takes"),
    ],
)
def test_usage_error_has_no_secret(pagecast, arguments, expected):
    result = pagecast(*arguments, expect=2)
    assert expected in result.stderr
    assert find_markers(result.stdout, result.stderr) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("token = Marker", "line 1, column 9"),
        ("[Marker]\n[Marker]", "line 2"),
        ("token = {Marker = 1, Marker = 2}", "line 1"),
        ('token = ["Marker"]', "single value"),
        ("MarkerBase64==", "line 1"),
        ('"http://127.0.0.1/Marker" = "slack"', "unknown key [redacted]"),
        ('[[hooks]]\ncommand = "true"\nMarker = true', "unknown key [redacted]"),
        ('[[hooks]]\ncommand = "true"\nname = "http://127.0.0.1/Marker"', "name of hook 1"),
        ('[[hooks]]\ncommand = "true"\nkinds = "Marker"', "unknown alert kind"),
    ],
)
def test_config_error_has_no_secret(pagecast, text, expected):
    Path("pagecast.toml").write_text(text)
    message = pagecast.expect_error("hooks", "test")
    assert expected in message
    assert find_markers(message) == []


@pytest.mark.parametrize(
    "line",
    [
        "sasl.password: Marker=",
        "sasl.password:marker=",
        "sasl.password Marker==",
        "sasl.password: Marker",
        "marker==",
        "=Marker",
        'password="Marker";',
        "security.protocol=SASL_SSL sasl.password=Marker",
    ],
)
def test_malformed_client_setting_is_not_quoted(pagecast, line):
    Path("client.properties").write_text(f"# comment\n{line}")
    message = pagecast.expect_error("status", "kafka://127.0.0.1:1/views", "--kafka-config", "client.properties")
    assert "Line 2 of client.properties" in message
    assert find_markers(message) == []


INVALID_KEYWORDS = [
    {"webhook": "Marker"},
    {"webhook": "http://127.0.0.1:Marker/"},
    {"slack": "http://127.0.0.1:99999/Marker"},
    {"slack": "http://marker..invalid/"},
    {"alertmanager": "http://127.0.0.1,Marker"},
    {"webhook": "http://127.0.0.1", "webhook_secret": "whsec_Marker123"},
    {"webhook": "http://127.0.0.1", "webhook_secret": "whsec_"},
    {"command": "true 'Marker"},
    {"command": ["Marker"]},
    {"hooks": ["http://127.0.0.1/Marker"]},
    {"hooks": [{"pagerduty": "Marker", "url": "Marker"}]},
    {"slak": "Marker"},
]


@pytest.mark.parametrize("keywords", INVALID_KEYWORDS)
def test_traceback_has_no_secret(keywords):
    with pytest.raises(api.PagecastError) as raised:
        RunConfig.parse(["views.csv"], **keywords)
    assert find_markers(*traceback.format_exception(raised.value)) == []


def test_config_and_service_reprs_have_no_secret(endpoint):
    config = RunConfig.parse(
        ["kafka://127.0.0.1:1/views"],
        serve=0,
        hooks=[{"pagerduty": "MarkerRoutingKey", "url": f"{endpoint.address}/Marker"}],
        kafka_config={"sasl.password": "MarkerSaslPassword"},
        **create_secret_flags(endpoint.address),
    )
    assert len(config.hooks) == 5
    assert find_markers(repr(config), *(repr(vars(hook.service)) for hook in config.hooks)) == []


def test_redirect_location_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with RecordingServer() as server:
        server.create_response = lambda path, body, request: (308, {})
        server.response_headers = {"location": f"{server.address}/Marker/"}
        assert not send_sample_incident(create_hook({"webhook": f"{server.address}/Marker"}))
        server.response_headers = {}
        httpx.post(f"{server.address}/unrelated", json={})
    assert "status 308" in caplog.text
    assert "/unrelated" in caplog.text
    assert find_markers(caplog.text) == []


def test_secret_cannot_be_formatted_or_serialized():
    secret = Secret(Secret("Marker"))
    assert {str(secret), repr(secret), f"{secret}"} == {"[redacted]"}
    for serialize in json.dumps, orjson.dumps, pickle.dumps:
        with pytest.raises(TypeError):
            serialize(secret)
    assert secret.reveal_value() == "Marker"

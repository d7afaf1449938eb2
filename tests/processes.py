"""pagecast as a user runs it, and a webhook for it to call."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

OUTPUTS = ("forecasts", "impulses", "alerts", "rejected")


def wait_until(condition, timeout_s=90):
    """Poll `condition` until it returns a true value, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_s} s."
        time.sleep(0.02)
    return result


def find_program(name):
    """Its path. Without it the test is skipped, or in CI fails."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"This test needs {name}.")
    return path


def wait_for_address(process):
    """The address of a process that was given --serve."""
    return wait_until(lambda: re.search(r"The page is at (\S+)", process.log()))[1]


def read_output(directory, name):
    """Return the complete records of the output `name` in `directory`."""
    path = Path(directory) / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


class Processes:
    """Runs processes in `directory`, and kills them on exit. Calling it runs `pagecast` to completion."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.started:
            process.kill()
            process.wait()
            if failure or "PYTEST_CURRENT_TEST" in os.environ:  # pytest shows it if the test failed.
                print(f"process {process.pid}:\n{process.log()}")

    def __call__(self, *arguments, expect=0, **options):
        done = subprocess.run(
            _build_command(arguments), capture_output=True, text=True, timeout=180, cwd=self.directory, **options
        )
        assert done.returncode == expect, done.stderr
        return done

    def expect_error(self, *arguments, **options):
        """The one message of a command that must exit 2."""
        lines = self(*arguments, expect=2, **options).stderr.splitlines()
        assert len(lines) == 1, "\n".join(lines)
        return lines[0]

    def start(self, *arguments, prelude=None, overrides=None, **options):
        """Start `pagecast` with `arguments` in the background, and return the process.

        Args:
            prelude: Python source that runs in the process first.
            overrides: New values of module constants, by dotted name. The process fails if a name does not exist.
        """
        patches = [f"patch({name!r}, {value!r}).start()" for name, value in (overrides or {}).items()]
        lines = ["from unittest.mock import patch", *patches] if patches else []
        return self.start_program(
            _build_command(arguments, "\n".join([*lines, prelude] if prelude else lines)), **options
        )

    def start_script(self, *arguments, **options):
        return self.start_program([sys.executable, *arguments], **options)

    def start_program(self, command, **options):
        path = self.directory / f"process-{len(self.started)}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(command, cwd=self.directory, **{"stdout": log, "stderr": log} | options)
        process.log = path.read_text
        self.started.append(process)
        return process


def _build_command(arguments, prelude=None):
    entry = ["-c", f"{prelude}\nfrom pagecast.cli import main\nmain()"] if prelude else ["-m", "pagecast"]
    return [sys.executable, *entry, *map(str, arguments)]


class LocalServer(ThreadingHTTPServer):
    """JSON over HTTP on loopback. In a subclass, `create_response(path, body, request)` returns (status, body)."""

    retry_after = "0"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.response_headers = {}
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Endpoint(LocalServer):
    """A webhook. It answers with `statuses` in turn and then 200, and keeps the bodies that it accepted."""

    def __init__(self):
        super().__init__()
        self.url = f"{self.address}/secret-token"
        self.statuses = []
        self.accepted = []
        self.requests = []

    def create_response(self, path, body, request):
        status = self.statuses.pop(0) if self.statuses else 200
        self.requests.append((time.monotonic(), dict(request.headers), request.sent))
        self.accepted += [body] * (status == 200)
        return status, {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.sent = self.rfile.read(int(self.headers["content-length"] or 0))
        status, body = self.server.create_response(self.path, json.loads(self.sent or "null"), self)
        self.send_response(status)
        self.send_header("retry-after", self.server.retry_after)
        for name, value in self.server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass

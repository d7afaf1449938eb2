"""Fixtures for the command line, a webhook and Kafka brokers."""

import os
import shutil
import subprocess

import pytest
from hypothesis import settings

from tests.broker import CAN_RUN, LocalBroker, LocalCluster
from tests.processes import Endpoint, Processes

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """All workers must collect the same ids, and bytes may hold the time, as gzip's do."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def pagecast(tmp_path, monkeypatch):
    """The command line, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture
def endpoint():
    """A webhook on loopback."""
    with Endpoint() as server:
        yield server


def _skip_or_fail(reason):
    """Skip the test for `reason`, or fail it if `REQUIRE_SERVERS` is set."""
    (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def local_broker(tmp_path_factory):
    """A broker with TLS, SASL and ACLs, which a test may restart."""
    if not CAN_RUN:
        _skip_or_fail("This Kafka test needs Java 25 and Maven.")
    with LocalBroker(tmp_path_factory.mktemp("broker"), secure=True) as broker:
        yield broker


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    """Three brokers that the tests of one module share."""
    if not CAN_RUN:
        _skip_or_fail("This Kafka test needs Java 25 and Maven.")
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def three_brokers(running_cluster):
    """A replicated cluster with every broker in sync, even if the previous test left one down."""
    running_cluster.start_stopped_nodes()
    return running_cluster


@pytest.fixture(scope="session")
def address(request):
    """The address of a shared broker: a container where Docker runs, and otherwise `local_broker`."""
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        from testcontainers.kafka import KafkaContainer

        with KafkaContainer().with_kraft() as container:
            yield container.get_bootstrap_server()
    elif CAN_RUN:
        yield request.getfixturevalue("local_broker").address
    else:
        _skip_or_fail("The Kafka tests need Docker, or Java 25 and Maven.")

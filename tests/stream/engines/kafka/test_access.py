"""TLS, SASL, and a cluster where pagecast may create nothing."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from tests.broker import PASSWORD, create_java_command
from tests.stream.engines.kafka.deployment import Deployment
from tests.traffic import DAY, MONDAY, make_count_records, write_lines

TOOLS = {"kafka-topics.sh": "org.apache.kafka.tools.TopicCommand", "kafka-acls.sh": "org.apache.kafka.tools.AclCommand"}
RECORDS = make_count_records({"/": [50] * 9}, DAY)


def configure_security(broker, deployment, mechanism, password=PASSWORD):
    """Write `client.properties` for TLS and any SASL `mechanism`, and return a worker's arguments and environment."""
    protocol = "SASL_SSL" if mechanism else "SSL"
    sasl = f"sasl.mechanism = {mechanism}\nsasl.username = pagecast\n" if mechanism else ""
    Path("client.properties").write_text(
        f"# a comment\nsecurity.protocol={protocol}\nssl.ca.location={broker.certificate}\n{sasl}"
    )
    url = f"kafka://127.0.0.1:{broker.ports[protocol]}/{deployment.topic}"
    arguments = (
        "run",
        url,
        "--name",
        deployment.name,
        "--engine",
        deployment.engine,
        "--kafka-config",
        "client.properties",
    )
    return arguments, os.environ | {"PAGECAST_KAFKA_SASL_PASSWORD": password}


def create_read_acl(topic):
    """Return the ACL that lets the user `pagecast` read `topic`."""
    resource = ResourceType.TOPIC, topic, ResourcePatternType.LITERAL
    return AclBinding(*resource, "User:pagecast", "*", AclOperation.READ, AclPermissionType.ALLOW)


def run_admin_script(deployment, with_acls=True):
    """Run the script that `pagecast topics` prints, with Kafka's own tools, optionally without its ACLs."""
    Path("bin").mkdir()
    for name, main in TOOLS.items():
        Path("bin", name).write_text(f'#!/bin/sh\nexec {shlex.join(create_java_command(main))} "$@"\n')
        Path("bin", name).chmod(0o755)
    script = deployment.pagecast("topics", deployment.url, "--name", deployment.name).stdout
    if not with_acls:
        script = script.partition("kafka-acls.sh")[0]
    subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": f"bin:{os.environ['PATH']}"}, check=True)


def test_printed_acls_are_sufficient(local_broker, pagecast):
    with Deployment(local_broker.address, pagecast) as deployment:
        deployment.create_topic(1).send_records(RECORDS[:5])
        arguments, environment = configure_security(local_broker, deployment, "PLAIN")
        assert "`pagecast topics`" in pagecast.expect_error(*arguments, env=environment)
        run_admin_script(deployment)
        for day, mechanism in enumerate(["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], 5):
            deployment.send_records([RECORDS[day], {"complete_through": MONDAY + (day + 1) * DAY}])
            worker = pagecast.start(
                *configure_security(local_broker, deployment, mechanism)[0], "--horizon", day, env=environment
            )
            deployment.wait_until_closed(MONDAY + (day + 1) * DAY)
            worker.terminate()
            assert worker.wait(10) == 0
            assert "Cannot" not in worker.log()
            assert len(deployment.read_output("forecasts")[-1]["median"]) == day


def test_send_without_write_acl_reports_one_error(local_broker, pagecast):
    with Deployment(local_broker.address, pagecast) as deployment:
        arguments, environment = configure_security(local_broker, deployment.create_topic(1), "PLAIN")
        deployment.cluster.call_admin("create_acls", [create_read_acl(deployment.topic)]).popitem()[1].result()
        send_arguments = "send", write_lines("views.jsonl", RECORDS), arguments[1], *arguments[-2:]
        assert f"right to write to {deployment.topic}" in pagecast.expect_error(*send_arguments, env=environment)


def test_tls_without_sasl(local_broker, pagecast, engine):
    with Deployment(local_broker.address, pagecast, engine) as deployment:
        arguments, _ = configure_security(local_broker, deployment, None)
        pagecast("send", write_lines("views.jsonl", RECORDS), arguments[1], *arguments[-2:])
        pagecast.start(*arguments)
        deployment.wait_until_closed(MONDAY + 9 * DAY)


def test_faust_engine_uses_sasl_settings(local_broker, pagecast):
    with Deployment(local_broker.address, pagecast, "faust") as deployment:
        deployment.create_topic(1).send_records(RECORDS)
        deployment.send_complete_through(MONDAY + 9 * DAY)
        run_admin_script(deployment)
        arguments, environment = configure_security(local_broker, deployment, "SCRAM-SHA-512")
        pagecast.start(*arguments, env=environment)
        deployment.wait_until_closed(MONDAY + 9 * DAY)


def test_authentication_error_omits_password(local_broker, pagecast):
    arguments, environment = configure_security(
        local_broker, Deployment(local_broker.address, pagecast), "PLAIN", "not-the-one"
    )
    message = pagecast.expect_error(*arguments, env=environment)
    assert "authentication" in message.lower()
    assert "not-the-one" not in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [("isolation.level=read_uncommitted", "exactly once"), ("no.such=1", "no.such"), ("hunter2", "Line 1")],
)
def test_invalid_client_setting_is_refused(pagecast, line, cause):
    Path("client.properties").write_text(line)
    message = pagecast.expect_error("status", "kafka://127.0.0.1:1/views", "--kafka-config", "client.properties")
    assert cause in message
    assert "hunter2" not in message

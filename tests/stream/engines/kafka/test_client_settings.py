"""No message about the Kafka client settings shows a secret. These tests need no broker."""

import logging

import pytest
from confluent_kafka import KafkaError, KafkaException

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret
from pagecast.stream.engines.faust.standalone import ClientLogFilter
from pagecast.stream.engines.kafka.cluster import Cluster

URL = "kafka://127.0.0.1:1/views"
PASSWORD = "hunter2"


@pytest.mark.parametrize(
    "settings",
    [
        {f"sasl.password: {PASSWORD}": ""},
        {f"sasl.password{PASSWORD}": "="},
        {f"sasl.password.{PASSWORD}": "x"},
        {PASSWORD: ""},
        {"security.protocol": f"SASL_SSL sasl.password={PASSWORD}"},
        {"security.protocol": PASSWORD * 200},  # librdkafka truncates the message inside this value.
        {"debug": f"broker,{PASSWORD}"},
        {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": PASSWORD},
        {"sasl.jaas.config": f'PlainLoginModule required password="{PASSWORD}";'},
    ],
)
def test_invalid_setting_is_refused_without_its_secret(settings):
    with pytest.raises(ConfigurationError, match="client setting") as caught:
        Cluster(URL, client_settings=settings).create_producer()
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


def test_runtime_error_is_logged_and_raised_without_credentials(caplog):
    settings = {"sasl.username": "pagecast", "sasl.oauthbearer.config": Secret(f"principal=admin key={PASSWORD}")}
    cluster = Cluster(URL, client_settings=settings)
    error = KafkaError(KafkaError._AUTHENTICATION, f"pagecast: unrecognized config beginning at: key={PASSWORD}")
    cluster._log_client_error(error)
    for message in caplog.text, str(cluster.create_broker_error(KafkaException(error))):
        assert "pagecast: unrecognized config" in message
        assert PASSWORD not in message


def test_aiokafka_warning_is_redacted_and_not_repeated(caplog):
    logger = logging.getLogger("test_client_log_filter")
    logger.addFilter(ClientLogFilter(Cluster(URL, client_settings={"sasl.password": PASSWORD})))
    for _ in range(3):
        logger.error("Unable to connect: %s", PASSWORD)
    assert caplog.messages == ["Unable to connect: [redacted]"]


def test_cluster_holds_settings_as_secrets():
    cluster = Cluster(URL, client_settings={"sasl.password": PASSWORD, "schema.registry.url": Secret(PASSWORD)})
    assert PASSWORD not in repr(vars(cluster))
    assert cluster.registry_settings == {"url": PASSWORD}


@pytest.mark.parametrize("replication_factor", [0, -1, 32_768, 1.5, True])
def test_invalid_replication_factor_is_refused(replication_factor):
    with pytest.raises(ConfigurationError, match="--replication-factor"):
        Cluster(URL, replication_factor=replication_factor)

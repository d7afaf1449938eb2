"""Creation of librdkafka clients from pagecast's and the user's settings, with credentials kept out of messages."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from pagecast.stream.core.errors import BrokerError, ConfigurationError
from pagecast.stream.core.secret import Secret
from pagecast.stream.engines.kafka.errors import is_transient_error
from pagecast.stream.engines.kafka.redaction import is_credential, is_printable_key, redact_secrets

_REGISTRY_PREFIX = "schema.registry."
_WARNING_INTERVAL_S = 30
_WORKER_ACL_HINT = "`pagecast topics` prints the required ACLs."
_DEFAULT_SETTINGS = {
    "client.id": "pagecast",
    "log_level": 0,  # Errors reach the log through `error_cb`, once each.
    "reconnect.backoff.max.ms": 1000,
    "retry.backoff.ms": 20,  # The broker asks a transaction that immediately follows another to retry.
    "partitioner": "murmur2_random",  # librdkafka's default differs from the Java client's.
    "fetch.queue.backoff.ms": 5,
    "fetch.wait.max.ms": 100,
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
}
# The exactly-once guarantee depends on these.
_FIXED_SETTINGS = {
    "allow.auto.create.topics": False,  # A metadata request must not create a mistyped topic.
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "partition.assignment.strategy": "cooperative-sticky",
}
_RESERVED_KEYS = {*_FIXED_SETTINGS, "enable.idempotence", "group.id", "group.protocol", "transactional.id"}

log = logging.getLogger(__name__)


class ClientFactory:
    """Creates the Kafka clients of one deployment, and formats their errors without credentials.

    Attributes:
        servers: The bootstrap servers, separated by commas.
        name: The deployment's name, which prefixes every topic, consumer group and transactional id.
        client_settings: The user's librdkafka properties.
    """

    def __init__(self, servers: str, name: str, client_settings: Mapping[str, str | Secret]) -> None:
        """Separate the `schema.registry.*` properties of `client_settings` from those of librdkafka.

        Raises:
            ConfigurationError: A key is malformed or reserved. The message shows no setting's value.
        """
        self.servers = servers
        self.name = name
        secrets = {
            key: Secret(value if isinstance(value, str | Secret) else str(value))
            for key, value in client_settings.items()
        }
        if not all(re.fullmatch(r"[A-Za-z0-9._-]+", key) for key in secrets):
            raise ConfigurationError(
                "A Kafka client setting has a malformed name, which is not shown. Write each as key=value."
            )
        if reserved_keys := _RESERVED_KEYS & secrets.keys():
            raise ConfigurationError(
                f"pagecast sets {min(reserved_keys)} itself, to count exactly once. Remove that client setting."
            )
        self.client_settings = {key: value for key, value in secrets.items() if not key.startswith(_REGISTRY_PREFIX)}
        self._registry_settings = {
            key.removeprefix(_REGISTRY_PREFIX): value
            for key, value in secrets.items()
            if key.startswith(_REGISTRY_PREFIX)
        }
        self._credentials = [value for key, value in secrets.items() if is_credential(key, value)]
        self._last_warning_s = -float(_WARNING_INTERVAL_S)

    @property
    def registry_settings(self) -> dict[str, str]:
        """The settings of the Schema Registry's client in plain text, without their prefix."""
        return {key: value.reveal_value() for key, value in self._registry_settings.items()}

    def get_prefixed_name(self, suffix: str) -> str:
        """Return `NAME.suffix`: one of the deployment's topics, consumer groups or transactional ids."""
        return f"{self.name}.{suffix}"

    def create_producer(self, defaults: Mapping[str, Any] | None = None) -> Producer:
        """Return an idempotent producer. The user's settings override the librdkafka properties in `defaults`.

        A setting that librdkafka rejects raises `ConfigurationError`.
        """
        # Idempotence is not a common setting: it requires a Write ACL, and is a fatal error without one.
        return self._create_client(Producer, self._merge_settings(defaults or {}) | {"enable.idempotence": True})

    def create_consumer(self, group: str, defaults: Mapping[str, Any] | None = None) -> Consumer:
        """Return a `read_committed` consumer of the group `NAME.group`. The user's settings override `defaults`.

        A setting that librdkafka rejects raises `ConfigurationError`.
        """
        group_defaults = {"group.id": self.get_prefixed_name(group), **(defaults or {})}
        return self._create_client(Consumer, self._merge_settings(group_defaults))

    def redact_credentials(self, text: str) -> str:
        """Return a client's message without the credentials among the client settings."""
        return redact_secrets(text, self._credentials)

    def describe_error(self, error: KafkaError | BaseException) -> str:
        """Return the message of a `KafkaError` or `KafkaException`, safe to log."""
        cause = error if isinstance(error, KafkaError) else error.args[0]
        return self.redact_credentials(cause.str())

    def create_broker_error(self, error: KafkaException, acl_hint: str = _WORKER_ACL_HINT) -> BrokerError:
        """Return `error` as a redacted error for the user. An authorization failure ends with `acl_hint`."""
        hint = f" {acl_hint}" if "AUTHORIZATION" in error.args[0].name() else ""
        return BrokerError(f"Kafka: {self.describe_error(error).rstrip('.')}.{hint}")

    def raise_if_permanent(self, error: KafkaException) -> None:
        """Raise `BrokerError` if no retry can succeed after `error` until a setting or an ACL changes."""
        if not is_transient_error(error):
            raise self.create_broker_error(error) from None

    def _create_admin_client(self) -> AdminClient:
        """Return a new admin client, which has no cached metadata."""
        return self._create_client(AdminClient, self._merge_settings({}))

    def _create_plain_producer(self, overrides: Mapping[str, Any]) -> Producer:
        """Return a producer without forced idempotence, in which `overrides` take precedence over all settings."""
        return self._create_client(Producer, {**self._merge_settings({}), **overrides})

    def _create_client[T](self, client_class: Callable[[dict[str, Any]], T], settings: dict[str, Any]) -> T:
        """Return `client_class(settings)`. Only here do the values of the client settings become plain text.

        Raises:
            ConfigurationError: librdkafka rejected a setting. The message shows no setting's value.
        """
        try:
            return client_class(
                {key: value.reveal_value() if isinstance(value, Secret) else value for key, value in settings.items()}
            )
        except KafkaException as error:
            reason: str = error.args[0].str()
        except (TypeError, ValueError) as error:
            reason = str(error)
        if reason.startswith("No such configuration property"):
            keys = [
                key
                for key, value in self.client_settings.items()
                if f'"{key}"' in reason and is_printable_key(key, value)
            ]
            reason = f"there is no property {keys[0]}." if keys else "its name is unknown, and may hold a secret."
        else:
            reason = redact_secrets(reason, self.client_settings.values())
        raise ConfigurationError(f"A Kafka client setting is invalid: {reason}")

    def _merge_settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return pagecast's defaults, overridden by `defaults`, the user's settings and the fixed settings in turn."""
        return {
            **_DEFAULT_SETTINGS,
            # Even level 0 prints fatal errors, which are raised too. A queue that is never read discards them.
            "log.queue": not self.client_settings.keys() & {"debug", "log_level"},
            **defaults,
            **self.client_settings,
            **_FIXED_SETTINGS,
            "bootstrap.servers": self.servers,
            "error_cb": self._log_client_error,
        }

    def _log_client_error(self, error: KafkaError) -> None:
        """Log a client's asynchronous `error` as a warning, at most once in `_WARNING_INTERVAL_S`.

        An end-of-partition event is ignored.
        """
        is_due = time.monotonic() - self._last_warning_s > _WARNING_INTERVAL_S
        if is_due and error.code() != KafkaError._PARTITION_EOF:
            self._last_warning_s = time.monotonic()
            log.warning("Kafka: %s", self.describe_error(error))

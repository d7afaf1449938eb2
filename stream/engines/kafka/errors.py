"""Creation and classification of `KafkaException`s. A task retries a transient one from its last commit."""

from confluent_kafka import KafkaError, KafkaException

_PERMANENT_ERROR_CODES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._INVALID_ARG,
}


def get_error_code(error: BaseException) -> int:
    """Return the code of the `KafkaError` that the `KafkaException` `error` wraps."""
    code: int = error.args[0].code()
    return code


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` is a `KafkaException` after which a retry can succeed with the same settings and ACLs."""
    return isinstance(error, KafkaException) and get_error_code(error) not in _PERMANENT_ERROR_CODES


def create_transient_error(message: str) -> KafkaException:
    """Return a transport error, which makes the caller's retry loop restart from the last commit."""
    return KafkaException(KafkaError(KafkaError._TRANSPORT, message))


def create_timeout_error(message: str) -> KafkaException:
    """Return a transient exception with librdkafka's timeout code."""
    return KafkaException(KafkaError(KafkaError._TIMED_OUT, message))

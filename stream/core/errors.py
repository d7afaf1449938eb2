"""Errors that a user can correct. Each message names the cause."""


class PagecastError(ValueError):
    """The base of every error that is caused by pagecast's input, settings, state or broker."""


class ConfigurationError(PagecastError):
    """A flag, keyword or configuration file has an invalid value."""


class InputError(PagecastError):
    """A source or frame cannot be read as traffic."""


class NotTrafficError(InputError):
    """A file is of another kind. It is skipped if it was only found in a directory."""


class UnknownPageError(InputError):
    """A query names a page that has no model."""


class BucketClosedError(PagecastError):
    """`Forecaster.update` was given rows of a bucket that is already closed."""


class CorruptStateError(PagecastError):
    """Stored state is truncated, fails its checksum, or has been lost."""


class IncompatibleStateError(PagecastError):
    """Stored state is intact, but has another format or was built with other immutable settings."""


class BrokerError(PagecastError):
    """Kafka cannot be reached, or refuses a request permanently."""

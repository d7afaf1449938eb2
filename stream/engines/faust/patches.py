"""Every use of the private APIs of Faust and aiokafka. pyproject.toml bounds their versions because of these."""

from typing import Any

import faust


def enable_read_committed(app: faust.App) -> None:
    """Make the consumer of `app`, which must not have started, skip aborted records.

    Faust's only setting for that also enables its transactions, which are not atomic.
    """
    thread = app.consumer._thread  # type: ignore[attr-defined]
    create_consumer = thread._create_worker_consumer

    def create_read_committed_consumer(transport: object) -> object:
        """Return Faust's aiokafka consumer with the isolation level `read_committed`."""
        consumer = create_consumer(transport)
        consumer._isolation_level = "read_committed"
        return consumer

    thread._create_worker_consumer = create_read_committed_consumer


def is_recovering_tables(app: faust.App) -> bool:
    """Return whether `app` is reading its tables' changelogs, during which its agents receive no events."""
    return bool(app.tables.recovery.in_recovery)  # type: ignore[attr-defined]


def disable_final_commit(app: faust.App) -> None:
    """Make `app.stop` skip its commit of offsets, which fails or hangs once a crash has ended the consumer's thread.

    It sets `app.client_only`, so call it only just before `app.stop`.
    """
    app.client_only = True


def set_local_value(table: Any, key: str, value: object) -> None:
    """Set `key` in the memory of a Faust `table`, or delete it if `value` is None, without a changelog record."""
    if value is None:
        table.data.pop(key, None)
    else:
        table.data[key] = value

"""The synthetic incident that `pagecast hooks test` sends."""

import logging
import time
import uuid
from datetime import UTC, datetime

from pagecast.stream.hooks.errors import PermanentError, RetryableError
from pagecast.stream.hooks.routes import Hook

_SUMMARIES_BY_STATUS = {"firing": "This is a test of pagecast's alerts.", "resolved": "The test is over."}

log = logging.getLogger(__name__)


def send_sample_incident(hook: Hook) -> bool:
    """Fire and resolve a synthetic incident at `hook`, without its filter, mutes or retries, and log the result.

    Returns:
        Whether both alerts were accepted.
    """
    incident = uuid.uuid4().hex[:24]
    now = datetime.now(UTC).isoformat(timespec="seconds")
    try:
        for status, summary in _SUMMARIES_BY_STATUS.items():
            alert = {
                "incident": incident,
                "kind": "surge",
                "page": "/pagecast-test",
                "time": now,
                "views": 900,
                "expected": 100,
                "id": f"{incident}-{status}",
                "status": status,
                "summary": summary,
                "live": True,
                "since": now,
            }
            hook.service.send_alert(alert)
            time.sleep(hook.service.min_interval_s)
    except (RetryableError, PermanentError) as error:
        log.error("%s: failed (%s).", hook.name, error)
        return False
    log.info("%s: accepted a test alert and its resolution.", hook.name)
    return True

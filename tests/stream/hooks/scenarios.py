"""Traffic that raises live alerts, single alerts, and hooks to send them to."""

import time

from pagecast.stream.hooks.routes import create_hooks
from tests.traffic import MINUTE, format_time, make_count_records, write_lines

RUN_ARGUMENTS = ("run", "views.jsonl", "--state", "state", "--out", "out")


def write_recent_surges(minutes_ago_by_page, ongoing_pages=()):
    """Write the last 200 minutes of counts to `views.jsonl`, with a one-minute surge on each page.

    Args:
        minutes_ago_by_page: When each page surges.
        ongoing_pages: Pages whose surge continues to the end.
    """
    views = {}
    for page, minutes_ago in minutes_ago_by_page.items():
        later_views = 5000 if page in ongoing_pages else 100
        views[page] = [100] * (200 - minutes_ago) + [5000] + [later_views] * (minutes_ago - 1)
    views["/steady"] = [10_000] * 200
    start_s = int(time.time()) // MINUTE * MINUTE - 200 * MINUTE
    write_lines("views.jsonl", make_count_records(views, MINUTE, start_s))


def create_alert(alert_id, time_s):
    """Return a live, firing drop on `/` at Unix time `time_s`. Its incident's ID is also `alert_id`."""
    timestamp = format_time(int(time_s))
    return {
        "id": alert_id,
        "incident": alert_id,
        "status": "firing",
        "kind": "drop",
        "page": "/",
        "live": True,
        "summary": "Drop",
        "time": timestamp,
        "since": timestamp,
    }


def create_hook(table, mutes=()):
    """Return the one hook that `table` configures, with the tables of `mutes` read in UTC."""
    (hook,) = create_hooks([table], mutes, "UTC")
    return hook

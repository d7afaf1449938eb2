"""Count views per page and minute in Quix Streams, exactly once."""

import argparse
from datetime import datetime

from quixstreams import Application
from quixstreams.dataframe.windows import Count


def parse_event_time_ms(event, *_):
    """Return the ISO 8601 `time` field of `event` in Unix milliseconds. Quix's other arguments are ignored."""
    return int(1000 * datetime.fromisoformat(event["time"]).timestamp())


def count_view(event, state):
    """Add `event` to the count of its page's open minute, which is kept in the per-page `state`.

    This is cheaper than a window: there is no grace period, and only the page's next event closes a minute.

    Returns:
        The `minute` and `views` of the minute that `event` closes, or None.
    """
    minute = parse_event_time_ms(event) // 60_000
    open_minute, views = state.get("open", (minute, 0))
    if minute > open_minute:
        state.set("open", (minute, 1))
        return {"minute": open_minute, "views": views}
    state.set("open", (open_minute, views + 1))
    return None


def main():
    """Consume the topic and publish the counts to `GROUP_ID.counts`, until the process is stopped."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("broker_address")
    parser.add_argument("topic")
    parser.add_argument("group_id")
    parser.add_argument("mode", choices=["window", "state"], help="tumbling windows, or plain keyed state")
    arguments = parser.parse_args()
    app = Application(
        arguments.broker_address,
        consumer_group=arguments.group_id,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        loglevel="WARNING",
    )
    if arguments.mode == "window":
        events = app.dataframe(app.topic(arguments.topic, timestamp_extractor=parse_event_time_ms))
        counts = events.tumbling_window(60_000, grace_ms=30_000).agg(views=Count()).final()
    else:
        counts = app.dataframe(app.topic(arguments.topic)).apply(count_view, stateful=True).filter(bool)
    counts.to_topic(app.topic(f"{arguments.group_id}.counts"))
    app.run()


if __name__ == "__main__":
    main()

"""Count views per page and minute in a Faust table."""

import argparse
import sys
from datetime import datetime

import faust

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("broker_address")
parser.add_argument("topic")
parser.add_argument("group_id")
parser.add_argument("partition_count", type=int)
arguments = parser.parse_args()

app = faust.App(
    arguments.group_id,
    broker=f"kafka://{arguments.broker_address}",
    topic_partitions=arguments.partition_count,
    web_enabled=False,
)
view_counts = app.Table("views", default=int)


@app.agent(app.topic(arguments.topic, value_serializer="json", key_serializer="raw"))
async def count_views(events):
    """Increment `view_counts` for the page and minute of each event in the stream."""
    async for event in events:
        minute = int(datetime.fromisoformat(event["time"]).timestamp()) // 60
        view_counts[f"{event['page']} {minute}"] += 1


sys.argv[1:] = ["worker"]  # Faust parses the command line itself.
app.main()

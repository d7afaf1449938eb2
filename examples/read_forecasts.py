"""Print the first bucket of each forecast as it is published, with kafka-python.

python examples/read_forecasts.py localhost:9092 pagecast
"""

import json
import sys

from kafka import KafkaConsumer

broker_address, name = sys.argv[1:]
consumer = KafkaConsumer(
    f"{name}.forecasts",
    bootstrap_servers=broker_address,
    isolation_level="read_committed",  # Skips the records of aborted transactions, such as a crashed worker's.
    auto_offset_reset="earliest",
)
for message in consumer:
    forecast = json.loads(message.value)
    lower = round(forecast["lower"][0])
    median = round(forecast["median"][0])
    upper = round(forecast["upper"][0])
    print(f"{forecast['page']!r} at {forecast['start']}: {median} views ({lower} to {upper})", flush=True)

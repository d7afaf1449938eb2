"""Send simulated page views with kafka-python: a backfill of the last three hours, and then in real time.

    python examples/send_views.py localhost:9092 views

After the backfill, /pricing surges from five to eight minutes past each quarter of an hour.
"""

import json
import random
import sys
import time

from kafka import KafkaProducer

VIEWS_PER_SECOND = {"/": 2.0, "/docs": 1.0, "/pricing": 0.5, "/checkout": 0.3}
BACKFILL_S = 3 * 3600
SURGE_FACTOR = 60

broker_address, topic = sys.argv[1:]
producer = KafkaProducer(bootstrap_servers=broker_address, linger_ms=50)
start_time_s = int(time.time())
event_time_s = start_time_s - BACKFILL_S
while True:
    time.sleep(max(event_time_s - time.time(), 0))  # Event time never runs ahead of the wall clock.
    for page, base_rate in VIEWS_PER_SECOND.items():
        is_surging = page == "/pricing" and event_time_s > start_time_s and 300 <= event_time_s % 900 < 480
        rate = base_rate * SURGE_FACTOR if is_surging else base_rate
        arrival_s = random.expovariate(rate)  # a Poisson process within this second
        while arrival_s < 1:
            producer.send(topic, json.dumps({"page": page, "time": event_time_s}).encode())
            arrival_s += random.expovariate(rate)
    event_time_s += 1

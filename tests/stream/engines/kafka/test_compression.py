"""Input topics in every compression codec of Kafka."""

import json
from pathlib import Path

import pytest
from confluent_kafka import Producer

from tests.stream.engines.kafka.deployment import Deployment
from tests.traffic import HOUR, MONDAY, make_event_records

CODECS = ("gzip", "snappy", "lz4", "zstd")  # in the order of their ids in a record batch, from 1
ATTRIBUTES_BYTE_INDEX = 22
MOUNTED_APP = """
import faust, pagecast
app = faust.App({name!r}, broker="kafka://{address}", web_enabled=False, stream_recovery_delay=0)
pagecast.mount(app, {topic!r}, name={name!r}, step="1h")
app.main()
"""


@pytest.mark.parametrize("runner", ["kafka", "faust", "mount"])
def test_compressed_records_are_counted(local_broker, pagecast, runner):
    with Deployment(local_broker.address, pagecast, "kafka" if runner == "kafka" else "faust") as deployment:
        deployment.create_topic(len(CODECS))
        for partition, codec in enumerate(CODECS):
            producer = Producer(
                {"bootstrap.servers": deployment.address, "compression.type": codec, "linger.ms": 60_000}
            )
            producer.list_topics(deployment.topic)
            for record in make_event_records({"/": [50] * 4}):
                producer.produce(deployment.topic, json.dumps(record), partition=partition)
            assert producer.flush(30) == 0
            segment = next(local_broker.directory.glob(f"log/{deployment.topic}-{partition}/*.log"))
            assert segment.read_bytes()[ATTRIBUTES_BYTE_INDEX] & 7 == partition + 1
        deployment.send_complete_through(MONDAY + 4 * HOUR)
        if runner == "mount":
            Path("app.py").write_text(
                MOUNTED_APP.format(name=deployment.name, address=deployment.address, topic=deployment.topic)
            )
            pagecast.start_script("app.py", "worker")
        else:
            deployment.start_worker("--step", "1h")
        deployment.wait_until_closed(MONDAY + 4 * HOUR)
        assert deployment.read_output("forecasts")[-1]["median"][0] == 200
        assert deployment.read_status()["counted_records"] == 800

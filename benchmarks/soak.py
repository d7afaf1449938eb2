"""Memory and the size of the internal topics under page churn, on a real broker.

    python -m benchmarks.soak [--minutes 75]

The worker runs with --serve and --max-pages 20000. Of 5,000 events a second, a tenth are for pages that never recur.
The rest are Zipf-distributed over a sliding window of pages. Event time starts in the past and runs 30 times as fast as
wall time, so a 1-minute bucket closes every 2 seconds. The broker deletes whole segments, so the topics' size
oscillates: each report gives its range over 15 minutes.
"""

import time
from contextlib import suppress

import httpx
import numpy as np
import polars as pl

from benchmarks import clickstream, kafka_harness
from benchmarks.arguments import create_parser
from benchmarks.timing import read_memory_mb
from pagecast.stream.engines.kafka.cluster import Cluster, produce_record
from pagecast.stream.engines.kafka.status import read_status

EVENTS_PER_S = 5000
UNIQUE_PAGES_PER_S = EVENTS_PER_S // 10
WINDOW_SHIFT_PER_S = 20  # pages
EVENT_TIME_SPEEDUP = 30
MAX_PAGES = 20_000
REPORT_INTERVAL_S = 900


def simulate_events(rng: np.random.Generator, elapsed_s: int) -> list[bytes]:
    """Return the JSON events to send in the wall-clock second that starts `elapsed_s` seconds into the run."""
    ranks = (MAX_PAGES ** rng.random(EVENTS_PER_S)).astype(int)
    page_ids = WINDOW_SHIFT_PER_S * elapsed_s - ranks
    page_ids[:UNIQUE_PAGES_PER_S] = 10**9 + EVENTS_PER_S * elapsed_s + np.arange(UNIQUE_PAGES_PER_S)
    pages = "/articles/" + pl.Series(rng.permutation(page_ids)).cast(pl.String)
    start_ms = 1000 * (clickstream.START_TIME_S + EVENT_TIME_SPEEDUP * elapsed_s)
    offsets_ms = np.arange(EVENTS_PER_S) * EVENT_TIME_SPEEDUP * 1000 // EVENTS_PER_S
    _, values = clickstream.encode_events(pages, start_ms + offsets_ms)
    return values


def print_report(cluster: Cluster, pid: int, elapsed_s: int, topic_sizes_mb: list[float]) -> None:
    """Print the memory, page count and lag of the worker `pid`, and the range of the sampled `topic_sizes_mb`."""
    status = read_status(cluster)
    print(
        f"minute {elapsed_s // 60}: {read_memory_mb(pid):.0f} MB of memory, "
        f"{min(topic_sizes_mb):.0f} to {max(topic_sizes_mb):.0f} MB of internal topics, "
        f"{status['pages']:,} pages, lag {status['lag']}",
        flush=True,
    )


def main() -> None:
    """Send events and one search request every second, and print a report every `REPORT_INTERVAL_S`."""
    parser = create_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=75)
    duration_s = 60 * parser.parse_args().minutes
    rng = np.random.default_rng(0)
    with kafka_harness.run_broker() as broker:
        cluster = kafka_harness.create_input_topic(broker.address)
        flags = ["--step", "1m", "--horizon", "60", "--max-pages", str(MAX_PAGES), "--serve", "0"]
        command = kafka_harness.build_worker_command(cluster, *flags)
        with kafka_harness.run_worker(command) as worker, httpx.Client(trust_env=False, timeout=60) as client:
            worker.wait_for_log(kafka_harness.MODEL_READY_MESSAGE)
            server_url = worker.wait_for_server_url()
            producer = cluster.create_producer()
            topic_sizes_mb = []
            start_s = time.monotonic()
            for elapsed_s in range(duration_s):
                for value in simulate_events(rng, elapsed_s):
                    produce_record(producer, cluster.topic, None, value)
                producer.poll(0)
                client.get(f"{server_url}/api/pages", params={"search": elapsed_s})
                time.sleep(max(start_s + elapsed_s + 1 - time.monotonic(), 0))
                with suppress(FileNotFoundError):  # The broker deleted a segment during the measurement.
                    topic_sizes_mb.append(kafka_harness.measure_internal_topics_mb(broker, cluster))
                if (elapsed_s + 1) % REPORT_INTERVAL_S == 0:
                    print_report(cluster, worker.process.pid, elapsed_s + 1, topic_sizes_mb)
                    topic_sizes_mb.clear()


if __name__ == "__main__":
    main()

"""Latency of the web page and the HTTP API at 100,000 pages, while a Kafka worker consumes 50,000 events a second.

    python -m benchmarks.serving

A 1-minute bucket closes every 10 seconds. Requests are for random pages and search terms, so they miss the cache. The
overhead of ten browsers is the worker's CPU time per record with them open, relative to that without them.
"""

import itertools
import multiprocessing
import shutil
import time

import httpx
import numpy as np
from playwright.sync_api import Browser, sync_playwright

from benchmarks import clickstream, kafka_harness, million_pages, simulation
from benchmarks.arguments import create_parser
from benchmarks.timing import read_cpu_time_s
from pagecast.stream.engines.kafka.cluster import Cluster, produce_record

PAGE_COUNT = 100_000
EVENTS_PER_S = 50_000
STEP_S = million_pages.STEP_S
WALL_S_PER_BUCKET = 10
BATCHES_PER_BUCKET = 50
PHASE_DURATION_S = 40
BROWSER_COUNT = 10
START_TIME_S = simulation.NEW_YEAR_S + 600


def produce_events_forever(source_url: str) -> None:
    """Produce up to `EVENTS_PER_S` raw events a second to the topic at `source_url`, in accelerated event time."""
    cluster = Cluster(source_url)
    producer = cluster.create_producer({"linger.ms": 20})
    page_names = clickstream.create_page_names(PAGE_COUNT)
    start_s = time.monotonic()
    for bucket in itertools.count():
        bucket_start_s = START_TIME_S + STEP_S * bucket
        views = simulation.simulate_views(np.array([bucket_start_s]), PAGE_COUNT)[0]
        page_indices = np.random.default_rng(bucket).permutation(np.arange(PAGE_COUNT).repeat(views))
        batches = np.array_split(page_indices[: EVENTS_PER_S * WALL_S_PER_BUCKET], BATCHES_PER_BUCKET)
        for batch_index, batch in enumerate(batches):
            time_ms = 1000 * bucket_start_s + 1000 * STEP_S * batch_index // BATCHES_PER_BUCKET
            _, values = clickstream.encode_events(page_names.gather(batch), np.full(len(batch), time_ms))
            for value in values:
                produce_record(producer, cluster.topic, None, value)
            next_send_time_s = start_s + WALL_S_PER_BUCKET * (bucket + (batch_index + 1) / BATCHES_PER_BUCKET)
            time.sleep(max(next_send_time_s - time.monotonic(), 0))


def report_request_latencies(client: httpx.Client) -> None:
    """Send search and forecast requests for `PHASE_DURATION_S`, and print the median and 99th percentile of each."""
    rng = np.random.default_rng(0)
    latencies_ms: dict[str, list[float]] = {"search": [], "forecast": []}
    deadline_s = time.monotonic() + PHASE_DURATION_S
    while time.monotonic() < deadline_s:
        page_index = rng.integers(PAGE_COUNT)
        search_term = page_index // 10 ** rng.integers(3)
        paths = {
            "search": f"/api/pages?limit=8&search={search_term}",
            "forecast": f"/api/forecast?page=/articles/{page_index}-a-title",
        }
        for endpoint, path in paths.items():
            response = client.get(path).raise_for_status()
            latencies_ms[endpoint].append(1000 * response.elapsed.total_seconds())
            time.sleep(0.02)
    for endpoint, samples_ms in latencies_ms.items():
        median_ms, p99_ms = np.quantile(samples_ms, [0.5, 0.99])
        print(
            f"{endpoint}: median {median_ms:.0f} ms, 99th percentile {p99_ms:.0f} ms, of {len(samples_ms)}", flush=True
        )


def measure_cpu_per_record(client: httpx.Client, pid: int) -> float:
    """Sleep for `PHASE_DURATION_S`, and return the CPU-seconds that the worker `pid` used per record read meanwhile."""
    initial_cpu_s = read_cpu_time_s(pid)
    initial_record_count = client.get("/api/status").json()["read_records"]
    time.sleep(PHASE_DURATION_S)
    cpu_s = read_cpu_time_s(pid) - initial_cpu_s
    record_count = client.get("/api/status").json()["read_records"] - initial_record_count
    return cpu_s / record_count


def measure_page_load(browser: Browser, server_url: str) -> float:
    """Open `server_url` in a new browser context, which stays open, and return the seconds until its chart is drawn."""
    tab = browser.new_context().new_page()
    start_s = time.monotonic()
    tab.goto(server_url, wait_until="commit")
    tab.wait_for_selector("#chart canvas")
    return time.monotonic() - start_s


def main() -> None:
    """Print the API latencies, the page load time and the CPU overhead of open browsers."""
    create_parser(__doc__).parse_args()
    with kafka_harness.run_broker() as broker, sync_playwright() as playwright:
        cluster = kafka_harness.create_input_topic(broker.address)
        command, _ = million_pages.seed_state(cluster, PAGE_COUNT, START_TIME_S)
        with kafka_harness.run_worker([*command, "--serve", "0"]) as worker:
            worker.wait_for_restore()
            pid = worker.process.pid
            server_url = worker.wait_for_server_url()
            source_url = kafka_harness.format_source_url(cluster)
            context = multiprocessing.get_context("spawn")
            context.Process(target=produce_events_forever, args=[source_url], daemon=True).start()
            client = httpx.Client(base_url=server_url, trust_env=False)
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            time.sleep(3 * WALL_S_PER_BUCKET)
            report_request_latencies(client)
            cpu_before_s = measure_cpu_per_record(client, pid)
            load_times_s = [measure_page_load(browser, server_url) for _ in range(BROWSER_COUNT)]
            print(f"page load: median {np.median(load_times_s):.2f} s, maximum {max(load_times_s):.2f} s")
            cpu_with_browsers_s = measure_cpu_per_record(client, pid)
            browser.close()
            cpu_after_s = measure_cpu_per_record(client, pid)
    baseline_s = (cpu_before_s + cpu_after_s) / 2
    overhead = cpu_with_browsers_s / baseline_s - 1
    print(f"{BROWSER_COUNT} browsers add {overhead:.0%} to {1e6 * baseline_s:.1f} us per record")


if __name__ == "__main__":
    main()

"""Seeded schedules of faults, each checked against the embedded engine.

Run `python -m tests.stream.engines.kafka.faults --help` for the options.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from tests.broker import LocalBroker, LocalCluster
from tests.processes import OUTPUTS, Processes, wait_until
from tests.stream.engines.kafka.deployment import Deployment, create_prelude
from tests.traffic import DAY, format_time, make_count_records, simulate_pages

FLAGS = ("--step", "1d", "--publish-every", "7d", "--horizon", "3")
START_S = int(datetime(1990, 3, 1, tzinfo=UTC).timestamp())
PAGE_COUNT = 10
DAY_COUNT = 36 * 365
SESSION_TIMEOUT_S = 3
_COMMON_FAULTS = [
    "kill",
    "freeze",
    "join",
    "leave",
    "restart the broker",
    "kill in a snapshot",
    "kill in a year-boundary refit",
]
FAULTS = {
    "kafka": _COMMON_FAULTS
    + [
        f"{action} before the {task} {step}"
        for action in ("kill", "freeze")
        for task in ("count", "model")
        for step in ("offsets", "commit")
    ]
    + ["hang in the count offsets", "hang in the model offsets"],
    "faust": [*_COMMON_FAULTS, "kill after sending", "freeze after sending"],
}
# These need a `LocalCluster`.
LEADER_FAULTS = {f"kill the leader of {suffix}": suffix for suffix in ("state", "counts", "snapshots", "the input")}
TAKEOVER_FAULT = "kill the leader of state and all workers but a new one"
_REPLICA_FAULTS = [*LEADER_FAULTS, TAKEOVER_FAULT, "restart the brokers in turn", "replace a disk"]
BROKER_FAULTS = {
    "kafka": _REPLICA_FAULTS
    + [f"kill the {task} {kind} coordinator" for task in ("count", "model") for kind in ("transaction", "group")],
    # This engine's only transaction is that of its first start.
    "faust": [*_REPLICA_FAULTS, "kill the founder transaction coordinator", "kill the faust group coordinator"],
}
PARTITION_COUNT = 3
INVALID_RECORD_INTERVAL_DAYS = 5
MAX_BACKLOG_DAYS = 100  # Without a bound, workers on a busy machine would fall ever further behind.


def create_invalid_record(day):
    """Return a record that every engine rejects. The reason varies with `day`."""
    record = {"page": f"/invalid/{day}", "time": format_time(START_S + day * DAY), "views": 1}
    return record | [{"views": -1}, {"time": "never"}, {"page": ""}][day % 3]


def choose_faults(engine, broker_count, fault_count, seed):
    """Return a seeded list of faults. On three brokers, each is a broker fault with probability 1/2."""
    generator = random.Random(seed)
    if broker_count == 1:
        return generator.choices(FAULTS[engine], k=fault_count)
    worker_faults = [fault for fault in FAULTS[engine] if fault != "restart the broker"]
    return [generator.choice(generator.choice([worker_faults, BROKER_FAULTS[engine]])) for _ in range(fault_count)]


class Schedule:
    """Runs workers under continuous input and injected faults, and checks their outputs.

    Attributes:
        sent_records: The input so far, in order.
        closed_before: The first open bucket, as the model last committed it.
        workers: The running, unfrozen worker processes.
        unthrottled_until_day: Input before this day is sent without a pause or a limit on the backlog.
    """

    def __init__(self, broker, pagecast, engine, seed, with_transactions=True):
        """Create the input topic on `broker`. `seed` determines the traffic and the faults' timing and targets."""
        self.broker = broker
        self.deployment = Deployment(broker.address, pagecast, engine).create_topic(
            PARTITION_COUNT, broker.replication_factor
        )
        self.random = random.Random(seed)
        self.records = make_count_records(
            simulate_pages(PAGE_COUNT, DAY_COUNT, 1, seed=seed, surprises=DAY_COUNT // 100), DAY, START_S
        )
        self.sent_records = []
        self.delivery_errors = []
        self.closed_before = ""
        self.prelude = create_prelude("fault_injection", f"install_worker_faults({with_transactions})")
        self.workers = []
        self.days_sent = 0
        self.unthrottled_until_day = 2 * 365
        self.stop = threading.Event()

    def run_faults(self, faults):
        """Inject `faults` in turn, require progress after each, and compare the outputs with the embedded engine's."""
        producer_thread = threading.Thread(target=self._produce_input)
        monitor = threading.Thread(target=self._monitor_progress, daemon=True)
        producer_thread.start()
        try:
            self._add_worker()
            self._add_worker()
            monitor.start()
            self._wait_for_progress()
            for fault in faults:
                time.sleep(self.random.uniform(0, 0.5))
                self._inject_fault(fault)
                self._wait_for_progress()
        finally:
            self.stop.set()
            producer_thread.join()
        end_s = START_S + self.days_sent * DAY
        self.deployment.send_complete_through(end_s)
        self.deployment.wait_until_closed(end_s)
        assert not self.delivery_errors
        expected = self.deployment.run_embedded(self.sent_records, *FLAGS, outputs=OUTPUTS)
        rejected = [
            record | {"source": self._get_source(record["source"]["line"])} for record in expected.pop("rejected")
        ]
        assert expected["alerts"]
        assert len(rejected) == len(range(0, self.days_sent, INVALID_RECORD_INTERVAL_DAYS))
        self.deployment.assert_published(expected, rejected)

    def _get_source(self, line_number):
        """Return the position on the topic of the record that the embedded engine read at `line_number`."""
        offset, partition = divmod(line_number - 1, PARTITION_COUNT)
        return {"topic": self.deployment.topic, "partition": partition, "offsets": [offset, offset]}

    def _produce_input(self):
        """Send one day of records at a time until `stop` is set, so that every fault interrupts work in progress."""
        producer_settings = {
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: self.delivery_errors.append(error),
        }
        producer = self.deployment.cluster.create_producer(producer_settings)
        while self.days_sent < DAY_COUNT and not self.stop.wait(
            0 if self.days_sent < self.unthrottled_until_day else 0.05
        ):
            is_backlog_full = self.closed_before < format_time(START_S + (self.days_sent - MAX_BACKLOG_DAYS) * DAY)
            if is_backlog_full and self.days_sent >= self.unthrottled_until_day:
                continue
            records = self.records[self.days_sent * PAGE_COUNT : (self.days_sent + 1) * PAGE_COUNT]
            if self.days_sent % INVALID_RECORD_INTERVAL_DAYS == 0:
                records.insert(1, create_invalid_record(self.days_sent))
            for record in records:
                partition = len(self.sent_records) % PARTITION_COUNT
                producer.produce(self.deployment.topic, json.dumps(record), partition=partition)
                self.sent_records.append(record)
            producer.flush()
            self.days_sent += 1

    def _monitor_progress(self):
        """Keep `closed_before` at the value that the model has last committed."""
        with closing(self.deployment.cluster.create_consumer("reader")) as reader:
            reader.assign([TopicPartition(self.deployment.cluster.get_prefixed_name("state"), 0, OFFSET_BEGINNING)])
            while not self.stop.is_set():
                for message in reader.consume(1000, 0.1):
                    if not message.error() and message.key() == b"model":
                        self.closed_before = json.loads(message.value())["status"]["closed_before"] or ""

    def _wait_for_progress(self):
        """Wait until a day that is sent after this call has been closed."""
        target = format_time(START_S + (self.days_sent + 1) * DAY)

        def is_target_closed():
            """Return whether the target day is closed. Fail if a worker has exited."""
            assert all(worker.poll() is None for worker in self.workers), "A worker has exited."
            return self.closed_before >= target

        wait_until(is_target_closed, timeout_s=120)

    def _add_worker(self):
        """Start a worker with the fault locations installed, and wait until it has started up."""
        short_session = {"PAGECAST_KAFKA_SESSION_TIMEOUT_MS": str(1000 * SESSION_TIMEOUT_S)}
        worker = self.deployment.start_worker(*FLAGS, prelude=self.prelude, env=os.environ | short_session)
        self.workers.append(worker)
        wait_until(lambda: "Reading" in worker.log())

    def _inject_broker_fault(self, fault):
        """Stop a broker, require progress without it, and bring it back in sync."""
        nodes = list(self.broker.nodes.values())
        if fault == "restart the brokers in turn":
            for node in self.random.sample(nodes, len(nodes)):
                node.stop_process(graceful=True)
                self.broker.start_stopped_nodes()
            return
        node = self.random.choice(nodes) if fault == "replace a disk" else self._find_target_node(fault)
        if fault == TAKEOVER_FAULT:  # The new worker restores while the metadata still names the dead leader.
            self._add_worker()
            for worker in self.workers[:-1]:
                worker.kill()
                worker.wait()
            del self.workers[:-1]
        node.stop_process()
        if fault == "replace a disk":
            node.format_disk()
        if len(self.workers) < 2:
            self._add_worker()
        self._wait_for_progress()
        self.broker.start_stopped_nodes()

    def _find_target_node(self, fault):
        """Return the broker node that is the leader or coordinator that `fault` names."""
        get_full_name = self.deployment.cluster.get_prefixed_name
        if fault == TAKEOVER_FAULT:
            return self.broker.find_leader(get_full_name("state"))
        if LEADER_FAULTS.get(fault) == "the input":
            return self.broker.find_leader(self.deployment.topic, self.random.randrange(PARTITION_COUNT))
        if fault in LEADER_FAULTS:
            return self.broker.find_leader(get_full_name(LEADER_FAULTS[fault]))
        task, kind = fault.split()[2:4]
        if kind == "group":
            return self.broker.find_group_coordinator(get_full_name(task))
        suffix = f"count.{self.random.choice(self.workers).pid}" if task == "count" else task
        return self.broker.find_transaction_coordinator(get_full_name(suffix))

    def _inject_fault(self, fault):
        """Apply one `fault` by name, undo it if it is a freeze, and keep at least two workers running."""
        print(f"{time.strftime('%H:%M:%S')} {fault}", flush=True)
        if fault in BROKER_FAULTS[self.deployment.engine]:
            self._inject_broker_fault(fault)
            return
        action, _, location = fault.partition(" ")
        target = self.random.choice(self.workers)
        if fault == "restart the broker":
            self.broker.kill()
            self.broker.start()
        elif action == "join":
            self._add_worker()
        elif location:
            target = self._arm_fault(fault)
        else:
            target.send_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "leave": signal.SIGTERM}[action])
        if action == "freeze":
            self.workers.remove(target)
            self._wait_for_progress()  # The others have taken over, or needed nothing from it.
            time.sleep(self.random.uniform(0, SESSION_TIMEOUT_S))
            target.send_signal(signal.SIGCONT)
            self.workers.append(target)
        elif action in ("kill", "leave"):
            assert target.wait(10) == (0 if action == "leave" else -signal.SIGKILL)
            self.workers.remove(target)
        if len(self.workers) < 2:
            self._add_worker()

    def _arm_fault(self, fault):
        """Arm `fault`, wait until a worker triggers it, and return that worker."""
        directory = self.deployment.pagecast.directory
        (directory / fault).touch()
        self.unthrottled_until_day = self.days_sent + 366 * ("refit" in fault)
        (triggered,) = wait_until(lambda: list(directory.glob("triggered *")))
        triggered.unlink()
        return next(worker for worker in self.workers if triggered.name == f"triggered {worker.pid}")


def main():
    """Run the seeded faults that the command line selects, checking the outputs after every ten."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=FAULTS, default="kafka")
    parser.add_argument("--brokers", type=int, choices=[1, 3], default=3)
    parser.add_argument("--without-transactions", action="store_true", help="show that the check can fail")
    arguments = parser.parse_args()
    faults = choose_faults(arguments.engine, arguments.brokers, arguments.faults, arguments.seed)
    broker_class = LocalBroker if arguments.brokers == 1 else LocalCluster
    with tempfile.TemporaryDirectory() as directory, broker_class(directory) as broker:
        for start in range(0, len(faults), 10):
            with Processes(tempfile.mkdtemp(dir=directory)) as pagecast:
                schedule = Schedule(
                    broker, pagecast, arguments.engine, arguments.seed + start, not arguments.without_transactions
                )
                schedule.run_faults(faults[start : start + 10])
            print(f"Exact after {min(start + 10, len(faults))} faults.", flush=True)
    for fault, count in Counter(faults).most_common():
        print(f"{count:4} {fault}")


if __name__ == "__main__":
    main()

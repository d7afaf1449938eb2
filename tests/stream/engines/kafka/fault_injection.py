"""Patches that run inside a worker, to kill, freeze or hang it at critical points.

A file in the working directory that is named after a fault arms it once. The worker that triggers the fault renames the
file to `triggered PID`. Every patch uses `unittest.mock.patch`, which fails if its target no longer exists.
"""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from confluent_kafka import Producer
from faust import App
from faust.tables.recovery import Recovery
from faust.transport.consumer import Consumer

from pagecast.stream.engines.faust.tasks import GaplessProducer
from pagecast.stream.engines.kafka import clients, count_task, log_replay, model_task, store
from pagecast.stream.engines.kafka.state_topic import encode_state_value
from pagecast.stream.modeling import step as model_step

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def claim_fault(fault):
    """Return whether `fault` was armed, and if so disarm it and record this process as its target."""
    try:
        Path(fault).rename(f"triggered {os.getpid()}")
    except FileNotFoundError:
        return False
    return True


def trigger_armed_fault(location):
    """Kill or freeze this process if the fault "kill `location`" or "freeze `location`" is armed."""
    for action, signal_number in SIGNALS.items():
        if claim_fault(f"{action} {location}"):
            os.kill(os.getpid(), signal_number)


def get_task_name(offsets):
    """Return "model" or "count": the task that commits these `offsets`."""
    return "model" if offsets[0].topic.endswith(".counts") else "count"


class FaultyProducer(Producer):
    """A producer with fault locations around the offsets of a transaction."""

    def send_offsets_to_transaction(self, offsets, *arguments):
        """Send `offsets`, and trigger any fault that is armed before, in or after the call."""
        task = get_task_name(offsets)
        trigger_armed_fault(f"before the {task} offsets")
        if claim_fault(f"hang in the {task} offsets"):
            threading.Event().wait()  # librdkafka sometimes does this after a broker's restart.
        super().send_offsets_to_transaction(offsets, *arguments)
        trigger_armed_fault(f"before the {task} commit")


class NonTransactionalWriter(GaplessProducer):
    """A replacement for `Transactions` without atomicity, which shows that the check of the outputs can fail."""

    def __init__(self, cluster, *_):
        """Create a plain producer, ignoring the transactional id and timeout."""
        super().__init__(cluster)

    def commit(self, state, consumer, offsets):
        """Flush the outputs, trigger any armed commit fault, and only then write `state`."""
        self.flush_records()
        if offsets:
            trigger_armed_fault(f"before the {get_task_name(offsets)} offsets")
            trigger_armed_fault(f"before the {get_task_name(offsets)} commit")
        for key, value in state.items():
            self.send_record("state", key, encode_state_value(value))
        self.flush_records()

    def abort(self):
        """Do nothing, since there is no transaction."""


def install_worker_faults(with_transactions=True):
    """Add the fault locations to this process, and make snapshots and refit slices frequent."""
    refit_series = model_step.refit_series
    produce_record = store.produce_record
    flush_records = GaplessProducer.flush_records

    def refit_with_fault(state, rows, config, *arguments):
        """Refit `rows`, then trigger any armed fault if this is an unfinished refit on 1 January."""
        refit_series(state, rows, config, *arguments)
        if config.calendar["day_of_year"][state.daily["current_day"][rows[0]]] == 0 and state.daily["refit_due"].any():
            trigger_armed_fault("in a year-boundary refit")

    def produce_with_fault(producer, *arguments, **options):
        """Produce a snapshot's chunk. If a fault is armed, flush the chunk and trigger it."""
        produce_record(producer, *arguments, **options)
        if Path("kill in a snapshot").exists():
            producer.flush()
            trigger_armed_fault("in a snapshot")

    def flush_with_fault(producer):
        """Flush `producer`, then trigger any armed fault."""
        flush_records(producer)
        trigger_armed_fault("after sending")

    patch.object(clients, "Producer", FaultyProducer).start()
    patch.object(count_task, "TRANSACTION_TIMEOUT_S", 3).start()
    # The schedule looks up the coordinator of this id.
    patch.object(count_task, "TRANSACTIONAL_ID_SUFFIX", f"count.{os.getpid()}").start()
    patch.object(log_replay, "MAX_REPLAY_S", 0.05).start()
    patch.object(model_step, "MAX_REFITS_PER_SLICE", 4).start()
    patch.object(model_step, "refit_series", refit_with_fault).start()
    patch.object(store, "produce_record", produce_with_fault).start()
    patch.object(GaplessProducer, "flush_records", flush_with_fault).start()
    if not with_transactions:
        patch.object(count_task, "Transactions", NonTransactionalWriter).start()
        patch.object(model_task, "Transactions", NonTransactionalWriter).start()


def install_faust_faults():
    """Make Faust's table recovery wait for a record that does not exist, and let a file fail one of its commits."""
    build_highwaters = Recovery._build_highwaters
    commit = Consumer.commit
    stop = App.stop

    async def build_excessive_highwaters(recovery, consumer, partitions, highwaters, title):
        """Set the offset at which each changelog's recovery ends one past its last record."""
        await build_highwaters(recovery, consumer, partitions, highwaters, title)
        for partition in highwaters:
            highwaters[partition] += 1

    async def commit_with_fault(consumer, *arguments, **options):
        """Commit offsets, or raise `AssertionError` once if the file `fail the commit` exists."""
        with suppress(FileNotFoundError):
            if any(consumer._acked.values()):  # As under live traffic, there are offsets to commit.
                Path("fail the commit").unlink()
                raise AssertionError
        return await commit(consumer, *arguments, **options)

    async def stop_and_record(app):
        """Stop `app`, then create the file `stopped`."""
        await stop(app)
        Path("stopped").touch()

    patch.object(Recovery, "_build_highwaters", build_excessive_highwaters).start()
    patch.object(Consumer, "commit", commit_with_fault).start()
    patch.object(App, "stop", stop_and_record).start()

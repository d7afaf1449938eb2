"""The production steps run in turn on real bytes, with the wall clock moved by hand."""

import json

import numpy as np

from pagecast.stream.core.outputs import OUTPUT_NAMES, Outputs
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.step import CountStep
from pagecast.stream.formats.json_lines import JsonRecordReader
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.state.snapshot import Snapshot
from tests.traffic import DAY, HOUR, MONDAY


class LiveSite:
    """A live pipeline with a count step for each partition. `now_ms` is its wall clock, and `outputs` accumulates."""

    def __init__(self, partitions=1, step_s=HOUR, **settings):
        self.settings = Settings(step_s, **settings)
        self.now_ms = 1000 * (MONDAY + 500 * DAY)
        self.pipeline = Pipeline(self.settings, live=True)
        self.steps = self._create_steps(partitions)
        self.outputs = Outputs()
        self._offset = 0

    @property
    def closed_before_s(self):
        """The end of the last closed bucket, or None."""
        query = self.pipeline.query
        return query.buckets.get_start_time(query.next_bucket) if query.has_started else None

    def send_records(self, records, partition=0):
        """Encode `records` as JSON, and process them as one batch of `partition`."""
        values = [json.dumps(record).encode() for record in records]
        table = JsonRecordReader(self.settings, None).read_records(values, self._offset + np.arange(len(values)))
        self._offset += len(values)
        self.now_ms += 1
        batch, rejected = self.steps[partition].count_records(table, partition, len(self.steps), self.now_ms)
        self.outputs.rejected.extend(rejected)
        self._process_batch(batch)

    def mark_complete(self, time_s):
        """Send `complete_through` on every partition."""
        for partition in range(len(self.steps)):
            self.send_records([{"complete_through": time_s}], partition)

    def send_heartbeats(self, seconds, partitions=None):
        """Advance the wall clock by `seconds`, then report `partitions`, or all, as idle."""
        self.now_ms += 1000 * seconds
        for partition in range(len(self.steps)) if partitions is None else partitions:
            self._process_batch(self.steps[partition].create_heartbeat(partition, len(self.steps), self.now_ms))

    def restart_pipeline(self, new_partitions=False):
        """Restore from an encoded snapshot. With `new_partitions`, do so as the embedded engine does."""
        chunks = map(bytes, self.pipeline.create_snapshot().encode_parts())
        self.pipeline = Pipeline.from_snapshot(Snapshot.from_chunks(chunks, "The snapshot"))
        if new_partitions:
            self.pipeline.reset_partitions()
            self.steps = self._create_steps(len(self.steps))

    def list_impulses(self):
        """Return the page, kind, status and time of each impulse so far."""
        return [(impulse.page, impulse.kind, impulse.status, impulse.time) for impulse in self.outputs.impulses]

    def list_alerts(self):
        """Return the page, kind and status of each alert so far."""
        return [(alert.page, alert.kind, alert.status) for alert in self.outputs.alerts]

    def get_forecast(self, page):
        """Return the last forecast that was published for `page`."""
        return [forecast for forecast in self.outputs.forecasts if forecast.page == page][-1]

    def encode_outputs(self):
        """Return the JSON of every output record so far."""
        return [line for _, _, line in self.outputs.encode_records()]

    def _create_steps(self, partition_count):
        """Return a new count step for each partition."""
        origins = [{"topic": "views", "partition": partition} for partition in range(partition_count)]
        return [CountStep(self.pipeline.query.buckets, self.settings.lateness_s, origin) for origin in origins]

    def _process_batch(self, batch):
        """Run `batch` through the pipeline, and append the results to `outputs`."""
        for outputs in self.pipeline.process_batch(batch):
            for name in OUTPUT_NAMES:
                getattr(self.outputs, name).extend(getattr(outputs, name))

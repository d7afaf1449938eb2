"""From batches of counts to buckets that are scheduled to close."""

from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.outputs import Rejected
from pagecast.stream.core.reasons import Reason
from pagecast.stream.counting.gaps import GapTracker
from pagecast.stream.counting.watermark import Watermark
from pagecast.stream.modeling.late_data import LateDataHandler
from pagecast.stream.modeling.step import ModelStep


class CountIntake:
    """Buffers counts, advances the watermark, and rejects the counts that no bucket can take."""

    def __init__(self, model: ModelStep) -> None:
        self.watermark = Watermark()
        self.gaps = GapTracker()
        self.late_data = LateDataHandler(model)
        self._model = model

    def consume_batch(self, batch: CountBatch, lateness_s: int, is_live: bool, log_late: bool) -> list[Rejected]:
        """Buffer the batch's counts, and schedule the buckets that the watermark has passed.

        This also advances the watermark and marks gaps as missing. It returns the rejected counts: the late ones, early
        outliers, and those of incomplete buckets.

        Args:
            batch: The next batch of any partition.
            lateness_s: The allowed lateness.
            is_live: Whether the batch comes from a live source, on which outlying times have not been rejected yet.
            log_late: Whether late counts cause a warning.
        """
        model = self._model
        rejected = []
        if len(batch.counts):
            late_counts = model.add_counts(batch.counts)
            if len(late_counts):
                rejected += self.late_data.reject_late_counts(late_counts, batch.origin)
                if log_late:
                    self.late_data.log_late_counts(late_counts, batch, lateness_s)
            if is_live and "records" in batch.counts:
                self.late_data.track_open_records(batch.counts)
        self.watermark.observe_batch(batch)
        partition_time_s = self.watermark.partition_times_s[batch.partition]
        model.mark_missing(self.gaps.observe_batch(batch, partition_time_s, model.buckets, lateness_s))
        model.mark_missing(self.gaps.pop_history_gap(self.watermark.time_s, model.buckets, lateness_s))
        if self.watermark.time_s == NO_TIME:
            return rejected
        stop_bucket = model.buckets.get_bucket(self.watermark.time_s)
        if stop_bucket > model.target_bucket:
            if is_live and not model.has_started:
                rejected += self.late_data.reject_early_outliers(batch.origin)
            incomplete = model.buffer.list_incomplete_buckets(stop_bucket)
            if len(incomplete):
                rejected += self.late_data.reject_open_buckets(incomplete, batch.origin, Reason.INCOMPLETE_BUCKET)
            model.schedule_close(stop_bucket)
        return rejected

"""The alert step's interface to the anomaly detectors: their alarms, and the changes that it may make to them."""

from typing import Self

import numpy as np
import polars as pl

from pagecast.models.config import ModelConfig
from pagecast.models.detection.alarms import assign_to_incident, clear_alarms, copy_alarm, start_settling
from pagecast.models.detection.impulses import ENDED, SHIFTED, STATUS_NAMES
from pagecast.models.state import OTHER_ROW, SITE_ROW
from pagecast.models.types import Flags, Floats, Ints, Records
from pagecast.models.update.bucket import detect_early_surges
from pagecast.stream.core.batches import aggregate_counts
from pagecast.stream.core.name_index import find_positions
from pagecast.stream.modeling.step import ModelStep


class AlarmSet:
    """A view of the alarms of some series or sections. A `mask` selects among them; a bool selects all or none."""

    def __init__(self, alarms: Records, config: ModelConfig) -> None:
        self._alarms = alarms
        self._config = config

    def select_row(self, row: int) -> Self:
        """Return a view of the one alarm at `row`, or of none if `row` is -1."""
        return type(self)(self._alarms[row : row + 1], self._config)

    def has_sign(self, sign: int) -> Flags:
        """Return whether each alarm is a surge (`sign` 1), a drop (-1) or off (0)."""
        return np.asarray(self._alarms["sign"] == sign)

    def has_assignment(self, assignment: int) -> Flags:
        """Return whether each alarm is `UNASSIGNED`, or assigned to an `OWN_INCIDENT` or a `GROUP_INCIDENT`."""
        return np.asarray(self._alarms["incident_assignment"] == assignment)

    def has_lasted(self) -> Flags:
        """Return whether each detector's current or last alarm outlasted its first bucket."""
        return np.asarray(self._alarms["length"] > 0)

    def get_ending(self, mask: Flags | slice = slice(None)) -> str:
        """Return "shifted" if most of the selected alarms closed as a level shift, else "ended"."""
        is_shifted = self._alarms["close_status"][mask] == SHIFTED
        return STATUS_NAMES[SHIFTED if 2 * is_shifted.sum() > len(is_shifted) else ENDED]

    def assign_alarms(self, mask: Flags | bool, assignment: int) -> None:
        """Record which kind of incident, if any, reports the selected alarms."""
        assign_to_incident(self._alarms, mask, assignment)

    def clear_alarms(self, mask: Flags | bool) -> None:
        """Turn the selected alarms off, and discard their accumulated evidence."""
        clear_alarms(self._alarms, mask)

    def start_settling(self, mask: Flags, sign: int) -> None:
        """After a level shift of `sign`, make the selected detectors less sensitive to further deviation of `sign`."""
        start_settling(self._alarms, mask, sign, self._config)

    def copy_from(self, source: AlarmSet, row: int, level: float) -> None:
        """Open the alarm at `row`, whose series has `level`, as a copy of the one alarm in `source`."""
        copy_alarm(self._alarms, row, source._alarms[0], level)


class Detectors:
    """The detectors of a model step, valid until its next `run_slice`.

    Attributes:
        series: The alarms of all series, by row.
        site: The site's alarm.
        sections: The alarms of all sections.
        series_names: The name of each row; null for the site.
        section_names: The name of each section.
    """

    def __init__(self, model: ModelStep) -> None:
        self._model = model
        self._state = model.series.state
        self.series = AlarmSet(self._state.alarms, model.config)
        self.site = self.series.select_row(SITE_ROW)
        self.sections = AlarmSet(model.series.sections.alarms, model.config)
        self.series_names = model.series.names
        self.section_names = model.series.section_names

    def find_section_alarm(self, name: str) -> AlarmSet:
        """Return the alarm of the section `name`, or an empty set if it has no detector."""
        (row,) = find_positions(pl.Series([name]), self.section_names)
        return self.sections.select_row(row)

    def is_observed(self) -> Flags:
        """Return whether each series has been measured at least once."""
        return np.asarray(self._state.holt_winters["observation_count"] > 0)

    def transfer_alarm(self, source: AlarmSet, row: int) -> None:
        """Open an alarm on the page at `row`, as a copy of the group's alarm in `source`."""
        self.series.copy_from(source, row, self._state.holt_winters["level"][row])

    def detect_early_surges(self) -> tuple[Floats, Floats] | None:
        """Open the surge alarms that the counts so far of the first open bucket would raise if it closed now.

        Returns:
            The open bucket's views so far and the expected views, by row; or None if no alarm opened.
        """
        model = self._model
        counts = aggregate_counts(model.buffer.get_counts().filter(bucket=model.next_bucket))
        rows: Ints = model.series.find_rows(counts["page"])
        counted_views = counts["views"].fill_null(0).to_numpy()
        is_known = rows >= OTHER_ROW
        views = np.bincount(rows[is_known], counted_views[is_known], len(self.series_names)).astype(np.float64)
        views[SITE_ROW] = counted_views.sum()
        expected = np.zeros(len(views))
        bucket_times = model.create_bucket_times(np.array([model.next_bucket]))
        if detect_early_surges(self._state, model.site_status, model.config, bucket_times, views, expected):
            return views, expected
        return None

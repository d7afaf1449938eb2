"""The alarm record of a page, a section or the site, and the operations that change it outside the detector.

The alert step groups alarms into incidents. It writes to alarm records only through `assign_to_incident`,
`clear_alarms`, `copy_alarm` and `start_settling`.
"""

from typing import NamedTuple

from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Flags, Record, Records, create_record_dtype

# Kinds of evidence: one bucket, two consecutive buckets, an EWMA of the last few, and one of the last few dozen.
SINGLE, PAIR, FAST, SLOW = range(4)
KIND_COUNT = 4  # number of kinds of evidence
EVIDENCE_GAINS = (1.0, 1.0, 0.25, 0.04)  # EWMA gain per bucket, by kind
UNASSIGNED, OWN_INCIDENT, GROUP_INCIDENT = range(3)  # values of `incident_assignment`
OUTAGE_MAGNITUDE = 10.0  # `magnitude` of an alarm opened by a silence
# After a level shift the estimators take days to follow. For this long, evidence in the same direction is halved.
SETTLING_DAYS = 7

# Fields of shape (KIND_COUNT, 2) are indexed by kind of evidence and by side: 0 for drops, 1 for surges.
STATE = create_record_dtype(
    observation_count="f4",  # buckets observed, up to the detector's memory
    # At SINGLE the previous score, at PAIR the previous autoregressive correction, at FAST and SLOW their EWMAs.
    accumulators=f"({KIND_COUNT},)f4",
    variance_excess=f"({KIND_COUNT},2)f4",  # mean square of the evidence, minus 1
    exceedance_counts=f"({KIND_COUNT},2)f4",  # decaying count of the runs above the tail threshold
    exceedance_sums=f"({KIND_COUNT},2)f4",  # decaying sum of their peaks' excess over that threshold
    run_peaks=f"({KIND_COUNT},)f4",  # signed peak of the run now above the tail threshold, or 0
    season_peak="f4",  # decaying maximum of the seasonal effect
    recent_level="f4",  # EWMA of the last few values
    decaying_maxima="(2,)f4",  # of single values, and of `recent_level`
    magnitude="f4",  # of the open alarm, in standard deviations
    recovery_evidence="f4",  # cumulative log-likelihood ratio in favor of the alarm being over
    level_before="f4",  # level when the alarm opened
    length="i4",  # buckets since the alarm opened
    settling_buckets="i4",  # remaining buckets of the settling period, with the sign of the shift
    normal_bucket_count="i2",  # consecutive normal buckets in the open alarm
    sign="i1",  # 1 in a surge, -1 in a drop, else 0
    close_status="i1",  # how the last alarm closed: `impulses.ENDED` or `impulses.SHIFTED`
    relapsed="?",  # the open alarm had normal buckets and then abnormal ones again
    incident_assignment="i1",  # set by the alert step: UNASSIGNED, OWN_INCIDENT or GROUP_INCIDENT
)
# The fields that describe an open alarm, as opposed to the learned thresholds.
_OPEN_ALARM_FIELDS = ("sign", "magnitude", "recovery_evidence", "length", "normal_bucket_count", "relapsed")


class Observation(NamedTuple):
    """One bucket and its one-step forecast. Views are rates per whole step; the other numbers are in log(1 + views)."""

    views: float  # observed; NaN if missing
    expected_views: float  # median of the forecast
    correction: float  # the autoregressive part of the forecast, which comes from the last few errors
    level: float  # level of the series
    variance: float  # error variance for this weekday and hour
    prior_variance: float  # extra variance due to unobserved seasonal slots and calendar effects
    surge_allowed: bool  # False on holidays and events


@inline
def open_alarm(state: Record, sign: int, magnitude: float, level: float) -> None:
    """Open an alarm in `state` that is not yet assigned to an incident.

    Args:
        state: Alarm `STATE` record.
        sign: 1 for a surge, -1 for a drop.
        magnitude: Size of the deviation, in standard deviations.
        level: Current level of the series, in log(1 + views).
    """
    state.sign = sign
    state.magnitude = magnitude
    state.level_before = level
    state.recovery_evidence = 0
    state.length = 0
    state.normal_bucket_count = 0
    state.relapsed = False
    state.incident_assignment = UNASSIGNED


@inline
def record_silence(state: Record, is_first: bool, level: float) -> None:
    """Treat a bucket of a silence, which is missing for the whole site, as a drop in `state`.

    The first bucket opens a drop alarm, replacing any surge alarm. Every bucket restarts the alarm's recovery.

    Args:
        state: Alarm `STATE` record.
        is_first: Whether this is the first bucket of the silence.
        level: Current level of the series, in log(1 + views).
    """
    if is_first and state.sign >= 0:
        open_alarm(state, -1, OUTAGE_MAGNITUDE, level)
    state.relapsed |= state.length > 0
    state.normal_bucket_count = 0


def assign_to_incident(alarms: Records, selection: Flags | int, assignment: int) -> None:
    """Record which kind of incident reports the selected alarms.

    Args:
        alarms: Alarm `STATE` records; modified in place.
        selection: Index or mask of the records to change; True selects all and False none.
        assignment: `OWN_INCIDENT`, `GROUP_INCIDENT`, or `UNASSIGNED` to have them grouped again.
    """
    alarms["incident_assignment"][selection] = assignment


def clear_alarms(alarms: Records, selection: Flags | bool) -> None:
    """Close the selected alarms, which other alarms explain, and discard their evidence so that they do not reopen.

    Args:
        alarms: Alarm `STATE` records; modified in place.
        selection: Index or mask of the records to change; True selects all and False none.
    """
    alarms["sign"][selection] = 0
    alarms["incident_assignment"][selection] = UNASSIGNED
    alarms["accumulators"][selection] = 0


def copy_alarm(alarms: Records, row: int, source: Record, level: float) -> None:
    """Open an alarm on a page as a copy of its section's or the site's. The page keeps its own thresholds.

    Args:
        alarms: Alarm `STATE` records; modified in place.
        row: Row of the page in `alarms`.
        source: Alarm `STATE` record of the section or the site.
        level: Current level of the series, in log(1 + views).
    """
    for field in _OPEN_ALARM_FIELDS:
        alarms[field][row] = source[field]
    alarms["level_before"][row] = level


def start_settling(alarms: Records, selection: Flags, sign: int, config: ModelConfig) -> None:
    """Halve the selected detectors' evidence in the direction of a level shift for the next `SETTLING_DAYS`.

    Args:
        alarms: Alarm `STATE` records; modified in place.
        selection: Mask of the records to change.
        sign: 1 after a shift up, -1 after a shift down.
        config: Constants of the step and the model.
    """
    alarms["settling_buckets"][selection] = sign * SETTLING_DAYS * config.buckets_per_day

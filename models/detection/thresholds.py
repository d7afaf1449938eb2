"""Alarm thresholds, learned per series with a peaks-over-threshold model.

For each kind of evidence and side, a series learns the variance of the evidence, how often it exceeds `TAIL_THRESHOLD`,
and by how much. With an exponential tail, the threshold follows from the allowed rate:

    threshold = TAIL_THRESHOLD + mean excess x ln(exceedance rate / allowed false alarm rate)
"""

import math

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.components.residuals import MIN_VARIANCE
from pagecast.models.config import ModelConfig
from pagecast.models.detection.alarms import EVIDENCE_GAINS, KIND_COUNT, SINGLE, SLOW, Observation
from pagecast.models.jit import inline
from pagecast.models.numerics import to_log, to_views
from pagecast.models.types import Record

TAIL_THRESHOLD = 2.5  # standardized evidence at which the exponential tail starts
MIN_THRESHOLD = 3.0  # standardized evidence at or below which no alarm opens
# Fractions of the allowed false alarm rate by kind. A spike that is gone one bucket later rarely needs an alert.
KIND_FRACTIONS = (0.03, 0.5, 0.27, 0.2)
NEW_MAXIMUM_RATE_FACTOR = 100  # on the allowed rate when load exceeds that of recent weeks, which is rare and harmful

# Pairs are indexed by side: drops, then surges.
SIDE_FRACTIONS = (0.65, 0.35)  # of the allowed false alarm rate
PRIOR_MEAN_EXCESS = (0.36, 0.45)  # over TAIL_THRESHOLD
MAX_EXCESS_RATIO = (1.55, 2.4)  # cap on one excess over the mean, so that real incidents do not raise the threshold
PRIOR_EXCEEDANCE_COUNT = 10  # weight of PRIOR_MEAN_EXCESS
EXTRAPOLATION_LOG_RATIO = 6.0  # log rate ratio beyond which the threshold gets a margin for estimation error
MAX_LOG_RATIO = 21.0  # cap on the log rate ratio, so that the largest sites still raise alarms

MIN_VIEWS = 5  # observed or expected, for any alarm
LARGE_LOG_CHANGE = 0.7  # a change is large if it exceeds this in log(1 + views),
LARGE_VIEWS_CHANGE = 10  # and reaches this in views
ONSET_MARGIN = 0.7  # any other change needs evidence this far above the onset threshold of an impulse
DEFAULT_WEEKLY_FALSE_ALARMS = 0.3  # a higher allowed rate reduces that margin


@inline
def get_evidence_variance(state: Record, kind: int, side: int) -> float:
    """Return the learned variance of one `kind` of evidence on one `side` (1 is surges), inflated while data is few."""
    small_sample_factor = 1 + 12 / (state.observation_count * EVIDENCE_GAINS[kind] + 1)
    return float(max(1 + state.variance_excess[kind, side], 0.7) * small_sample_factor)


@inline
def standardize_evidence(
    state: Record, kind: int, evidence: float, variance: float, seasonal_effect: float, error_std: float
) -> float:
    """Return `evidence` in its own standard deviations. A one-bucket surge counts only above the seasonal peak.

    Args:
        state: Alarm `STATE` record.
        kind: Kind of evidence: `SINGLE`, `PAIR`, `FAST` or `SLOW`.
        evidence: Signed raw evidence.
        variance: Its variance, from `get_evidence_variance`.
        seasonal_effect: The bucket's forecast minus the level and the autoregressive correction.
        error_std: Standard deviation of the bucket's error, in log(1 + views).
    """
    standardized = evidence / math.sqrt(variance)
    if kind == SINGLE and standardized > 0:
        return max(standardized - max(state.season_peak - seasonal_effect, 0.0) / error_std, 0.0)
    return standardized


@inline
def discount_prior_variance(config: ModelConfig, observation: Observation, evidence: float, score: float) -> float:
    """Return one-bucket `evidence` rescaled to the error variance alone, if an unknown season cannot explain it.

    Args:
        config: Constants of the step and the model.
        observation: The bucket's views and one-step forecast.
        evidence: Signed standardized evidence, in standard deviations.
        score: The bucket's error in standard deviations, including the prior variance. At or below the onset threshold,
            `evidence` is returned unchanged.
    """
    if abs(score) <= config.onset_threshold:
        return evidence
    return evidence * math.sqrt(1 + observation.prior_variance / max(observation.variance, MIN_VARIANCE))


@inline
def is_reportable(config: ModelConfig, observation: Observation, kind: int, evidence: float) -> bool:
    """Return whether a deviation is large enough to report, whatever the learned threshold.

    The bucket itself must deviate in the direction of `evidence`, since the alert quotes its views. It must involve at
    least `MIN_VIEWS`, and be either a large change or stronger than an impulse. A surge also needs
    `observation.surge_allowed`.

    Args:
        config: Constants of the step and the model.
        observation: The bucket's views and one-step forecast.
        kind: Kind of evidence: `SINGLE`, `PAIR`, `FAST` or `SLOW`.
        evidence: Signed standardized evidence, in standard deviations.
    """
    sign = math.copysign(1.0, evidence)
    views = observation.views
    baseline_views = to_views(to_log(observation.expected_views) - observation.correction)
    if sign * (views - observation.expected_views) <= 0 or max(views, baseline_views) < MIN_VIEWS:
        return False
    log_change = sign * math.log((1 + views) / (1 + baseline_views))
    is_large = log_change > LARGE_LOG_CHANGE and abs(views - baseline_views) >= LARGE_VIEWS_CHANGE
    weekly_false_alarms = config.false_alarm_rate * DAYS_PER_WEEK * config.buckets_per_day
    margin_reduction = max(math.log(weekly_false_alarms / DEFAULT_WEEKLY_FALSE_ALARMS), 0.0) + (kind == SLOW)
    is_strong = abs(evidence) > config.onset_threshold + ONSET_MARGIN - margin_reduction
    return (is_large or is_strong) and (sign < 0 or observation.surge_allowed)


@inline
def exceeds_threshold(
    state: Record, config: ModelConfig, kind: int, evidence: float, false_alarm_rate: float, is_new_maximum: bool
) -> bool:
    """Return whether `evidence` exceeds the threshold that the series' learned tail implies for `false_alarm_rate`.

    Evidence in the direction of a recent level shift is halved. The result is False before 5 observations.

    Args:
        state: Alarm `STATE` record.
        config: Constants of the step and the model.
        kind: Kind of evidence: `SINGLE`, `PAIR`, `FAST` or `SLOW`.
        evidence: Signed standardized evidence, in standard deviations.
        false_alarm_rate: Allowed false alarms per bucket for this detector.
        is_new_maximum: Whether the load is higher than in recent weeks, which lowers the threshold of a surge.
    """
    if evidence * state.settling_buckets > 0:
        evidence /= 2
    if abs(evidence) <= MIN_THRESHOLD or state.observation_count < 5:
        return False
    side = int(evidence > 0)
    fraction = KIND_FRACTIONS[kind] * SIDE_FRACTIONS[side]
    if side and is_new_maximum and state.observation_count > 2 * config.cycle_length:
        fraction *= NEW_MAXIMUM_RATE_FACTOR
    exceedance_count = state.exceedance_counts[kind, side]
    exceedance_rate = (exceedance_count + 1) / (state.observation_count + 100)
    log_ratio = math.log(exceedance_rate / (false_alarm_rate * fraction))
    # A few exceedances determine the far tail poorly, and the threshold of one page among many lies there.
    margin = 1 + max(log_ratio - EXTRAPOLATION_LOG_RATIO, 0.0) / (3 * (exceedance_count + PRIOR_EXCEEDANCE_COUNT))
    threshold = TAIL_THRESHOLD + _get_mean_excess(state, kind, side) * min(log_ratio * margin, MAX_LOG_RATIO)
    return bool(abs(evidence) > threshold)


@inline
def update_tail(state: Record, kind: int, evidence: float) -> None:
    """Update the tail statistics in `state`. A run above `TAIL_THRESHOLD` counts once, by its peak, when it ends.

    Args:
        state: Alarm `STATE` record.
        kind: Kind of evidence: `SINGLE`, `PAIR`, `FAST` or `SLOW`.
        evidence: Signed standardized evidence, in standard deviations.
    """
    peak = state.run_peaks[kind]
    if peak != 0 and evidence * math.copysign(1.0, peak) < TAIL_THRESHOLD - 1:
        side = int(peak > 0)
        max_excess = MAX_EXCESS_RATIO[side] * _get_mean_excess(state, kind, side)
        state.exceedance_sums[kind, side] += min(abs(peak) - TAIL_THRESHOLD, max_excess)
        state.exceedance_counts[kind, side] += 1
        state.run_peaks[kind] = 0
    if abs(evidence) > max(TAIL_THRESHOLD, abs(state.run_peaks[kind])):
        state.run_peaks[kind] = evidence


@inline
def decay_tails(state: Record, memory_buckets: int) -> None:
    """Decay all exceedance counts and sums in an alarm record by one bucket, with time constant `memory_buckets`."""
    for kind in range(KIND_COUNT):
        for side in range(2):
            state.exceedance_counts[kind, side] *= 1 - 1 / memory_buckets
            state.exceedance_sums[kind, side] *= 1 - 1 / memory_buckets


@inline
def _get_mean_excess(state: Record, kind: int, side: int) -> float:
    """Return the mean excess over `TAIL_THRESHOLD` of one `kind` and `side` of evidence, shrunk toward the prior."""
    total = float(state.exceedance_sums[kind, side]) + PRIOR_EXCEEDANCE_COUNT * PRIOR_MEAN_EXCESS[side]
    return total / (float(state.exceedance_counts[kind, side]) + PRIOR_EXCEEDANCE_COUNT)

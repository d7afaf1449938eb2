"""The alarm detector: it accumulates four kinds of evidence from a series' errors, and opens and closes its alarm."""

import math

from pagecast.models.components import residuals
from pagecast.models.config import ModelConfig
from pagecast.models.detection import alarms, impulses, thresholds
from pagecast.models.detection.alarms import EVIDENCE_GAINS, FAST, KIND_COUNT, PAIR, SINGLE, SLOW, Observation
from pagecast.models.detection.thresholds import TAIL_THRESHOLD
from pagecast.models.jit import inline
from pagecast.models.numerics import clip_magnitude, minmod, to_log
from pagecast.models.types import Record

MEMORY_DAYS = 90  # time constant of the tail statistics
MAXIMUM_DECAY_DAYS = 40  # days in which the decaying maximum of single values falls by 1 in log(1 + views)
DISPERSION_FRACTION = 0.15  # of the non-Poisson variance, in the negative binomial that caps a score
RECOVERY_THRESHOLD = 6.0  # log-likelihood ratio at which an alarm may close
SEVERE_MAGNITUDE = 6.0  # standard deviations from which an alarm counts as severe
MAX_OUTAGE_DAYS = 14  # how long near-zero traffic keeps a drop alarm open


@inline
def update_detector(
    state: Record, config: ModelConfig, observation: Observation, false_alarm_rate: float, level_shifted: bool
) -> bool:
    """Update the evidence and thresholds in `state` with one closed bucket, and open or close its alarm.

    Args:
        state: Alarm `STATE` record.
        config: Constants of the step and the model.
        observation: The bucket's views and one-step forecast.
        false_alarm_rate: Allowed false alarms per bucket for this detector.
        level_shifted: Whether the series' level was shifted in this bucket, which closes an open alarm.

    Returns:
        Whether an alarm opened, closed or escalated.
    """
    value = to_log(observation.views)
    expected = to_log(observation.expected_views)
    error_std = _compute_error_std(observation)
    error = value - expected
    uncorrected_error = error + observation.correction
    seasonal_effect = expected - observation.correction - observation.level
    score_limit = _compute_score_limit(observation, max(abs(error), abs(uncorrected_error)) / error_std)
    score = clip_magnitude(error / error_std, score_limit)
    residual = clip_magnitude(uncorrected_error / error_std, score_limit + 1)

    memory_buckets = MEMORY_DAYS * config.buckets_per_day
    state.observation_count = min(state.observation_count + 1, memory_buckets)
    peak_decay = (state.season_peak - seasonal_effect) / (3 * config.buckets_per_day)
    state.season_peak = max(seasonal_effect, state.season_peak - peak_decay)
    state.recent_level += max(EVIDENCE_GAINS[FAST], 1 / state.observation_count) * (value - state.recent_level)
    state.settling_buckets -= int(state.settling_buckets > 0) - int(state.settling_buckets < 0)

    # Both scores of a pair use the correction from before the first bucket, which has not absorbed the deviation.
    accumulators = state.accumulators
    second_score = clip_magnitude((uncorrected_error - accumulators[PAIR]) / error_std, score_limit)
    pair_evidence = _combine_pair(accumulators[SINGLE], second_score)
    accumulators[SINGLE] = score
    accumulators[PAIR] = observation.correction

    new_sign = 0
    new_magnitude = 0.0
    for kind in range(KIND_COUNT):
        evidence = score if kind == SINGLE else pair_evidence
        if kind >= FAST:
            accumulators[kind] += EVIDENCE_GAINS[kind] * (min(max(residual, -6.0), 3.0) - accumulators[kind])
            average = accumulators[kind] - (kind == FAST) * 0.7 * accumulators[SLOW]
            evidence = average * math.sqrt(2 / EVIDENCE_GAINS[kind] - 1)  # unit variance for white noise
        side = int(evidence > 0)
        variance = thresholds.get_evidence_variance(state, kind, side)
        if state.sign == 0 and evidence != 0:
            variance_excess = min(evidence * evidence, 9 * variance) - 1
            sample_size = min(state.observation_count / 2 + 5, max(memory_buckets / 4, 150))
            state.variance_excess[kind, side] += (variance_excess - state.variance_excess[kind, side]) / sample_size
        if evidence * evidence > TAIL_THRESHOLD * TAIL_THRESHOLD * variance or state.run_peaks[kind] != 0:
            standardized = thresholds.standardize_evidence(state, kind, evidence, variance, seasonal_effect, error_std)
            maxima = state.decaying_maxima
            is_new_maximum = value > maxima[0] if kind < FAST else state.recent_level > maxima[1]
            tested = standardized
            if kind == SINGLE:
                tested = thresholds.discount_prior_variance(config, observation, standardized, score)
            if (
                new_sign == 0
                and thresholds.is_reportable(config, observation, kind, tested)
                and thresholds.exceeds_threshold(state, config, kind, tested, false_alarm_rate, is_new_maximum)
            ):
                new_sign = 2 * side - 1
                new_magnitude = (residual if kind < FAST else accumulators[FAST]) * new_sign
            thresholds.update_tail(state, kind, standardized)

    maximum_decay = 1 / (MAXIMUM_DECAY_DAYS * config.buckets_per_day)
    state.decaying_maxima[0] = max(value, state.decaying_maxima[0] - maximum_decay)
    state.decaying_maxima[1] = max(state.recent_level, state.decaying_maxima[1] - 0.3 * maximum_decay)
    if state.observation_count == memory_buckets:
        thresholds.decay_tails(state, memory_buckets)

    if state.sign != 0:
        open_sign = state.sign
        if not _close_if_recovered(state, config, observation, residual * open_sign, error_std, level_shifted):
            return _escalate_if_worse(state, residual * open_sign)
        if new_sign != -open_sign:
            return True
    if new_sign != 0:
        alarms.open_alarm(state, new_sign, new_magnitude, observation.level)
    return new_sign != 0


@inline
def detect_early_surge(state: Record, config: ModelConfig, observation: Observation, false_alarm_rate: float) -> bool:
    """Open a surge alarm in `state` if the views so far in an open bucket would raise one with no further views.

    Args:
        state: Alarm `STATE` record.
        config: Constants of the step and the model.
        observation: The views so far, and the forecast for the whole bucket.
        false_alarm_rate: Allowed false alarms per bucket for this detector.

    Returns:
        Whether an alarm was opened. The learned thresholds are not changed.
    """
    value = to_log(observation.views)
    expected = to_log(observation.expected_views)
    error_std = _compute_error_std(observation)
    score = min((value - expected) / error_std, _compute_score_limit(observation, math.inf))
    variance = thresholds.get_evidence_variance(state, SINGLE, 1)
    seasonal_effect = expected - observation.correction - observation.level
    standardized = thresholds.standardize_evidence(state, SINGLE, score, variance, seasonal_effect, error_std)
    evidence = thresholds.discount_prior_variance(config, observation, standardized, score)
    if state.sign != 0 or score <= 0 or not thresholds.is_reportable(config, observation, SINGLE, evidence):
        return False
    is_new_maximum = value > state.decaying_maxima[0]
    if thresholds.exceeds_threshold(state, config, SINGLE, evidence, false_alarm_rate, is_new_maximum):
        alarms.open_alarm(state, 1, score, observation.level)
    return bool(state.sign != 0)


@inline
def _compute_error_std(observation: Observation) -> float:
    """Return the standard deviation of the bucket's error in log(1 + views), including the prior variance."""
    return math.sqrt(max(observation.variance, residuals.MIN_VARIANCE) + observation.prior_variance)


@inline
def _compute_score_limit(observation: Observation, absolute_score: float) -> float:
    """Return the negative binomial cap on a bucket's score, since the log scale overstates how rare a small count is.

    Args:
        observation: The bucket's views and one-step forecast.
        absolute_score: Largest score that will be capped. Up to 2 no cap applies, and 2 is returned.
    """
    if absolute_score > 2:
        return residuals.compute_deviance_score(
            observation.views, observation.expected_views, observation.variance, DISPERSION_FRACTION
        )
    return 2.0


@inline
def _combine_pair(first_score: float, second_score: float) -> float:
    """Return the evidence of two consecutive scores: dominated by the weaker one, and 0 if their signs differ."""
    weaker = minmod(first_score, second_score)
    return 1.4 * (0.7 * weaker + 0.3 * clip_magnitude((first_score + second_score) / 2, 2 * abs(weaker)))


@inline
def _escalate_if_worse(state: Record, residual: float) -> bool:
    """Raise the magnitude of an open alarm that has become far worse, and release it from any group incident.

    Args:
        state: Alarm `STATE` record.
        residual: The bucket's error before the autoregressive correction, in standard deviations; positive in the
            direction of the alarm.

    Returns:
        Whether the alarm escalated.
    """
    if residual < 2 * max(state.magnitude, 0.0) + SEVERE_MAGNITUDE:
        return False
    state.magnitude = residual
    if state.incident_assignment == alarms.GROUP_INCIDENT:
        state.incident_assignment = alarms.UNASSIGNED
    return True


@inline
def _close_if_recovered(
    state: Record, config: ModelConfig, observation: Observation, residual: float, error_std: float, level_shifted: bool
) -> bool:
    """Update the recovery evidence of the open alarm in `state`, and close it if it is over or has become a shift.

    A weak alarm needs more normal buckets than a severe one, and so does one that has relapsed. Closing clears
    the evidence and the incident assignment, and after a shift starts the settling period.

    Args:
        state: Alarm `STATE` record.
        config: Constants of the step and the model.
        observation: The bucket's views and one-step forecast.
        residual: The bucket's error before the autoregressive correction, in standard deviations; positive in the
            direction of the alarm.
        error_std: Standard deviation of the bucket's error, in log(1 + views).
        level_shifted: Whether the series' level was shifted in this bucket, which closes an open alarm.

    Returns:
        Whether the alarm closed.
    """
    magnitude = max(state.magnitude, 1.0)
    state.length += 1
    is_outage = (
        state.sign < 0 and to_log(observation.views) < max(state.level_before - 3, 0.1) and state.level_before > 1.5
    )
    # Even if the estimators have adapted to it.
    if is_outage and state.length < MAX_OUTAGE_DAYS * config.buckets_per_day:
        _interrupt_recovery(state)
        return False
    state.recovery_evidence = max(state.recovery_evidence + magnitude * (min(magnitude, 4.0) / 2 - residual), 0.0)
    if residual < impulses.END_THRESHOLD:
        state.normal_bucket_count = min(state.normal_bucket_count + 1, 30_000)
    else:
        _interrupt_recovery(state)
    required_count = min(state.length // 2 + 1, config.buckets_per_day // 72) if state.relapsed or residual > 1 else 0
    if state.magnitude < SEVERE_MAGNITUDE:
        state.magnitude += 0.1 * (residual - state.magnitude)
    has_recovered = state.recovery_evidence > RECOVERY_THRESHOLD and state.normal_bucket_count >= max(required_count, 1)
    max_length = config.min_shift_buckets * (1 if state.magnitude < SEVERE_MAGNITUDE else 3)
    if not (has_recovered or level_shifted or state.length >= max_length):
        return False
    level_moved = state.sign * (observation.level - state.level_before) > max(0.15, error_std)
    if has_recovered and not (level_moved or level_shifted):
        state.close_status = impulses.ENDED
    else:
        state.close_status = impulses.SHIFTED
        settling_buckets = alarms.SETTLING_DAYS * config.buckets_per_day
        state.settling_buckets = settling_buckets if state.sign > 0 else -settling_buckets
    state.sign = 0
    state.incident_assignment = alarms.UNASSIGNED
    for kind in range(KIND_COUNT):
        state.accumulators[kind] = 0
    return True


@inline
def _interrupt_recovery(state: Record) -> None:
    """Reset an open alarm's count of consecutive normal buckets, and mark it as relapsed if it had any."""
    state.relapsed |= state.normal_bucket_count > 0
    state.normal_bucket_count = 0

"""Alarms on sections of a site, such as /checkout/*: the detector runs on their pages' summed views and forecasts."""

import math

from pagecast.models.components import residuals
from pagecast.models.config import ModelConfig
from pagecast.models.detection import detector, impulses
from pagecast.models.detection.alarms import Observation
from pagecast.models.jit import inline
from pagecast.models.types import Record, create_record_dtype

NO_SECTION = 0  # section row of the pages that are in no section

SUMS = create_record_dtype(
    views="f8",  # of the section's pages in the current bucket
    expected="f8",  # sum of their median forecasts, in views
    weighted_prior_variance="f4",  # sum of their prior variances times their expected views
    page_count="i4",  # pages added in the current bucket
    bias="f4",  # learned gap in log(1 + views) between the sum of medians and the median of the sum; persists
)


@inline
def add_page(sums: Record, views: float, expected_views: float, prior_variance: float) -> None:
    """Add one page's bucket to its section's `sums`, unless its views or its forecast are NaN.

    Args:
        sums: `SUMS` record of the section.
        views: Observed views.
        expected_views: Median forecast, in views.
        prior_variance: The page's variance due to unobserved seasonal slots and calendar effects.
    """
    if not math.isnan(views + expected_views):
        sums.views += views
        sums.expected += expected_views
        sums.weighted_prior_variance += prior_variance * expected_views
        sums.page_count += 1


@inline
def update_section(
    sums: Record,
    residual_state: Record,
    alarm: Record,
    config: ModelConfig,
    false_alarm_rate: float,
    surge_allowed: bool,
) -> bool:
    """Run the detector on one section's summed bucket, then reset `sums`. Mutates all three records.

    `sums.bias` is not reset: it corrects the forecast, and is learned only while no alarm is open. An alarm closes once
    it has lasted `config.min_shift_buckets`.

    A section with a single page is skipped unless its alarm is open.

    Args:
        sums: `SUMS` record of the section.
        residual_state: Its `residuals.STATE` record.
        alarm: Its `alarms.STATE` record.
        config: Constants of the step and the model.
        false_alarm_rate: Allowed false alarms per bucket for this detector.
        surge_allowed: False on holidays and events.

    Returns:
        Whether the section's alarm opened, closed or escalated.
    """
    alarm_changed = False
    if sums.page_count > 1 or (sums.page_count == 1 and alarm.sign != 0):
        expected = max(math.log1p(sums.expected) + sums.bias, 0.0)
        expected_views = math.expm1(expected)
        error = math.log1p(sums.views) - expected
        variance = residuals.predict_variance(residual_state, expected_views)
        prior_variance = sums.weighted_prior_variance / (sums.expected + 1e-9)
        observation = Observation(sums.views, expected_views, 0.0, expected, variance, prior_variance, surge_allowed)
        level_shifted = alarm.length >= config.min_shift_buckets and alarm.sign != 0
        alarm_changed = detector.update_detector(alarm, config, observation, false_alarm_rate, level_shifted)
        if alarm.sign == 0:
            residuals.update_variance(residual_state, config, error, expected_views)
            sums.bias += max(config.variance_gain, 1 / residual_state.observation_count) * min(max(error, -0.5), 0.5)
        if alarm_changed and alarm.close_status == impulses.SHIFTED and alarm.length < config.min_shift_buckets:
            # A section's level is only this bucket's forecast, so a change in it is not evidence of a shift.
            alarm.close_status = impulses.ENDED
    sums.views = 0
    sums.expected = 0
    sums.weighted_prior_variance = 0
    sums.page_count = 0
    return alarm_changed

"""Site-wide status: whether a bucket without records is zero or missing, and the split of the false alarm rate.

A silence is a run of buckets without observed views that are treated as missing, not as zero.
"""

import math

from pagecast.models import prediction
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.components import residuals
from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline, kernel
from pagecast.models.state import SITE_ROW, State
from pagecast.models.types import Record, create_record_dtype

MAX_EMPTY_BUCKETS = 1000  # a run without records that is longer than this and than a week is always a silence
# Fractions of the false alarm rate. The rest is a margin for tails heavier than the clipped ones that are learned.
PAGES_FRACTION = 0.25  # divided among the pages
SECTIONS_FRACTION = 0.05  # divided among the sections
SITE_FRACTION = 0.05  # for the site's total

SITE_STATUS = create_record_dtype(
    empty_bucket_count="i8",  # length of the current run of buckets without an observed record
    expected_views="f8",  # the site's views expected in that run
    silent="?",  # the run is implausible as zero traffic, so its buckets are missing
    page_count="i8",  # series other than the site that were updated in the last bucket
    section_count="i8",  # sections that had more than one page in the last bucket
    refit_due="?",  # a refit fell due in the last bucket
    alarm_changed="?",  # an alarm or a silence opened or closed in the last bucket, or an alarm escalated
)


@inline
def get_page_false_alarm_rate(config: ModelConfig, site_status: Record) -> float:
    """Return the false alarms per bucket allowed to each page: an equal part of the pages' fraction of the rate."""
    return config.false_alarm_rate * (PAGES_FRACTION / max(int(site_status.page_count), 1))


@inline
def get_section_false_alarm_rate(config: ModelConfig, site_status: Record) -> float:
    """Return the false alarms per bucket allowed to each section: an equal part of the sections' fraction."""
    return config.false_alarm_rate * SECTIONS_FRACTION / max(int(site_status.section_count), 1)


@inline
def get_site_false_alarm_rate(config: ModelConfig) -> float:
    """Return the false alarms per bucket allowed to the detector on the site's total."""
    return config.false_alarm_rate * SITE_FRACTION


@inline
def update_silence(
    state: State,
    site_status: Record,
    bucket_time: Record,
    config: ModelConfig,
    has_observations: bool,
    has_records: bool,
) -> None:
    """Set `site_status.silent`, which decides whether a bucket with no observed views is missing instead of zero.

    This also updates `empty_bucket_count` and `expected_views`, which describe the current run of such buckets.

    Args:
        state: State of all series.
        site_status: `SITE_STATUS` record.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        has_observations: Whether any record in the bucket has views that are not null. That ends a silence.
        has_records: Whether the bucket has any record. If all are null, that starts a silence.
    """
    if has_observations:
        site_status.empty_bucket_count = 0
        site_status.expected_views = 0.0
        site_status.silent = False
    elif not site_status.silent:
        site_status.empty_bucket_count += 1
        expected = max(prediction.predict_baseline(state, SITE_ROW, bucket_time, config), 0.0)
        site_status.expected_views += math.expm1(expected) * bucket_time.exposure
        is_too_long = site_status.empty_bucket_count > max(MAX_EMPTY_BUCKETS, DAYS_PER_WEEK * config.buckets_per_day)
        site_status.silent = (
            has_records or is_too_long or is_implausibly_empty(state, config, site_status.expected_views)
        )


@kernel
def is_implausibly_empty(state: State, config: ModelConfig, expected_views: float) -> bool:
    """Return whether zero views on the whole site would score as a drop, in a period with `expected_views`."""
    variance = residuals.predict_variance(state.residuals[SITE_ROW], expected_views)
    prior_variance = prediction.compute_prior_variance(state.holt_winters[SITE_ROW], config)
    score = residuals.compute_score(0.0, expected_views, -math.log1p(expected_views), variance, prior_variance)
    return score < -config.onset_threshold

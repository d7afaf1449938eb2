"""The inputs of the ensemble network, by name. `weights.npz` depends on their order.

An additive feature is a difference in log(1 + views); the network predicts a coefficient for it, and it belongs to one
component of an explanation. A gating feature only influences the coefficients and the spread. Series features are
computed once per series, and horizon features once per series and forecast bucket.

Windows are in days and exclude weekday effects. A suffix _1 or _2 is the number of years back, and _minmod is the
smaller of both years' values if they agree in sign. A feature that cannot be computed yet is 0.
"""

from pagecast.models.components.profiles import LEVEL_COUNT
from pagecast.models.types import create_record_dtype

COMPONENTS = ("level", "daily", "weekly", "yearly", "events", "borrowed")  # of an explanation


def _add_year_suffixes(*names: str) -> list[str]:
    """Return each name twice, with the suffixes `_1` and `_2`."""
    return [f"{name}_{year}" for name in names for year in (1, 2)]


# The first fields of a series record. They scale the network's inputs and outputs.
SCALE_NAMES = [
    "reference",  # median of the last 28 observed days; the forecast is this plus the weighted additive features
    "input_scale",  # divides the additive features where they are inputs
    "noise_scale",  # standard deviation of one bucket, which multiplies the spread of the quantiles
    "bias_scale",  # multiplies the network's free offset; 0 for a constant series, which is forecast exactly
    "mean_views",  # recent mean views per bucket
]
SERIES_ADDITIVE = {
    "level": [  # minus `reference`, unless described as a difference
        *("last_day", "previous_day", "mean_3"),  # the last observed days
        *("median_7", "median_14", "median_56"),  # of the last observed days
        *("p20_28", "p20_56"),  # their 20th percentile
        *("mean_28", "mean_91", "mean_182", "mean_365", "mean_730"),  # of the last calendar days
        *("biweekly_median", "biweekly_p10"),  # quantiles of the last year's 14-day means
        "yearly_growth",  # the last 91 days minus the same days a year earlier
        *("holt_winters_level", "slow_level", "kalman_level"),  # of the streaming estimators
        "impulse_error",  # recent error of the open impulse
        *("site_recent_deviation", "site_day_deviation"),  # the site's recent levels minus its Holt-Winters level
        "site_level_deviation",  # that level minus the site's slow level
        *(f"recent_level_{index}" for index in range(LEVEL_COUNT)),  # from `profiles`, fastest first
    ],
    "yearly": [
        # The week, the quarter and a whole year around today's date in an earlier year, minus the 28 days before it.
        *_add_year_suffixes("past_week", "past_quarter", "past_year"),
        "essf_recent",  # mean of the yearly season over the last 28 days
        "year_end_recent",  # mean of `year_end` over the last 7 days
    ],
    "borrowed": [  # like the features above, of the series' values as fitted by the pool
        *("pool_mean_3", "pool_mean_7", "pool_mean_91", "pool_mean_365"),
        *("pool_yearly_growth", "pool_past_week"),
    ],
}
SERIES_GATING = [
    "traffic_level",  # `reference`, capped
    *("log_daily_noise", "log_bucket_noise"),  # standard deviations
    *("recent_noise_ratio", "long_term_noise_ratio"),  # noise of 14 days and of all days over that of 56, as logs
    "poisson_noise_ratio",  # Poisson standard deviation over `noise_scale`
    "skew",  # from `residuals.compute_skew`
    *("spike_rate", "dip_rate", "spike_mass"),  # frequency of outlying days in the last year, and the spikes' sum
    "log_observed_days",  # in the stored history
    *("coverage_year_1", "coverage_year_2"),  # observed fraction of the last year and of the one before
    "staleness",  # log of the days since the last observed day
    "missing_rate",  # in the last 28 days
    *("log_buckets_per_day", "log_cycle_count"),  # the step, and the seasonal cycles observed
    "impulse_length",  # signed log of the open impulse's length
    "persistence",  # from `residuals.compute_persistence`
    *("change_7", "change_28", "change_91", "change_364"),  # mean absolute change of weekly means over that lag
    *("weekly_amplitude", "daily_amplitude"),  # of the seasons
    "high_pass_amplitude",  # of weekly means around their 5-week mean
    # Autocorrelations at a lag of one year: of weekly means, their monthly and weekly variations, the latest weeks,
    # and daily residuals by date and by weekday.
    *("yearly_correlation", "yearly_band_pass_correlation", "yearly_high_pass_correlation"),
    *("yearly_recent_correlation", "yearly_date_correlation", "yearly_weekday_correlation"),
    *("autocorrelation_61", "autocorrelation_1", "autocorrelation_7"),  # of daily residuals, by lag in days
    *("peak_height", "peak_age"),  # of the maximum of the last 120 observed days
    "biweekly_asymmetry",  # midrange minus median of the last year's 14-day means, over their range
    *("pool_log_members", "pool_explained_variance"),  # the pool's size, and its cross-validated fit
    *("pool_amplitude", "pool_yearly_correlation"),  # of the weekly means of its fitted values
    "site_profile_similarity",  # between the time-of-day seasons of the series and the site
    "site_level_gap",  # the site's level minus that of the series
    "hourly_amplitude_change",  # slope of the fast hourly effects on the slow ones, minus 1
    "mean_median_gap",  # log ratio of `mean_views` to the views at `reference`
]
HORIZON_ADDITIVE = {
    "daily": [
        *("time_of_day", "hour_of_week"),  # Holt-Winters effects
        *("fast_hour", "slow_hour"),  # hourly effects from `profiles`, minus the Holt-Winters ones
        "adjacent_hours",  # mean slow effect of the two adjacent hours, minus that of this hour
        "similar_days",  # this hour's mean effect over working days or over the weekend, minus `hour_of_week`
        *("site_time_of_day", "site_hour_of_week"),  # the site's effects minus those of the series
    ],
    "weekly": [
        "weekday",  # Holt-Winters effect
        "kalman_weekday",  # the Kalman filter's effect minus `weekday`
        *("weekday_last", "weekday_median_3", "weekday_mean_8"),  # of the residuals on this weekday in recent weeks
    ],
    "yearly": [
        *_add_year_suffixes(  # around the bucket's date in an earlier year
            "month",  # 29 days, minus the 28 days before today's date in that year
            "low_month",  # the same from the lower of two 14-day means, minus `month`
            "week",  # 9 days, minus the 29
            "three_days",  # 3 days, minus the 9
            "date",  # the same date, minus the 9 days
            "same_weekday",  # the nearest day with the same weekday, minus the 9 days
            "weekday_residual",  # mean residual on that weekday over 5 weeks
        ),
        *("month_minmod", "week_minmod", "three_days_minmod", "date_minmod", "same_weekday_minmod"),
        "essf",  # the yearly season minus `essf_recent`
        "year_end",  # the change if the days around Christmas and New Year are like a weekend
    ],
    "events": [
        "calendar_effect",  # from `prediction.predict_calendar_effect`
        *("monthly_minmod", "monthly_mean"),  # of the residuals on this day of the last 3 and 6 months
    ],
    "borrowed": [
        *_add_year_suffixes("pool_month", "pool_week", "pool_date", "pool_same_weekday"),  # of the pool's fit
        "pool_weekday",  # from `loadings.compute_weekday_shrinkage`
    ],
}
HORIZON_GATING = [
    *("log_horizon", "sqrt_horizon_days", "linear_horizon_days", "inverse_horizon"),  # distance from the origin
    "is_event",  # the bucket is on a holiday or an event
    *("weekday_noise", "hour_noise"),  # logs of the variance factors from `profiles`
    "zero_fraction",  # of this hour's buckets
    *("seasonal_level", "low_count_weight"),  # `reference` plus the seasons, and a measure of how near 0 that is
    *_add_year_suffixes("has_year", "past_noise"),  # whether that year has `month`, and its residuals' size
]

SERIES_ADDITIVE_NAMES = [name for names in SERIES_ADDITIVE.values() for name in names]
HORIZON_ADDITIVE_NAMES = [name for names in HORIZON_ADDITIVE.values() for name in names]
ADDITIVE_NAMES = SERIES_ADDITIVE_NAMES + HORIZON_ADDITIVE_NAMES  # in the order of the network's coefficients
# Index into COMPONENTS for each of ADDITIVE_NAMES.
COMPONENT_INDEXES = [
    COMPONENTS.index(component)
    for group in (SERIES_ADDITIVE, HORIZON_ADDITIVE)
    for component, names in group.items()
    for _ in names
]
# The record types that the kernels write. Viewed as float32 vectors, they are the network's inputs.
SERIES_FEATURES = create_record_dtype(**dict.fromkeys([*SCALE_NAMES, *SERIES_ADDITIVE_NAMES, *SERIES_GATING], "f4"))
HORIZON_FEATURES = create_record_dtype(**dict.fromkeys([*HORIZON_ADDITIVE_NAMES, *HORIZON_GATING], "f4"))

"""The pool: a few daily factors, from the matrix-variate t model fitted to a sample of the site's pages.

The sampled pages are the pool's members. Arrays over time are indexed by lag in days, where 0 is the last closed day.
"""

from typing import NamedTuple

import numpy as np

from pagecast.models.calendar import DAYS_PER_WEEK, DAYS_PER_YEAR
from pagecast.models.components.daily import HISTORY_DAYS, QUANTIZATION_STEP
from pagecast.models.config import ModelConfig
from pagecast.models.estimators import mvtm
from pagecast.models.estimators.least_squares import SparseRows, solve_systems
from pagecast.models.state import OTHER_ROW, State
from pagecast.models.types import Floats, Ints, Records, create_record_dtype

REFIT_INTERVAL_DAYS = 32  # age at which the pool is refitted; at over twice this age it is not used
YEARLY_REFIT_MAX_AGE_DAYS = 8  # age at which it is refitted before a yearly refit
NOISE_SELECTION_INTERVAL_DAYS = 183  # how often the noise variance is selected again
FACTOR_COUNT = mvtm.MAX_RANK  # factors per day; the unused ones are 0
MAX_MEMBERS = 128  # bounds the cost of a fit
MIN_MEMBERS = 4  # with fewer eligible pages there is no pool
MIN_AGE_DAYS = 13 * DAYS_PER_WEEK  # of a member
MAX_CANDIDATES = 8 * MAX_MEMBERS  # members are sampled from this many pages with the highest levels
NOISE_VARIANCE_GRID = np.array([0.35, 0.7, 1.4])  # candidates, for standardized values
SWEEP_COUNT = 3  # per fit
CLIP_SIGMAS = 3.0  # limit on a standardized value

MEMBER = create_record_dtype(
    row="i8",  # row in `State`; 0 in an unused record
    first_bucket="i8",  # detects that the row has been given to another page
    weekday_effects=f"({DAYS_PER_WEEK},)f4",  # at the time of the fit
    level="f4",  # intercept of the page's trend line, at lag 0
    slope="f4",  # slope of that line, per day of lag
    scale="f4",  # robust standard deviation of the page's daily values
    loadings=f"({FACTOR_COUNT},)f4",  # of its standardized values on the factors
)
FIT_INFO = create_record_dtype(
    day="i8",  # the open day at the last fit
    noise_variance="f8",  # selected by cross-validation
)


class PoolFactors(NamedTuple):
    """The factors up to yesterday, with priors for one series. Its daily values are about loadings x `factors`."""

    factors: Floats  # shape (lag days, FACTOR_COUNT); NaN on a day with too few observed members
    loading_mean: Floats  # mean of the members' loadings, shape (FACTOR_COUNT,)
    loading_precision: Floats  # inverse of their covariance
    weekday_mean: Floats  # mean of the members' centered weekday effects, shape (7,)
    weekday_covariance: Floats  # their covariance
    member_count: int  # 0 if there is no pool

    @classmethod
    def create_empty(cls) -> PoolFactors:
        """Return the factors of a site with no pool: no days and no members."""
        factors = np.empty((0, FACTOR_COUNT), np.float32)
        return cls(
            factors, np.zeros(FACTOR_COUNT), np.eye(FACTOR_COUNT), np.zeros(DAYS_PER_WEEK), np.eye(DAYS_PER_WEEK), 0
        )


class Pool:
    """The members and factors of the last fit."""

    _cache: tuple[object, PoolFactors]  # key and result of `get_factors`; one attribute, since threads share it

    def __init__(self) -> None:
        """Create a pool with no members."""
        self.members = np.zeros(MAX_MEMBERS, MEMBER)
        self.factors = np.full((HISTORY_DAYS, FACTOR_COUNT), np.nan, np.float32)  # by lag from the day of the fit
        self.fit_info = np.zeros(1, FIT_INFO)
        self.clear_cache()

    def get_arrays(self) -> dict[str, Records]:
        """Return the arrays to save or restore in place, by snapshot key."""
        return {"pool_members": self.members, "pool_factors": self.factors, "pool_fit_info": self.fit_info}

    def get_age_days(self, today: int) -> int:
        """Return the days from the last fit to `today`, which is in days since 1970. Before any fit, return `today`."""
        return today - int(self.fit_info["day"][0])

    def refit_factors(self, state: State, today: int, config: ModelConfig) -> None:
        """Sample new members and fit the factors to their daily history. With too few pages the pool becomes empty.

        Args:
            state: State of all series.
            today: The open day, in days since 1970.
            config: Constants of the step and the model.
        """
        period = today // NOISE_SELECTION_INTERVAL_DAYS
        previous_period = self.fit_info["day"][0] // NOISE_SELECTION_INTERVAL_DAYS
        reuse_noise_variance = self.members["row"].any() and period == previous_period
        self.members[:] = 0
        self.factors[:] = np.nan
        self.fit_info["day"] = today
        self.clear_cache()
        rows, day_count = _sample_rows(state)
        if not len(rows):
            return
        values = _read_daily_values(state, rows, state.season[rows, :DAYS_PER_WEEK], today, day_count, config)
        has_enough_days = np.isfinite(values).sum(axis=1) >= MIN_AGE_DAYS // 2
        eligible = has_enough_days & (state.daily["slow_level"][rows] > 0.3 / config.buckets_per_day)
        if eligible.sum() < MIN_MEMBERS:
            return
        rows = rows[eligible]
        members = self.members[: len(rows)]
        members["row"] = rows
        members["first_bucket"] = state.series_summary["first_bucket"][rows]
        members["weekday_effects"] = state.season[rows, :DAYS_PER_WEEK]
        matrix = fit_standardization(values[eligible], members)
        if not reuse_noise_variance:
            self.fit_info["noise_variance"] = _select_noise_variance(matrix)
        members["loadings"], self.factors[:day_count] = _factorize_matrix(
            matrix, float(self.fit_info["noise_variance"][0])
        )

    def get_factors(self, state: State, today: int, config: ModelConfig) -> PoolFactors:
        """Return the factors up to yesterday, folding in the days since the fit. The result is cached for the day.

        The factors are empty if the pool has no members, or its fit is over twice `REFIT_INTERVAL_DAYS` old.

        Args:
            state: State of all series.
            today: The open day, in days since 1970.
            config: Constants of the step and the model.
        """
        members = self.members[self.members["row"] != 0]
        key = today, state.series_summary["first_bucket"][members["row"]].tobytes()
        cached_key, factors = self._cache
        if key != cached_key:
            factors = self._fold_in_new_days(members, state, today, config)
            self._cache = key, factors
        return factors

    def clear_cache(self) -> None:
        """Discard the cached result of `get_factors`, as is needed after the calendar changes."""
        self._cache = None, PoolFactors.create_empty()

    def _fold_in_new_days(self, members: Records, state: State, today: int, config: ModelConfig) -> PoolFactors:
        """Extend the factors to the days since the fit, by regressing each day on the members' loadings.

        Args:
            members: `MEMBER` records, shape (pages,).
            state: State of all series.
            today: The open day, in days since 1970.
            config: Constants of the step and the model.

        Returns:
            Empty factors if there are no members or the fit is out of date.
        """
        age_days = self.get_age_days(today)
        if not len(members) or not 0 <= age_days <= 2 * REFIT_INTERVAL_DAYS:
            return PoolFactors.create_empty()
        values = _read_daily_values(state, members["row"], members["weekday_effects"], today, age_days, config)
        is_evicted = state.series_summary["first_bucket"][members["row"]] != members["first_bucket"]
        values[is_evicted] = np.nan
        days = SparseRows.from_dense(_apply_standardization(values, members, np.arange(age_days) - age_days).T)
        grams, right_sides = days.build_normal_equations(members["loadings"].astype(np.float64))
        new_factors = solve_systems(grams + self.fit_info["noise_variance"] * np.eye(FACTOR_COUNT), right_sides)
        new_factors[2 * np.diff(days.offsets) < len(members)] = np.nan
        return _build_pool_factors(members, np.concatenate([new_factors, self.factors[: HISTORY_DAYS - age_days]]))


def fit_standardization(values: Floats, members: Records) -> Floats:
    """Fit a robust trend line and scale to each page, store them in `members`, and return the standardized values.

    Values are clipped, since one page's surges would otherwise take a factor of their own.

    Args:
        values: log(1 + views) without seasonal effects, shape (pages, time); NaN where missing.
        members: `MEMBER` records, shape (pages,). `level`, `slope` and `scale` are overwritten.
    """
    lags = np.arange(values.shape[1], dtype=np.float32)
    observed = ~np.isnan(values)
    counts = observed.sum(axis=1)
    sorted_values = np.sort(values, axis=1)
    low, median, high = (sorted_values[np.arange(len(values)), counts * decile // 10] for decile in (1, 5, 9))
    scale = np.maximum((high - low) / 2.56, 0.05)
    limit = CLIP_SIGMAS * scale[:, None]
    deviations = np.nan_to_num(np.clip(values - median[:, None], -limit, limit))
    mean_lag = (observed * lags).sum(axis=1) / counts
    centered_lags = observed * (lags - mean_lag[:, None])
    members["scale"] = scale
    # The ridge term shrinks the slope of a short series to 0.
    members["slope"] = (deviations * centered_lags).sum(axis=1) / (np.square(centered_lags).sum(axis=1) + 2e6)
    members["level"] = median + deviations.sum(axis=1) / counts - members["slope"] * mean_lag
    return _apply_standardization(values, members, lags)


def _apply_standardization(values: Floats, members: Records, lags: Floats | Ints) -> Floats:
    """Return `values` minus each member's trend line, divided by its scale and clipped to `CLIP_SIGMAS`.

    Args:
        values: log(1 + views) without seasonal effects, shape (pages, time).
        members: `MEMBER` records, shape (pages,).
        lags: Lag of each column from the day of the fit; negative for later days.
    """
    trend = members["level"][:, None] + members["slope"][:, None] * lags
    standardized: Floats = np.clip((values - trend) / members["scale"][:, None], -CLIP_SIGMAS, CLIP_SIGMAS)
    return standardized


def _sample_rows(state: State) -> tuple[Ints, int]:
    """Choose candidate members: an even sample of the pages with high levels and nearly the site's longest history.

    Returns:
        Up to `MAX_MEMBERS` rows, or none if too few pages are old enough, and the number of days to fit.
    """
    age_days = state.daily["age_days"]
    rows = np.flatnonzero(age_days >= MIN_AGE_DAYS)
    rows = rows[rows > OTHER_ROW]
    if len(rows) < MIN_MEMBERS:
        return rows[:0], 0
    capped_ages = np.minimum(age_days[rows], 2 * DAYS_PER_YEAR)
    site_age_days = int(np.sort(capped_ages)[-max(MIN_MEMBERS, min(len(rows) // 4, MAX_MEMBERS // 4))])
    rows = rows[capped_ages >= 0.7 * site_age_days]
    rows = rows[np.argsort(-state.daily["slow_level"][rows], kind="stable")[:MAX_CANDIDATES]]
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_MEMBERS)).astype(np.int64)]
    return rows, min(site_age_days + HISTORY_DAYS - 2 * DAYS_PER_YEAR, int(age_days[rows].max()), HISTORY_DAYS)


def _select_noise_variance(matrix: Floats) -> float:
    """Return the cross-validated noise variance of a standardized `matrix` of pages x days.

    Whole 14-day blocks are held out, since a page's own deviations are autocorrelated and would pass for factors.
    """
    held_out = (np.arange(matrix.shape[1]) // 14 + np.arange(len(matrix))[:, None]) % 7 == 0
    return mvtm.select_noise_variance(mvtm.ModeEstimator, matrix, [held_out], NOISE_VARIANCE_GRID, SWEEP_COUNT)


def _factorize_matrix(matrix: Floats, noise_variance: float) -> tuple[Floats, Floats]:
    """Fit the posterior mode of the matrix-variate t model to a standardized `matrix` of pages x days.

    Returns:
        Loadings, shape (pages, FACTOR_COUNT), and factors with unit mean square, shape (days, FACTOR_COUNT). The
        factors are NaN on days when under a quarter of the pages were observed.
    """
    page_count, day_count = matrix.shape
    model = mvtm.fit_estimator(mvtm.ModeEstimator, mvtm.ObservedMatrix(matrix), noise_variance, SWEEP_COUNT)
    rank = model.u.shape[1]
    loadings = np.zeros((page_count, FACTOR_COUNT))
    factors = np.zeros((day_count, FACTOR_COUNT))
    loadings[:, :rank] = model.u / np.sqrt(day_count)
    factors[:, :rank] = model.v * np.sqrt(day_count)
    factors[np.diff(model.observed.columns.offsets) < page_count / 4] = np.nan
    return loadings, factors


def _build_pool_factors(members: Records, factors: Floats) -> PoolFactors:
    """Combine `factors` with Gaussian priors on loadings and weekday effects, estimated from the `members`."""
    loadings = members["loadings"] * members["scale"][:, None].astype(np.float64)
    weekday_effects = members["weekday_effects"].astype(np.float64)
    weekday_effects -= weekday_effects.mean(axis=1, keepdims=True)
    # The diagonal terms widen the priors when there are few members.
    loading_ridge = np.square(loadings).mean() / len(members) + 1e-8
    weekday_ridge = 0.02 / len(members) + 1e-4
    return PoolFactors(
        factors=factors.astype(np.float32),
        loading_mean=loadings.mean(axis=0),
        loading_precision=np.linalg.inv(np.cov(loadings.T) + loading_ridge * np.eye(FACTOR_COUNT)),
        weekday_mean=weekday_effects.mean(axis=0),
        weekday_covariance=np.cov(weekday_effects.T) + weekday_ridge * np.eye(DAYS_PER_WEEK),
        member_count=len(members),
    )


def _read_daily_values(
    state: State, rows: Ints, weekday_effects: Floats, today: int, day_count: int, config: ModelConfig
) -> Floats:
    """Return the stored daily log(1 + views) of `rows` minus their weekday effects.

    Args:
        state: State of all series.
        rows: Rows of the series.
        weekday_effects: Shape (rows, 7).
        today: The open day, in days since 1970.
        day_count: Number of days to read, counting back from yesterday.
        config: Constants of the step and the model.

    Returns:
        Shape (rows, day_count), by lag. NaN on missing days, and on events, whose dates may differ next year.
    """
    days = today - 1 - np.arange(day_count)
    stored = state.daily_history["daily_values"][rows[:, None], days % HISTORY_DAYS]
    values = (np.abs(stored) - 1) * np.float32(QUANTIZATION_STEP) - weekday_effects[:, (days + 3) % DAYS_PER_WEEK]
    return np.where((stored == 0) | config.calendar["is_event"][days], np.nan, values)

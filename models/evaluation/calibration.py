"""Trial forecasts, made in periodic rounds for a small panel of pages and scored when their buckets have closed.

They provide the live scorecard and calibrate the intervals of `auto`: an interval is as wide as it would have had to be
to cover its nominal fraction of the trials. Their cost is independent of the site's size, and they depend only on event
time.
"""

from statistics import NormalDist

import numpy as np

from pagecast.models.config import AUTO, ModelConfig
from pagecast.models.evaluation import metrics
from pagecast.models.features.extraction import ForecastContext
from pagecast.models.forecasting.ensemble import KNOTS
from pagecast.models.forecasting.quantiles import build_forecast, compute_z_score, predict_distribution
from pagecast.models.state import SITE_ROW, State
from pagecast.models.types import Flags, Floats, Ints, Records, create_record_dtype

SLOT_COUNT = 8  # pages in the panel
RETAINED_ROUNDS = 56  # rounds for which a trial is kept
ROTATION_ROUNDS = 6  # one slot gets a new page after this many rounds
TRIAL_LEVEL = 80  # coverage of a trial's interval, in percent
PRIOR_TRIAL_COUNT = 150  # weight of the network's own quantiles, as a number of perfectly calibrated trials
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a deterministic low-discrepancy sequence
_Z_SCORE_GRID = np.linspace(0, 8, 161)  # interval half-widths at which coverage is evaluated
_NORMAL_COVERAGE = np.array([2 * NormalDist().cdf(z_score) - 1 for z_score in _Z_SCORE_GRID])  # at each of them

SLOT = create_record_dtype(
    row="i8",  # row of the page in `State`; 0 in an empty slot
    first_bucket="i8",  # detects that the row has been given to another page
    assigned_bucket="i8",  # when the page entered the slot
)
TRIAL = create_record_dtype(
    target_bucket="i4",  # the bucket that was forecast, or 0 once the trial is scored
    page_id="i4",  # identifies the page in the slot; 0 if there is no trial
    quantiles=f"({len(KNOTS)},)f4",  # of log(1 + views), at the KNOTS
    forecasts=f"({3 + len(metrics.BASELINES)},)f4",  # median, lower, upper and the baselines, in views
    views="f4",  # observed
    absolute_z_score="f4",  # of the observed views under `quantiles`
)


class Calibrator:
    """The panel of pages and their trial forecasts.

    Attributes:
        round_buckets: Buckets between rounds. A round is due when the next bucket is a multiple of it.
        slots: `SLOT` records, shape (SLOT_COUNT,).
        recent_views: Ring buffer of the panel's views by bucket, written by `close_buckets`.
        trials: `TRIAL` records, shape (horizon bands, RETAINED_ROUNDS, SLOT_COUNT).
        last_round: The round at which `expire_trials` last ran, shape (1,).
    """

    def __init__(self, config: ModelConfig) -> None:
        """Create a calibrator with empty slots and no trials."""
        # The interval is coprime with the week and the day, so that rounds fall on every weekday and hour.
        buckets_per_day = config.buckets_per_day
        self.round_buckets = (
            8 if buckets_per_day == 1 else buckets_per_day + 1 + (buckets_per_day % 7 == 6) * buckets_per_day
        )
        self._band_ends = metrics.get_horizon_band_ends(config)
        self.slots = np.zeros(SLOT_COUNT, SLOT)
        self.recent_views = np.full((metrics.AVERAGED_CYCLES * config.cycle_length, SLOT_COUNT), np.nan, np.float32)
        self.trials = np.zeros((len(self._band_ends), RETAINED_ROUNDS, SLOT_COUNT), TRIAL)
        self.last_round = np.zeros(1, np.int64)

    def get_arrays(self) -> dict[str, Records]:
        """Return the arrays to save or restore in place, by snapshot key."""
        return {
            "calibration_slots": self.slots,
            "calibration_recent_views": self.recent_views,
            "calibration_trials": self.trials,
            "calibration_last_round": self.last_round,
        }

    def get_next_round_bucket(self, after_bucket: int) -> int:
        """Return the first bucket later than `after_bucket` at which a round of trials is due."""
        return (after_bucket // self.round_buckets + 1) * self.round_buckets

    def select_target_buckets(self, next_bucket: int) -> Ints:
        """Return the buckets to forecast in the round at `next_bucket`: a quasi-random one in each horizon band."""
        band_starts = np.append(0, self._band_ends[:-1])
        fraction = next_bucket // self.round_buckets * _GOLDEN_RATIO % 1
        steps_ahead: Ints = band_starts + (fraction * (self._band_ends - band_starts)).astype(np.int64)
        return next_bucket + steps_ahead

    def is_round_relevant(self, round_bucket: int, later_bucket: int) -> bool:
        """Return whether trials made at `round_bucket` can affect results at `later_bucket`.

        They are retained for `RETAINED_ROUNDS`, and meanwhile calibrate other trials that are retained as long.
        """
        return later_bucket - round_bucket <= 2 * RETAINED_ROUNDS * self.round_buckets

    def start_round(self, state: State, next_bucket: int) -> None:
        """Score the trials whose buckets have closed, and update the panel's pages. Call `add_trials` next.

        Args:
            state: State of all series.
            next_bucket: The first bucket that is not closed.
        """
        self._release_slots(state, next_bucket)
        if self.trials["target_bucket"].any():
            self._score_due_trials(next_bucket)
        self._fill_slots(state, next_bucket)

    def expire_trials(self, next_bucket: int) -> None:
        """Delete the trials that are `RETAINED_ROUNDS` old at `next_bucket`, and set `last_round`.

        Rounds that were skipped while buckets were missing for the whole site count toward the age.
        """
        current_round = next_bucket // self.round_buckets
        for number in range(max(int(self.last_round[0]), current_round - RETAINED_ROUNDS) + 1, current_round + 1):
            self.trials[:, number % RETAINED_ROUNDS] = 0
        self.last_round[0] = current_round

    def add_trials(self, context: ForecastContext, bucket_times: Records) -> None:
        """Forecast each page of the panel with the model and the baselines, and store that as this round's trials.

        Args:
            context: The state to forecast from.
            bucket_times: `BUCKET_TIME` records of the buckets from `select_target_buckets`.
        """
        state, config, next_bucket, _ = context
        occupied = np.flatnonzero(self.slots["row"])
        if not len(occupied):
            return
        rows = self.slots["row"][occupied]
        steps_ahead = bucket_times["bucket"] - next_bucket
        distribution = predict_distribution(context, rows, bucket_times)
        forecast = build_forecast(
            distribution, context, rows, bucket_times, self.calibrate_z_scores(steps_ahead, TRIAL_LEVEL, config)
        )
        recent_views = np.roll(self.recent_views[:, occupied], -next_bucket, axis=0)
        summary = state.series_summary
        mean_views = summary["total_views"][rows] / np.maximum(summary["observed_buckets"][rows], 1)
        baselines = {
            metrics.MEAN_OF_PAST: mean_views[:, None].repeat(len(bucket_times), axis=1),
            **metrics.compute_seasonal_baselines(recent_views, steps_ahead, config.cycle_length),
        }
        forecasts = [forecast.median, forecast.lower, forecast.upper, *map(baselines.get, metrics.BASELINES)]
        trials = self.trials[:, next_bucket // self.round_buckets % RETAINED_ROUNDS]
        trials["forecasts"][:, occupied] = np.array(forecasts).T
        trials["quantiles"][:, occupied] = distribution.quantiles.swapaxes(0, 1)
        trials["target_bucket"][:, occupied] = bucket_times["bucket"][:, None]
        trials["page_id"][:, occupied] = self._compute_page_ids()[occupied]

    def calibrate_z_scores(self, steps_ahead: Ints, level: float, config: ModelConfig) -> Floats:
        """Return for each horizon the interval half-width, as a z-score, that covers `level` percent of the trials.

        Args:
            steps_ahead: Horizons, where 0 is the next bucket.
            level: Coverage in percent.
            config: Only `auto` is calibrated; other models get the nominal z-score.

        Returns:
            Between 0.6 and 2 times the nominal z-score, shaped like `steps_ahead`.
        """
        nominal = compute_z_score(level)
        z_scores = np.full(len(self._band_ends), nominal)
        for band, trials in enumerate(self.trials if config.model == AUTO else ()):
            observed = np.sort(trials["absolute_z_score"][_is_scored(trials)])
            covered_counts = np.searchsorted(observed, _Z_SCORE_GRID) + PRIOR_TRIAL_COUNT * _NORMAL_COVERAGE
            z_scores[band] = np.interp(level / 100 * (len(observed) + PRIOR_TRIAL_COUNT), covered_counts, _Z_SCORE_GRID)
        bands = np.searchsorted(self._band_ends[:-1], steps_ahead, side="right")
        return z_scores.clip(0.6 * nominal, 2 * nominal)[bands]

    def compute_scorecard(self, model_name: str) -> list[tuple[int, int, dict[str, metrics.Metrics]]]:
        """Score the model and the baselines on the trials for which all of them have a forecast.

        Args:
            model_name: Key of the model's own metrics.

        Returns:
            For each horizon band with scored trials: its first and last horizon in buckets, and metrics by method.
        """
        scorecard = []
        for start, end, trials in zip(np.append(0, self._band_ends), self._band_ends, self.trials, strict=False):
            comparable = _is_scored(trials) & ~np.isnan(trials["forecasts"]).any(axis=-1)
            if comparable.any():
                page_ids = trials["page_id"][comparable]
                views = trials["views"][comparable].astype(np.float64)
                median, lower, upper, *baselines = trials["forecasts"][comparable].astype(np.float64).T
                by_method = {model_name: metrics.compute_metrics(page_ids, views, median, (lower, upper))}
                for name, baseline in zip(metrics.BASELINES, baselines, strict=True):
                    by_method[name] = metrics.compute_metrics(page_ids, views, baseline)
                scorecard.append((int(start) + 1, int(end), by_method))
        return scorecard

    def _compute_page_ids(self) -> Ints:
        """Return a positive id for the page in each slot, derived from the slot and the round of its assignment."""
        assigned_rounds = self.slots["assigned_bucket"] // self.round_buckets
        return np.asarray((assigned_rounds * SLOT_COUNT + np.arange(SLOT_COUNT)) % 2**30 + 1)

    def _release_slots(self, state: State, next_bucket: int) -> None:
        """Empty the slots of evicted pages and any slot that is due to rotate, and cancel their pending trials."""
        released = state.series_summary["first_bucket"][self.slots["row"]] != self.slots["first_bucket"]
        rotation, phase = divmod(next_bucket // self.round_buckets, ROTATION_ROUNDS)
        if phase == 0 and len(self._find_eligible_rows(state, next_bucket)):
            released[rotation % SLOT_COUNT] = True
        self.slots[released] = 0
        self.recent_views[:, released] = np.nan
        self.trials["page_id"][(self.trials["target_bucket"] != 0) & released] = 0

    def _score_due_trials(self, next_bucket: int) -> None:
        """Store the views and z-score of each pending trial before `next_bucket`. Discard a trial without views."""
        targets = self.trials["target_bucket"]
        due = np.nonzero((targets != 0) & (targets < next_bucket))
        buckets = targets[due]
        slots = due[2]
        ring_length = len(self.recent_views)
        views = np.where(buckets >= next_bucket - ring_length, self.recent_views[buckets % ring_length, slots], np.nan)
        values = np.log1p(views + (buckets * SLOT_COUNT + slots) * _GOLDEN_RATIO % 1 - 0.5)  # dithered, as in training
        quantiles = self.trials["quantiles"][due]
        segments = (quantiles[:, 1:-1] <= values[:, None]).sum(axis=1)
        lower = quantiles[np.arange(len(values)), segments]
        upper = quantiles[np.arange(len(values)), segments + 1]
        z_scores = KNOTS[segments] + np.diff(KNOTS)[segments] * (values - lower) / (upper - lower + 1e-9)
        self.trials["absolute_z_score"][due] = np.abs(z_scores)
        self.trials["views"][due] = views
        self.trials["page_id"][due] *= ~np.isnan(views)
        targets[due] = 0

    def _fill_slots(self, state: State, next_bucket: int) -> None:
        """Assign a page to each empty slot, sampled quasi-randomly in proportion to its level in log(1 + views)."""
        for slot in np.flatnonzero(self.slots["row"] == 0):
            rows = self._find_eligible_rows(state, next_bucket)
            if not len(rows):
                return
            cumulative_weights = np.cumsum(state.holt_winters["level"][rows])
            fraction = (next_bucket // self.round_buckets * SLOT_COUNT + slot) * _GOLDEN_RATIO % 1
            row = rows[np.searchsorted(cumulative_weights, fraction * cumulative_weights[-1])]
            self.slots[slot] = row, state.series_summary["first_bucket"][row], next_bucket
            self.recent_views[:, slot] = np.nan

    def _find_eligible_rows(self, state: State, next_bucket: int) -> Ints:
        """Return the rows of the pages that have a positive level and a closed bucket, and are not in the panel."""
        eligible = (state.holt_winters["level"] > 0) & (state.series_summary["first_bucket"] < next_bucket)
        eligible[self.slots["row"]] = False
        eligible[SITE_ROW] = False
        return np.flatnonzero(eligible)


def _is_scored(trials: Records) -> Flags:
    """Return a mask of the `TRIAL` records that hold a trial with its observed views."""
    return np.asarray((trials["target_bucket"] == 0) & (trials["page_id"] != 0))

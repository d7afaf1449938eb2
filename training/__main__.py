"""Train the weights of `auto` on real and simulated sites.

    python -m training DATA [--seed 0] [--studies DIR]

DATA is a directory of Parquet files with page, time and views. A page's name up to its first slash is its site.
`--studies` also writes the weights that `benchmarks.accuracy` compares: `without-SITE.npz` for each held-out site,
`simulated.npz` from no real site, and `simulated-without-GROUP.npz` for each feature group ablated from that.
"""

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from pagecast.models.features import schema
from pagecast.models.forecasting.ensemble import WEIGHTS_PATH, Weights
from training import examples, fitting, traffic
from training.examples import Examples
from training.traffic import Traffic

REAL_SEGMENT_COUNT = 900  # traffic segments per network, over all real sites
SIMULATED_SEGMENT_COUNT = 2000  # simulated segments per network
SIMULATED_FRACTION = 0.55  # of each batch
TRAINING_STEPS = 20_000  # gradient steps
ABLATION_STEPS = 5000  # gradient steps in an ablation study
# The features that each ablation study removes, by the name in its file name.
ABLATION_GROUPS = {
    "holt-winters": ["holt_winters_level", "weekday", "weekly_amplitude", "year_end", "year_end_recent"],
    "kalman": ["kalman_level", "kalman_weekday"],
    "essf": ["essf", "essf_recent"],
    "past-years": [
        name
        for name in schema.SERIES_ADDITIVE["yearly"] + schema.HORIZON_ADDITIVE["yearly"]
        if name.endswith(("_1", "_2", "_minmod"))
    ],
    "pool": [name for name in (*schema.ADDITIVE_NAMES, *schema.SERIES_GATING) if name.startswith("pool_")],
    "long-levels": [
        *("mean_91", "mean_182", "mean_365", "mean_730", "biweekly_median", "biweekly_p10"),
        *("yearly_growth", "slow_level", "p20_56"),
    ],
    "clues": schema.SERIES_GATING,
}


class TrainingSet:
    """The real and simulated examples for one of the two networks."""

    def __init__(self, sites: list[Traffic], is_daily: bool, seed: int, scale: float) -> None:
        """Sample traffic segments and compute their examples.

        Args:
            sites: All real sites, at any step.
            is_daily: Whether this is the network for a daily step, or the one for finer steps.
            seed: Seed of the sampling and of the fits.
            scale: Factor on the numbers of segments and gradient steps.
        """
        self._seed = seed
        self._scale = scale
        rng = np.random.default_rng([seed, is_daily])
        matching_sites = [site for site in sites if (site.config.buckets_per_day == 1) == is_daily]

        def collect_examples(segments: Iterator[Traffic]) -> Examples:
            """Return the concatenated examples from random origins in each of `segments`."""
            return Examples.concatenate(part for segment in segments for part in examples.sample_examples(rng, segment))

        self._real = []
        for site, weight in zip(matching_sites, traffic.compute_site_weights(matching_sites), strict=True):
            real_count = int(scale * weight * REAL_SEGMENT_COUNT) + 1
            segments = (traffic.sample_real_segment(rng, site) for _ in range(real_count))
            self._real.append((site.site_name, collect_examples(segments)))
        simulated_count = int(scale * SIMULATED_SEGMENT_COUNT) + 1
        self._simulated = collect_examples(
            traffic.simulate_segment(rng, sites, is_daily) for _ in range(simulated_count)
        )

    @property
    def site_names(self) -> set[str]:
        """The names of the real sites that have examples in this set."""
        return {name for name, _ in self._real}

    def fit_weights(
        self, step_count: int, held_out_sites: Collection[str] = (), ablated_features: Collection[str] = ()
    ) -> Weights:
        """Train the network on a mixture of the real and the simulated examples, and return its weights.

        Args:
            step_count: Gradient steps, before scaling.
            held_out_sites: Real sites whose examples are not used.
            ablated_features: Features that are prevented from having any effect.
        """
        real = [part for name, part in self._real if name not in held_out_sites]
        if real:
            sources = [(SIMULATED_FRACTION, self._simulated), (1 - SIMULATED_FRACTION, Examples.concatenate(real))]
        else:
            sources = [(1, self._simulated)]
        return fitting.fit_weights(sources, int(self._scale * step_count) + 50, self._seed, ablated_features)


def save_weights(path: Path, daily_weights: Weights, intraday_weights: Weights) -> None:
    """Write both networks to one .npz file at `path`, with the keys that `ensemble.load_weights` reads."""
    networks = {"daily": daily_weights, "fine": intraday_weights}
    arrays = {f"{prefix}/{name}": values for prefix, weights in networks.items() for name, values in weights.items()}
    np.savez(path, allow_pickle=False, **arrays)
    print(f"Wrote {path}.", flush=True)


def main() -> None:
    """Parse the command line, train both networks, and write their weights and those of any studies."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    parser.add_argument("--studies", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="factor on the examples and steps; 0.01 is a quick run")
    arguments = parser.parse_args()
    sites = traffic.read_sites(arguments.data)
    if not sites:
        parser.error(f"data={arguments.data} contains no Parquet files.")
    training_sets = [TrainingSet(sites, is_daily, arguments.seed, arguments.scale) for is_daily in (True, False)]
    full_weights = [training_set.fit_weights(TRAINING_STEPS) for training_set in training_sets]
    save_weights(arguments.output, *full_weights)
    if directory := arguments.studies:
        directory.mkdir(exist_ok=True)
        for name in sorted({site.site_name for site in sites if site.step_s >= 3600}):
            held_out_weights = [
                training_set.fit_weights(TRAINING_STEPS, [name]) if name in training_set.site_names else weights
                for training_set, weights in zip(training_sets, full_weights, strict=True)
            ]
            save_weights(directory / f"without-{name}.npz", *held_out_weights)
        daily_set = training_sets[0]
        ablations = {"": (), **{f"-without-{group}": names for group, names in ABLATION_GROUPS.items()}}
        for suffix, ablated_features in ablations.items():
            daily_weights = daily_set.fit_weights(ABLATION_STEPS, daily_set.site_names, ablated_features)
            save_weights(directory / f"simulated{suffix}.npz", daily_weights, full_weights[1])


if __name__ == "__main__":
    main()

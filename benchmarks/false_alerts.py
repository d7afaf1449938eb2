"""The rate of incidents on simulated sites without anomalies, to compare with `--false-alerts`.

    python -m benchmarks.false_alerts [--false-alerts 0.3] [PAGES:STEP:WEEKS ...]

Pages have log-normal sizes and are in 20 sections, with daily, weekly and yearly seasonality and negative binomial
noise. The first weeks, in which the pages are new, are included.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.arguments import create_parser
from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.settings import DAY_S, Settings
from pagecast.stream.formats.user_settings import parse_settings
from pagecast.stream.pipeline.task import Pipeline

START_TIME_S = 1_767_571_200  # Monday, 2026-01-05
DEFAULT_SITES = ["10:5m:20", "10:1h:100", "3000:5m:3", "3000:1h:12", "3000:1d:150", "100000:1d:26"]


def simulate_batches(page_count: int, step_s: int, day_count: int) -> Iterator[CountBatch]:
    """Yield one complete batch of anomaly-free counts for each day from `START_TIME_S` on."""
    rng = np.random.default_rng(page_count)
    page_names = pl.Series([f"/section-{index % 20}/{index}" for index in range(page_count)])
    base_rates = rng.lognormal(3, 2, page_count)
    daily_amplitudes, weekend_drops, yearly_amplitudes, phases = rng.random((4, page_count))
    dispersions = rng.choice([3, 10, 30, 100], page_count)
    buckets_per_day = DAY_S // step_s
    for day in range(day_count):
        buckets = (START_TIME_S // DAY_S + day) * buckets_per_day + np.arange(buckets_per_day)
        daily = daily_amplitudes * np.sin(2 * np.pi * (buckets[:, None] / buckets_per_day + phases / 4))
        weekly = -weekend_drops * (day % 7 >= 5) / 2
        yearly = 0.4 * yearly_amplitudes * np.sin(2 * np.pi * (day / 365 + phases))
        rates = base_rates * np.exp(daily + weekly + yearly)
        views = rng.negative_binomial(dispersions, dispersions / (dispersions + rates))
        counts = pl.DataFrame(
            {
                "page": pl.concat([page_names] * buckets_per_day),
                "bucket": buckets.repeat(page_count),
                "views": views.ravel().astype(float),
            }
        )
        yield CountBatch(0, 1, 0, counts=counts, complete_s=START_TIME_S + (day + 1) * DAY_S)


def count_false_alerts(page_count: int, settings: Settings, week_count: int) -> int:
    """Return the number of firing alerts in `week_count` weeks of a simulated site without anomalies."""
    pipeline = Pipeline(settings, live=False)
    pipeline.muted = True
    firing_count = 0
    for batch in simulate_batches(page_count, settings.step_s, 7 * week_count):
        alerts = pipeline.consume_batch(batch).alerts
        while pipeline.is_busy:
            alerts += pipeline.run_slice().alerts
        firing_count += sum(alert.status == "firing" for alert in alerts)
    return firing_count


def main() -> None:
    """Print the number and weekly rate of false alerts on each simulated site."""
    parser = create_parser(__doc__)
    parser.add_argument("sites", nargs="*", default=DEFAULT_SITES)
    parser.add_argument("--false-alerts", type=float, default=Settings.false_alerts)
    arguments = parser.parse_args()
    for site in arguments.sites:
        pages_text, step, weeks_text = site.split(":")
        page_count = int(pages_text)
        week_count = int(weeks_text)
        settings = parse_settings(step, false_alerts=arguments.false_alerts)
        alert_count = count_false_alerts(page_count, settings, week_count)
        print(
            f"{page_count:9,} pages at {step}: {alert_count} in {week_count} weeks, "
            f"{alert_count / week_count:.2f} a week",
            flush=True,
        )


if __name__ == "__main__":
    main()

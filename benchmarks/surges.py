"""The number of pages whose peak surge is flagged in the bucket where it starts.

    python -m benchmarks.surges daily.parquet --prefix obituaries/

A page's peak surge is the run of consecutive days, up to its maximum, that are above 5 times the median of the 28 days
before the run. It is detected if the run's first day is flagged as a surge.
"""

import numpy as np
import polars as pl

from benchmarks.arguments import create_parser
from pagecast import Forecaster
from pagecast.models import MODEL_NAMES

BASELINE_DAYS = 28
SURGE_RATIO = 5


def find_surge_onset(views: np.ndarray) -> int:
    """Return the index of the first day of the surge that leads up to the maximum of one page's daily `views`."""
    onset = int(np.nanargmax(views))
    while onset > 1:
        previous_day = onset - 1
        baseline = np.nanmedian(views[max(previous_day - BASELINE_DAYS, 0) : previous_day])
        is_surging = views[previous_day] > SURGE_RATIO * (1 + baseline)  # False for NaN
        if not is_surging:
            break
        onset = previous_day
    return onset


def main() -> None:
    """Print, for each model, how many peak surges it detects and the fraction of all days that it flags."""
    parser = create_parser(__doc__)
    parser.add_argument("data", help="a Parquet file of daily page, time, views")
    parser.add_argument("--prefix", default="", help="use only the pages whose name starts with this")
    arguments = parser.parse_args()
    table = pl.read_parquet(arguments.data).filter(pl.col("page").str.starts_with(arguments.prefix)).sort("time")
    for model_name in MODEL_NAMES:
        scored = Forecaster("1d", model_name).update(table)
        scored = scored.with_columns(is_surge=pl.col("impulse") & (pl.col("score") > 0))
        pages = scored.partition_by("page")
        detected_count = sum(bool(page["is_surge"][find_surge_onset(page["views"].to_numpy())]) for page in pages)
        flagged_fraction = scored["impulse"].mean()
        print(f"{model_name:13} {detected_count} of {len(pages)} detected; {flagged_fraction:.1%} of all days flagged")


if __name__ == "__main__":
    main()

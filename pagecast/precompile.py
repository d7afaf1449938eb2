"""`python -m pagecast.precompile` compiles every kernel, so that an image's first start does not have to."""

import numpy as np
import polars as pl

from pagecast.models import MODEL_NAMES
from pagecast.models.pooling.factors import MIN_MEMBERS
from pagecast.models.pooling.imputation import impute_views
from pagecast.stream.core.settings import DAY_S, Settings
from pagecast.stream.counting.step import CountStep
from pagecast.stream.modeling.detectors import Detectors
from pagecast.stream.pipeline.task import Pipeline

DAY_COUNT = 800  # past the first yearly refit


def main() -> None:
    """Run constant traffic through every model, then call the kernels that it does not reach."""
    days = np.arange(DAY_COUNT).repeat(MIN_MEMBERS)
    pages = np.resize(np.arange(MIN_MEMBERS), len(days)).astype(str)
    records = pl.DataFrame({"page": pages, "time": DAY_S * days, "position": days}).with_columns(
        views=9.0, is_count=True, is_mark=False, records=1, reason=pl.lit(None, pl.String)
    )
    for model in MODEL_NAMES:
        pipeline = Pipeline(Settings(DAY_S, model=model), live=True)
        batch, _ = CountStep(pipeline.query.buckets, 0, {}).count_records(records, 0, 1, 1000 * DAY_S * DAY_COUNT)
        list(pipeline.process_batch(batch))
    pipeline.query.is_implausibly_empty(1.0)
    Detectors(pipeline.model).detect_early_surges()
    pipeline.change_settings(Settings(DAY_S, model=model, events=(("launch", DAY_COUNT, DAY_COUNT),)))
    impute_views(np.array([[1.0, np.nan, 1.0]]), 1)


if __name__ == "__main__":
    main()

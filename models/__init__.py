"""Forecasting and anomaly detection on arrays, with one row of fixed-size state per series.

A series is a page, the site's total, or the sum of the pages that have no row. A bucket is one time step. Values,
levels, seasons and errors are in log(1 + views) unless their name contains `views`. Days are local days since
1970-01-01.

Each layer imports only the layers above it in this list:

    types, jit, numerics, calendar, config    array types, compilation, constants derived from the step
    estimators                                published methods: Holt-Winters, Kalman, ESSF, MVTM
    components                                per-series statistics
    detection                                 impulse and alarm tests
    state                                     the state arrays of all series
    prediction, pooling                       one-step prediction; factors shared between series
    update, features                          closing a bucket; inputs of the ensemble network
    forecasting                               quantile forecasts and totals
    evaluation                                error metrics and interval calibration

The command line imports this module for `--help`, so it must not import numpy or numba.

An impulse is a surge or drop of one series, which the estimators exclude. An alarm is a surge or drop that is
significant enough to report. A silence is a run of buckets that are missing for the whole site, because zero traffic is
implausible or every record is null. The pool is a set of daily factors that pages share.
"""

# Values of `--model`, in the order of the model constants in `config`.
MODEL_NAMES = ("auto", "holt-winters", "kalman", "essf")

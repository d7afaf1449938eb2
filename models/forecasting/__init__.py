"""Forecasts beyond the next bucket. They read the state and never change it.

`quantiles` is the entry point. It uses `ensemble` for `auto` and `projection` for the other models; `totals` sums a
forecast over a period.
"""

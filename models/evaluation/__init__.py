"""Measuring forecast error: metrics and baselines, and the online trials that calibrate prediction intervals."""

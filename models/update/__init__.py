"""Closing a bucket, which is the only thing besides a refit that changes the estimators.

`bucket` is the entry point. It calls `series` for each row and `site` for the site-wide status, and writes the
records in `outputs`. `refit` runs between days.
"""

"""Per-series statistics beside the estimators. Each module defines its records and the functions that update them."""

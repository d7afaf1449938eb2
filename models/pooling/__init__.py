"""Factors shared between a site's series: fitting them, regressing one series on them, and imputing missing values."""

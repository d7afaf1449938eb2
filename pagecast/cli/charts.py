"""Bar charts and sparklines of views, in Unicode block characters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pagecast.models.types import Floats, Ints
from pagecast.stream.core.outputs import SITE_NAME

if TYPE_CHECKING:
    from rich.console import Console

BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"  # indexed by height, in eighths of a line
CHART_HEIGHT = 6  # lines
MAX_CHART_WIDTH = 100  # characters
MAX_BAR_WIDTH = 4  # characters
SPARKLINE_WIDTH = 14  # characters
MAX_GRID_POINTS = 100_000


class TimeGrid(NamedTuple):
    """Evenly spaced times.

    Attributes:
        first_s: Unix time of the first.
        last_s: Unix time of the last, which is after `first_s`.
        step_s: Spacing, in seconds.
    """

    first_s: int
    last_s: int
    step_s: int

    def resample_views(self, times_s: Ints, views: Floats) -> Floats:
        """Return the `views` at Unix times `times_s` as one value per grid time, with 0 where there is none.

        A grid of over `MAX_GRID_POINTS` times is averaged down to that many.
        """
        duration_s = self.last_s - self.first_s
        bucket_count = round(duration_s / self.step_s) + 1
        point_count = min(bucket_count, MAX_GRID_POINTS)
        indices = np.round((times_s - self.first_s) / duration_s * (point_count - 1)).astype(int)
        resampled: Floats = np.bincount(indices, np.nan_to_num(views), point_count) * point_count / bucket_count
        return resampled


def format_views(views: float) -> str:
    """Return `views` as a whole number with thousands separators, or with one decimal if a fraction under 10."""
    return f"{views:.1f}" if views < 10 and views != int(views) else f"{views:,.0f}"


def render_sparkline(views: Floats) -> str:
    """Return one line of at most `SPARKLINE_WIDTH` bars for the non-empty `views`, scaled to the highest bar."""
    values = _downsample_views(views, SPARKLINE_WIDTH)
    return _render_bars(values / (values.max() or 1), 1)[0]


def print_site_chart(console: Console, views: Floats, forecast_count: int, time_labels: Sequence[str]) -> None:
    """Print a bar chart of the site's views, fitted to the width of `console`.

    Args:
        console: Where to print.
        views: One value per bucket.
        forecast_count: How many of the last values are forecasts, which are drawn in blue.
        time_labels: The first and the last time, for the horizontal axis.
    """
    from rich.text import Text

    width = max(min(console.width - 12, MAX_CHART_WIDTH), 10)
    bar_width = max(min(width // len(views), MAX_BAR_WIDTH), 1)
    columns = _downsample_views(views, width).repeat(bar_width)
    forecast_start = round(len(columns) * (1 - forecast_count / len(views)))
    max_views = float(columns.max() or 1)
    forecast_legend = "  forecast" if forecast_count else ""
    console.print(Text.assemble((SITE_NAME, "bold"), ("  views", "dim"), (forecast_legend, "blue")))
    axis_labels = {0: format_views(max_views), CHART_HEIGHT - 1: "0"}
    for index, line in enumerate(_render_bars(columns / max_views, CHART_HEIGHT)):
        label = f"{axis_labels.get(index, ''):>10} "
        text = Text.assemble((label, "dim"), (line[:forecast_start], "dim"), (line[forecast_start:], "blue"))
        console.print(text, crop=True)
    first_label, last_label = time_labels
    last_label_width = max(len(columns) - len(first_label) - 1, 0)
    console.print(f"{'':11}{first_label} {last_label:>{last_label_width}}\n", style="dim")


def _downsample_views(views: Floats, max_length: int) -> Floats:
    """Return the means of at most `max_length` consecutive, near-equal slices of `views`. NaN counts as 0."""
    slices = np.array_split(np.nan_to_num(views), min(max_length, len(views)))
    return np.array([values.mean() for values in slices])


def _render_bars(fractions: Floats, line_count: int) -> list[str]:
    """Return `line_count` lines, top first, that draw one vertical bar for each of `fractions`, from 0 to 1."""
    eighths = np.ceil(8 * line_count * fractions).astype(int)
    return [
        "".join(BAR_CHARACTERS[height] for height in (eighths - 8 * line_index).clip(0, 8))
        for line_index in reversed(range(line_count))
    ]

"""The date and number conventions of one input, which are inferred from its values and persist across chunks."""

from dataclasses import dataclass, field

import polars as pl

from pagecast.stream.core.errors import InputError

# The groups are cast to integers, and `\d` would also match the digits of other scripts.
SLASHED_DATE_PATTERN = r"^([0-9]{1,2})[/-]([0-9]{1,2})[/-]([0-9]{4}|[0-9]{2})\b"  # or with dashes
DOTTED_DATE_PATTERN = r"^([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{4}|[0-9]{2})\b"
MISSING_VALUE_PATTERN = r"(?i)^(|null|none|nan|n/?a|#n/a|-)$"
# Digits in groups of three, or in Indian grouping (1,20,400).
_GROUPED_NUMBER_PATTERN = r"^[1-9]\d{0,2}([.,'\u2019\s]\d{3})+$|^[1-9]\d?(,\d\d)+,\d{3}$"


class AmbiguousFormatError(InputError):
    """The input so far has several interpretations. More of it may resolve the ambiguity."""


@dataclass
class LocaleFormat:
    """What is known about how one input formats dates and numbers. The parsing methods update it.

    Attributes:
        source_name: The input's name, for error messages.
        date_order: "dmy", "mdy" or "ymd", if the user has specified one.
        is_day_first: A date with slashes or dashes has shown that the day comes first.
        is_month_first: Such a date has shown that the month comes first.
        has_integer_views: A value has shown that views are integers, so that 1.000 is a thousand.
        is_comma_separated: The input is comma-separated, which implies that a point is a decimal mark.
        is_dotted_month_first: A date with points has shown that the month comes first.
        decimal_marks: Those of "." and "," that a value has shown to be decimal marks.
        has_compact_hours: Whether 2027013109 is YYYYMMDDHH and not a Unix time in 2034. None if still unknown.
        total_labels: The page names seen so far that may label a total, such as "Total".
        is_live: The file is followed, so later lines cannot be awaited to resolve an ambiguity.
        is_lenient: An ambiguous value is unreadable, and does not raise `AmbiguousFormatError`.
        is_frozen: No later value changes how another is parsed.
    """

    source_name: str
    date_order: str | None = None
    is_day_first: bool = False
    is_month_first: bool = False
    has_integer_views: bool = False
    is_comma_separated: bool = False
    is_dotted_month_first: bool = False
    decimal_marks: str = ""
    has_compact_hours: bool | None = None
    total_labels: set[str] = field(default_factory=set)
    is_live: bool = False
    is_lenient: bool = False
    is_frozen: bool = False

    def freeze_conventions(self) -> None:
        """Fix the conventions that the values so far have shown. A date order that is unknown can still be learned.

        It sets `is_frozen` and `is_lenient`, so that an ambiguous value no longer raises.
        """
        self.is_lenient = True
        self.is_frozen = True
        self.has_compact_hours = bool(self.has_compact_hours)

    def infer_slashed_date_formats(self, text: pl.Series) -> list[str]:
        """Return the strptime formats for the dates like 31/01/2027 or 31-01-27 in `text`, and store their order.

        The list is empty if there are no such dates, or if they are ambiguous and `is_lenient` is set.

        Raises:
            AmbiguousFormatError: The order of day, month and year is ambiguous.
        """
        parts = _extract_date_parts(text, SLASHED_DATE_PATTERN)
        if parts.is_empty():
            return []
        if (is_year_first := self._is_year_first(text, parts)) is not False:
            return ["%y/%m/%d", "%y-%m-%d"] if is_year_first else []
        if self.date_order:
            self.is_day_first = self.date_order == "dmy"
            self.is_month_first = self.date_order == "mdy"
        elif not self.is_day_first and not self.is_month_first:
            self.is_day_first = bool((parts["1"] > 12).any())
            self.is_month_first = bool((parts["2"] > 12).any())
        if self.is_day_first == self.is_month_first and (parts["1"] != parts["2"]).any():
            if self.is_lenient:
                return []
            example = text.filter(text.str.contains(SLASHED_DATE_PATTERN)).min()
            raise AmbiguousFormatError(
                f"Dates in {self.source_name} such as {example!r} could be day or month first. "
                "Specify --date-order dmy or --date-order mdy."
            )
        prefix = "%d/%m/" if self.is_day_first else "%m/%d/"
        return [(prefix + year).replace("/", separator) for separator in "/-" for year in ("%Y", "%y")]

    def infer_dotted_date_formats(self, text: pl.Series) -> list[str]:
        """Return the strptime formats for dates like 31.01.2027, which are day first unless `text` shows otherwise.

        It updates `is_dotted_month_first`. `date_order`, if set, overrides what `text` shows.

        Raises:
            AmbiguousFormatError: The year could be first. With `is_lenient`, the list is empty instead.
        """
        parts = _extract_date_parts(text, DOTTED_DATE_PATTERN)
        is_year_first = self.date_order == "ymd" if self.is_frozen else self._is_year_first(text, parts)
        if is_year_first is not False:
            return ["%y.%m.%d"] if is_year_first else []
        if not self.is_frozen:
            self.is_dotted_month_first |= bool((parts["2"] > 12).any() and not (parts["1"] > 12).any())
        is_month_first = self.date_order == "mdy" if self.date_order else self.is_dotted_month_first
        prefix = "%m.%d." if is_month_first else "%d.%m."
        return [prefix + year for year in ("%Y", "%y")]

    def _is_year_first(self, text: pl.Series, parts: pl.DataFrame) -> bool | None:
        """Return whether short dates begin with the year, which only `date_order` can confirm.

        They are ambiguous if the last number varies more than the first, as in 27-01-13 and 27-01-14. With dashes, as
        in ISO dates, a single date is ambiguous too.

        Args:
            text: The timestamps.
            parts: Their three numbers, from `_extract_date_parts`.

        Returns:
            None if the dates are ambiguous and `is_lenient` is set.

        Raises:
            AmbiguousFormatError: The dates are ambiguous.
        """
        is_order_known = self.is_day_first or self.is_month_first
        if self.date_order or parts.is_empty() or (self.is_frozen and is_order_known):
            return self.date_order == "ymd"
        fits_year_first = (parts["2"] <= 12).all() and parts["3"].is_between(1, 31).all()
        resembles_iso = not is_order_known and text.str.contains(r"^\d\d-\d\d-\d\d\b").any()
        first_count = parts["1"].n_unique()
        last_count = parts["3"].n_unique()
        if fits_year_first and (last_count > first_count or (last_count == first_count and resembles_iso)):
            if self.is_lenient:
                return None
            example = text.filter(text.str.contains(f"{SLASHED_DATE_PATTERN}|{DOTTED_DATE_PATTERN}")).min()
            raise AmbiguousFormatError(
                f"Dates in {self.source_name} such as {example!r} could be year first. "
                "Specify --date-order ymd, dmy or mdy."
            )
        return False

    def parse_views(self, column: pl.Series) -> tuple[pl.Series, pl.Series | bool]:
        """Parse a views column. 1.204 and 1,204 are both 1204, unless another value has a decimal mark, as 12.5 does.

        It updates `has_integer_views` and `decimal_marks`. With `is_lenient`, an ambiguous value is invalid instead.

        Returns:
            The views as floats, null if missing or invalid; and a mask of the invalid values, or False for none.

        Raises:
            AmbiguousFormatError: No value shows whether a mark is a decimal or a thousands separator.
        """
        if column.dtype != pl.String:
            return column.cast(pl.Float64).fill_nan(None), False
        integers = column.cast(pl.Int64, strict=False)
        self.has_integer_views |= integers.null_count() < len(integers)
        if integers.null_count() == column.null_count():
            return integers.cast(pl.Float64), False
        text = column.str.strip_chars()
        if not self.is_frozen:
            self._infer_decimal_marks(text)
        is_grouped = text.str.contains(_GROUPED_NUMBER_PATTERN).fill_null(False)
        ambiguous_pattern = r"^\d+([.,]000|\.\d+)$" if self.is_comma_separated else r"^\d+[.,]000$"
        if self.decimal_marks:
            is_grouped &= ~text.str.contains(rf"^\d+[{self.decimal_marks}]\d+$").fill_null(False)
        elif is_grouped.any():
            grouped = text.filter(is_grouped)
            if self.has_integer_views or not grouped.str.contains(ambiguous_pattern).all():
                self.has_integer_views = True  # A value such as 1.204 has shown that the mark separates thousands.
            elif self.is_lenient:
                text = text.set(is_grouped, "ambiguous")
                is_grouped &= False
            else:
                raise AmbiguousFormatError(
                    f"Views in {self.source_name} such as {grouped[0]} may have decimals or thousands. "
                    "Save them without separators."
                )
        trimmed = text.zip_with(is_grouped, text.str.replace(r"[.,]0+$", ""))  # without a zero fraction
        has_separators = is_grouped | ((trimmed != text) & trimmed.str.contains(_GROUPED_NUMBER_PATTERN))
        numerals = trimmed.str.replace_all(r"\D", "").zip_with(has_separators, trimmed)
        views = numerals.cast(pl.Float64, strict=False).fill_nan(None)
        return views, views.is_null() & ~text.str.contains(MISSING_VALUE_PATTERN).fill_null(True)

    def _infer_decimal_marks(self, text: pl.Series) -> None:
        """Add to `decimal_marks` each of "." and "," that a number in `text` has where it cannot separate thousands."""
        for mark in ".,":
            decimal_pattern = rf"^(\d+[{mark}](\d\d?|\d{{4,}})|(\d{{4,}}|0)[{mark}]\d+)$"
            if mark not in self.decimal_marks and text.str.contains(decimal_pattern).any():
                self.decimal_marks += mark


def _extract_date_parts(text: pl.Series, pattern: str) -> pl.DataFrame:
    """Return the three numbers of each date in `text` that matches `pattern`, as the columns "1", "2" and "3"."""
    return text.str.extract_groups(pattern).struct.unnest().drop_nulls().cast(pl.Int32)

"""Statistics of the input records: read = counted + filtered + rejected, by reason."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pagecast.stream.core.reasons import FILTER_REASONS


class RecordStats(NamedTuple):
    """The numbers of input records by outcome.

    Attributes:
        read_count: The number of records read.
        filtered_by_reason: The number of filtered records by the value of their `Reason`, largest first.
        rejected_by_reason: The number of rejected records, keyed and ordered likewise.
    """

    read_count: int
    filtered_by_reason: dict[str, int]
    rejected_by_reason: dict[str, int]

    @classmethod
    def from_counts(cls, record_counts: Mapping[str, int]) -> RecordStats:
        """Create the statistics from record counts keyed by "read" and by reason. Reasons with 0 are omitted."""
        filtered: dict[str, int] = {}
        rejected: dict[str, int] = {}
        for reason, count in sorted(record_counts.items(), key=lambda item: (-item[1], item[0])):
            if count and reason != "read":
                by_reason = filtered if reason in FILTER_REASONS else rejected
                by_reason[str(reason)] = count  # orjson refuses a `Reason` as a key.
        return cls(record_counts.get("read", 0), filtered, rejected)

    @property
    def counted_count(self) -> int:
        """The number of records that were neither filtered nor rejected."""
        return self.read_count - sum(self.filtered_by_reason.values()) - sum(self.rejected_by_reason.values())

    def to_status(self) -> dict[str, Any]:
        """Return the statistics as the JSON fields that a status report has for them."""
        return {
            "read_records": self.read_count,
            "counted_records": self.counted_count,
            "filtered_records": sum(self.filtered_by_reason.values()),
            "rejected_records": sum(self.rejected_by_reason.values()),
            "filtered_by_reason": self.filtered_by_reason,
            "rejected_by_reason": self.rejected_by_reason,
        }

    def format_report(self, first_locations: Mapping[str, str] | None = None) -> str:
        """Return a text report: a line of totals, then a line for each reason.

        Args:
            first_locations: By reason, where its first record is, such as "line 7 of access.log".
        """
        filtered_count = sum(self.filtered_by_reason.values())
        rejected_count = sum(self.rejected_by_reason.values())
        read = "1 record" if self.read_count == 1 else f"{self.read_count:,} records"
        lines = [
            f"Read {read}: {self.counted_count:,} counted, {filtered_count:,} filtered, {rejected_count:,} rejected."
        ]
        width = len(f"{self.read_count:,}")
        for outcome, by_reason in ("filtered", self.filtered_by_reason), ("rejected", self.rejected_by_reason):
            for reason, count in by_reason.items():
                location = first_locations.get(reason) if first_locations else None
                suffix = f" (first on {location})" if location else ""
                lines.append(f"  {count:>{width},} {outcome}: {reason}{suffix}")
        return "\n".join(lines)

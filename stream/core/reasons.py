"""Why a record is filtered or rejected."""

from enum import StrEnum


class Reason(StrEnum):
    """The values are metric labels and stored keys, and some are hashed into ids, so they must never change.

    A member of `FILTER_REASONS` filters its record, and any other rejects it. Pass `.value` to polars and orjson:
    orjson refuses a subclass of `str` as a key.
    """

    # The record is valid, but is not counted as a view.
    BOT = "a bot"
    ASSET = "an asset"
    FAILED_REQUEST = "a failed request"
    REDIRECT = "a redirect"
    NOT_GET = "not a GET request"
    OTHER_EVENT = "not a page view"
    EXCLUDED = "left out by --include or --exclude"
    TOTAL = "a total"
    SEGMENT = "a segment beside all users"
    OTHER_TABLE = "in another table of the file"
    IN_HISTORY = "before the end of the history"

    # The record cannot be decoded.
    RECORD_TOO_LONG = "the record is longer than 1000000 bytes"
    NESTING_TOO_DEEP = "the record is nested more than 200 deep"
    NOT_JSON = "the record is not a JSON object"
    MALFORMED_CSV_ROW = "the row has a stray quote, or too many or too few cells"
    MALFORMED_LOG_LINE = "the line is not in the log's format"
    NO_SCHEMA_REGISTRY = "the record looks like Avro or Protobuf, and schema.registry.url is not set"
    SCHEMA_MISMATCH = "the record's schema is unknown, or the record does not fit it"

    # A field is invalid.
    MISSING_PAGE = "the page is missing"
    PAGE_NOT_TEXT = "the page is not text"
    PAGE_NOT_UTF8 = "the page is not UTF-8 text"
    PAGE_TOO_LONG = "the page is longer than 4096 bytes"
    RESERVED_PAGE = "the page name (site) is kept for the whole site"
    INVALID_TIME = "the time is missing or unreadable"
    TIME_OUT_OF_RANGE = "the time is outside 1970 to 2100"
    VIEWS_NOT_NUMERIC = "views is not a number"
    VIEWS_OUT_OF_RANGE = "views is not a whole number from 0 to 10^15"

    # The time is valid, but inconsistent with the wall clock or with other records.
    FUTURE_TIME = "the time is ahead of the wall clock: check the sender's clock and --timezone"
    TIME_OUTLIER = "the time is far from all the others"
    LATE = "late: its bucket had closed"
    INCOMPLETE_BUCKET = "its bucket is missing other records, so it is not measured"


FILTER_REASONS = (
    Reason.BOT,
    Reason.ASSET,
    Reason.FAILED_REQUEST,
    Reason.REDIRECT,
    Reason.NOT_GET,
    Reason.OTHER_EVENT,
    Reason.EXCLUDED,
    Reason.TOTAL,
    Reason.SEGMENT,
    Reason.OTHER_TABLE,
    Reason.IN_HISTORY,
)

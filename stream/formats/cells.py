"""Classification of the text of a table's cells, for the inference of headers and layouts."""

import re

DATE = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)(?![\d.])|(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3}(\.0)?$"
    r"|(\w+,? )?(\d\d?[ /-][A-Za-z]{3,9}[ /-]\d\d|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
)
MONTH = re.compile(r"(19|20)\d\d[-/](0[1-9]|1[0-2])$")
UNIX_TIME = re.compile(r"\d{9,19}(\.\d*)?$|\d\.\d+[eE]\+?\d+$")
NUMBER = re.compile(r"[-+]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?$")
SMALL_NUMBER = re.compile(r"(?!(19|20)\d\d[01]\d[0-3]\d)\d{1,8}(\.\d+)?$")  # neither a date nor a likely Unix time
TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?\S{0,6}$")
QUANTITY = re.compile(r"[^\w/]*\d[\W\dhms]*$")  # as in 2%, $5 or 1m 20s
URL = re.compile(r"/|\w+://")  # or a path
VISITOR_ADDRESS = re.compile(r"\d+(\.\d+){3}$|[\da-f]*:[\da-f]*:[\da-f:.]+$|\S+@\S+$")  # IPv4, IPv6 or e-mail


def is_date(cell: str) -> bool:
    """Return whether `cell` begins with a date. A time of day may follow."""
    return bool(DATE.match(cell))


def is_date_only(cell: str) -> bool:
    """Return whether `cell` is a date of at most 10 characters, which leaves no room for a time of day."""
    return is_date(cell) and len(cell) <= len("2027-01-02")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with or without separators, and not a date such as 20270102."""
    return bool(NUMBER.match(cell)) and not is_date(cell)


def get_second_of_minute(timestamp: str) -> int:
    """Return the seconds field of a formatted or Unix `timestamp`, or 0 if it has none.

    A Unix time in exponent notation gives 0.
    """
    if UNIX_TIME.match(timestamp) and not is_date(timestamp):
        return 0 if "e" in timestamp.lower() else int(timestamp.partition(".")[0][:10]) % 60
    match = re.search(r"\d:\d\d:(\d\d)(?!:)", timestamp)
    return int(match[1]) if match else 0

"""The stored values of the reasons that the readers assign."""

import pytest

from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import MAX_PAGE_BYTES, MAX_RECORD_BYTES
from pagecast.stream.formats.json_lines import MAX_NESTING_DEPTH


@pytest.mark.parametrize(
    ("reason", "constant"),
    [
        (Reason.RECORD_TOO_LONG, MAX_RECORD_BYTES),
        (Reason.PAGE_TOO_LONG, MAX_PAGE_BYTES),
        (Reason.NESTING_TOO_DEEP, MAX_NESTING_DEPTH),
        (Reason.RESERVED_PAGE, SITE_NAME),
    ],
)
def test_reason_quotes_current_constant(reason, constant):
    """A reason's value is a literal, so a change of the constant that it quotes must not go unnoticed."""
    assert f" {constant} " in reason

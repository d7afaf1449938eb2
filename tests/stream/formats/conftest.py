import pytest

import pagecast


@pytest.fixture
def totals(tmp_path):
    """Return a function that reads a file's content and sums its views by page."""

    def read_totals(content, name="export", **flags):
        """Write `content` (text or bytes) to the file `name`, read it with `flags`, and return the views by page."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return dict(pagecast.read(tmp_path / name, **flags).drop("time").group_by("page").sum().rows())

    return read_totals

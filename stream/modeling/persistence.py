"""The model step as a snapshot, and back."""

from pagecast.models.types import Records
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.state.schema import StoredStruct
from pagecast.stream.state.snapshot import Snapshot


class _ModelPosition(StoredStruct):
    """The attributes of the same names of `ModelStep` and its buffer."""

    has_started: bool
    next_bucket: int
    target_bucket: int
    missing_ranges: list[tuple[int, int]]


def snapshot_model(model: ModelStep) -> Snapshot:
    """Return the state of `model`, which must not be refitting. Its arrays are shared, not copied."""
    assert not model.is_refitting
    series = model.series
    tables = {
        "names": series.names.to_frame(),
        "sections": series.section_names.to_frame(),
        "counts": model.get_unclosed_counts(),
    }
    position = _ModelPosition(model.has_started, model.next_bucket, model.target_bucket, model.buffer.missing_ranges)
    return Snapshot({}, _get_fixed_size_arrays(model) | series.get_arrays(), tables).with_values(model=position)


def restore_model(model: ModelStep, snapshot: Snapshot) -> None:
    """Load `snapshot` into a new `model` that has the same immutable settings. The arrays are moved out of it.

    Raises:
        IncompatibleStateError: The stored fields do not match today's.
    """
    position = snapshot.decode_value("model", _ModelPosition)
    model.series.restore_state(snapshot)
    snapshot.pop_into(_get_fixed_size_arrays(model))
    model.buffer.missing_ranges = position.missing_ranges
    model.has_started = position.has_started
    model.next_bucket = position.next_bucket
    model.replace_unclosed_counts(snapshot.tables["counts"], position.target_bucket)


def _get_fixed_size_arrays(model: ModelStep) -> dict[str, Records]:
    """Return the arrays whose size does not depend on the number of series, by snapshot name."""
    return {"site_status": model.site_status, **model.calibrator.get_arrays(), **model.pool.get_arrays()}

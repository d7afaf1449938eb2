"""Format version 2: fields are matched by name, and any other difference is an error."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from pagecast.stream.core.errors import CorruptStateError, IncompatibleStateError
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.state.container import Container
from pagecast.stream.state.schema import conform_array
from pagecast.stream.state.snapshot import FORMAT_VERSION, Snapshot, load_newest_snapshot
from tests.live import LiveSite
from tests.traffic import make_count_records, simulate_pages


def encode_snapshot(snapshot):
    """Return the bytes of `snapshot`."""
    return b"".join(snapshot.encode_parts())


def restore_pipeline(snapshot):
    """Return the pipeline that the bytes of `snapshot` give."""
    return Pipeline.from_snapshot(Snapshot.from_chunks([encode_snapshot(snapshot)], "The snapshot"))


def retype_array(snapshot, name, change_fields):
    """Return `snapshot` with the array `name` in a layout whose (name, type) pairs `change_fields` has edited."""
    array = snapshot.arrays[name]
    retyped = np.zeros(array.shape, change_fields(repack_fields(array).dtype.descr))
    for field in set(retyped.dtype.names) & set(array.dtype.names):
        retyped[field] = array[field]
    return replace(snapshot, arrays=snapshot.arrays | {name: retyped})


@pytest.fixture(scope="module")
def pipeline():
    """A pipeline with chart history, after six days of hourly counts."""
    site = LiveSite()
    site.pipeline.enable_history()
    site.send_records(make_count_records(simulate_pages(3, 6 * 24, 24)))
    return site.pipeline


def test_a_restored_pipeline_encodes_to_the_same_bytes(pipeline):
    snapshot = pipeline.create_snapshot()
    assert encode_snapshot(restore_pipeline(snapshot).create_snapshot()) == encode_snapshot(snapshot)


def test_reordered_fields_give_the_same_forecast(pipeline):
    snapshot = pipeline.create_snapshot()
    for name, array in snapshot.arrays.items():
        if array.dtype.names:
            snapshot = retype_array(snapshot, name, lambda fields: fields[::-1])
    rows = pipeline.query.list_rows()
    restored = restore_pipeline(snapshot)
    np.testing.assert_array_equal(restored.query.forecast_views(rows, 24), pipeline.query.forecast_views(rows, 24))


@pytest.mark.parametrize(
    ("change_fields", "message"),
    [
        (lambda fields: [*fields, ("extra", "<f4")], "field 'extra' is unknown"),
        (lambda fields: [field for field in fields if field[0] != "views"], "lacks the field 'views'"),
        (lambda fields: [("views", "<i8") if field[0] == "views" else field for field in fields], "'views' has type"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_mismatched_array_field_is_refused(pipeline, change_fields, message):
    snapshot = retype_array(pipeline.create_snapshot(), "series_summary", change_fields)
    with pytest.raises(IncompatibleStateError, match=f"'series_summary'.*{message}"):
        restore_pipeline(snapshot)


def test_a_mismatched_shape_is_refused(pipeline):
    snapshot = pipeline.create_snapshot()
    transposed = snapshot.arrays["season"].T.copy()
    with pytest.raises(IncompatibleStateError, match=r"'season'.*shape"):
        restore_pipeline(replace(snapshot, arrays=snapshot.arrays | {"season": transposed}))


@pytest.mark.parametrize("fields", [{"unknown": 1}, {"now_ms": "text"}])
def test_a_mismatched_value_is_refused(pipeline, fields):
    with pytest.raises(IncompatibleStateError, match=f"'pipeline'.*{next(iter(fields))}"):
        restore_pipeline(pipeline.create_snapshot().with_values(pipeline=fields))


def test_a_new_array_field_needs_only_a_default():
    stored = np.array([(1.5,), (2.5,)], [("level", "f4")])
    dtype = np.dtype([("trend", "f8"), ("level", "f4")])
    conformed = conform_array("model", stored, dtype, (2,), defaults={"model": {"trend": 0.25}})
    assert conformed.tolist() == [(0.25, 1.5), (0.25, 2.5)]


def test_a_newer_format_is_refused_with_its_version():
    with pytest.raises(IncompatibleStateError, match=f"format version {FORMAT_VERSION + 1}"):
        Snapshot.from_chunks(map(bytes, Container(FORMAT_VERSION + 1, {}).encode_parts()), "The snapshot")


def test_any_flipped_byte_or_truncation_is_detected(pipeline):
    data = encode_snapshot(pipeline.create_snapshot())
    for offset in [*range(40), *np.random.default_rng(0).integers(0, len(data), 10), len(data) - 1]:
        for corrupt in data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]:
            with pytest.raises(CorruptStateError):
                Snapshot.from_chunks([corrupt], "The snapshot")


def test_the_newest_valid_snapshot_is_loaded():
    candidates = [encode_snapshot(Snapshot({"number": number})) for number in range(3)]
    candidates[2] = candidates[2][:-1]

    def load_snapshot(data):
        return Snapshot.from_chunks([data], "The snapshot")

    assert load_newest_snapshot(candidates, load_snapshot, "")[0].values == {"number": 1}
    with pytest.raises(CorruptStateError, match=r"No valid snapshot is left\. Start again\."):
        load_newest_snapshot(candidates[2:], load_snapshot, "Start again.")

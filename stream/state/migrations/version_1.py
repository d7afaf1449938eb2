"""Format version 1, which release 0.1.0 wrote, as version 2.

Version 1 stored only the bytes of each array. `version_1.json` gives, for each of its array names, the name in version
2 and the layout that those bytes had, under version 2's field names. Neither that file nor this one follows later
changes to the code.
"""

from pathlib import Path
from typing import Any

import orjson

from pagecast.stream.state.container import Container

_LAYOUTS_PATH = Path(__file__).with_suffix(".json")
_ENGINE_KEYS = {"taken": "ingested_files", "tally": "record_counts", "at_ms": "written_at_ms", "ends": "output_ends"}


def migrate_snapshot(container: Container) -> Container:
    """Convert a version 1 snapshot, of a run or a `Forecaster`, to version 2. No buffer is copied.

    The settings in `container.values` are mutated: their `keep` gains "identifiers".
    """
    layouts = orjson.loads(_LAYOUTS_PATH.read_bytes())
    buffers = {layouts[name]["name"]: buffer for name, buffer in container.buffers.items()}
    schema = {layouts[name]["name"]: {"dtype": layouts[name]["dtype"], "shape": [-1]} for name in container.buffers}
    state = {_ENGINE_KEYS.get(key, key): value for key, value in container.values.items()}
    model = state["model"]
    state["model"] = {
        "has_started": model["started"],
        "next_bucket": model["next_bucket"],
        "target_bucket": model["target"],
        "missing_ranges": model["missing"],
    }
    settings = state.get("settings") or state["forecaster"]
    settings["keep"] = [*settings["keep"], "identifiers"]  # Version 1 left them in page names.
    if "memory" in state:
        _migrate_pipeline(state)
    return Container(2, {"schema": schema, "state": state}, buffers, container.tables)


def migrate_incident(incident: dict[str, Any], stall_bucket: int | None = None) -> dict[str, Any]:
    """Return the version 2 form of an open incident, which may be in that form already.

    `stall_bucket` is the first bucket whose views end a `silence` incident (no views on the whole site) that the wall
    clock raised, or None if that bucket is unknown.
    """
    if "told" not in incident:
        return incident
    phase = "active"
    if incident["kind"] == "silence":
        phase = "stalled" if incident["by_the_clock"] else "silent"
    return {
        "id": incident["told"]["incident"],
        "kind": incident["kind"],
        "scope": incident["scope"],
        "phase": phase,
        "first_bucket": incident["bucket"],
        "fired_bucket": incident["bucket"],
        "phase_bucket": stall_bucket if phase == "stalled" and stall_bucket is not None else incident["bucket"],
        "live": incident["live"],
        "summary": incident["told"]["summary"],
        "top_pages": incident["pages"],
        "depth": incident["depth"],
        "peak_member_count": incident["members"],
    }


def _migrate_pipeline(state: dict[str, Any]) -> None:
    """Replace the version 1 values of a run's pipeline in `state`."""
    memory = state.pop("memory")
    refusals = state.pop("refusals")
    watermark = memory["watermark"]
    state["pipeline"] = {
        "now_ms": memory["now_ms"],
        "in_history": memory["in_history"],
        "capacity_checked_bucket": memory["capacity_bucket"],
        "early_check_ms": memory["foreseen_ms"],
        "has_unchecked_counts": memory["unforeseen"],
    }
    state["watermark"] = {
        "partition_times_s": watermark["passed_s"],
        "idle_since_ms": watermark["idle_since_ms"],
        "advances": watermark["leads"],
        "last_record_ms": watermark["last_record_ms"],
    }
    state["gaps"] = memory["gaps"]
    state["late_data"] = {
        "late_views": refusals["late_views"],
        "record_counts": refusals["records"],
        "open_record_counts": refusals["open_records"],
    }
    state["schedule"] = {key: memory[key] for key in ("complete_bucket", "all_published_bucket")}
    stall_bucket = memory["silent_from_bucket"]
    state["incidents"] = {
        "open": {key: migrate_incident(incident, stall_bucket) for key, incident in state["incidents"].items()},
        "resolved": state["history"]["resolved"] if "history" in state else [],
    }
    if "history" in state:
        state["history"] = {"short_ring_shape": state["history"]["short"]}

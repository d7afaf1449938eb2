"""Removing identifiers from the page names in state that was built while they were kept."""

from collections import Counter

import polars as pl
from msgspec.structs import replace

from pagecast.stream.alerting.incidents import IncidentTable
from pagecast.stream.formats.identifiers import redact_text, replace_identifiers
from pagecast.stream.modeling.step import ModelStep


def redact_state(model: ModelStep, incidents: IncidentTable) -> None:
    """Replace the identifiers in the names of pages, sections, open counts and incidents, in place.

    Models cannot be merged, so pages that would share a name are removed, and their sum starts as a new page. The
    alert step resolves the incidents of a removed page.
    """
    series = model.series
    page_names, shared_pages = _choose_redacted_names(series.names)
    section_names, _ = _choose_redacted_names(series.section_names)
    series.rename_pages({name: None if name in shared_pages else new for name, new in page_names.items()})
    series.section_names = series.section_names.replace(section_names)
    counts = model.get_unclosed_counts()
    model.replace_unclosed_counts(counts.with_columns(page=replace_identifiers(counts["page"])), model.target_bucket)
    new_names = section_names | page_names
    redacted = [
        replace(
            incident,
            scope=incident.scope._replace(name=new_names.get(incident.scope.name) or redact_text(incident.scope.name)),
            summary=redact_text(incident.summary),
            top_pages=tuple(map(redact_text, incident.top_pages)),
        )
        for incident in incidents.open.values()
    ]
    incidents.open = {incident.key: incident for incident in redacted}
    for resolved in incidents.resolved:
        resolved.update(page=redact_text(resolved["page"]), summary=redact_text(resolved["summary"]))


def _choose_redacted_names(names: pl.Series) -> tuple[dict[str, str], set[str]]:
    """Return a distinct new name for each of `names` that has an identifier, and the names that needed a number."""
    redacted_names = replace_identifiers(names)
    name_counts = Counter(redacted_names)
    new_names = {}
    numbered = set()
    for index, (name, redacted) in enumerate(zip(names, redacted_names, strict=True)):
        if redacted != name and name_counts[redacted] > 1:
            new_names[name] = f"{redacted} ({index})"
            numbered.add(name)
        elif redacted != name:
            new_names[name] = redacted
    return new_names, numbered

"""The operations through which the alert step changes alarm records."""

import numpy as np

from pagecast.models.config import ModelConfig
from pagecast.models.detection import alarms

FIRST_ONLY = np.array([True, False])


def create_open_alarms():
    """Return two records with an open surge alarm and accumulated evidence."""
    records = np.zeros(2, alarms.STATE)
    for record in records:
        alarms.open_alarm(record, 1, 7.0, 3.0)
    records["accumulators"] = 2
    return records


def test_assign_and_clear_change_only_the_selection():
    records = create_open_alarms()
    alarms.assign_to_incident(records, FIRST_ONLY, alarms.GROUP_INCIDENT)
    assert records["incident_assignment"].tolist() == [alarms.GROUP_INCIDENT, alarms.UNASSIGNED]
    alarms.clear_alarms(records, FIRST_ONLY)
    assert records["incident_assignment"].tolist() == [alarms.UNASSIGNED] * 2
    assert records["sign"].tolist() == [0, 1]
    assert records["accumulators"].any(axis=1).tolist() == [False, True]


def test_copy_keeps_the_level_and_evidence_of_the_page():
    pages = np.zeros(2, alarms.STATE)
    alarms.copy_alarm(pages, 1, create_open_alarms()[0], 5.0)
    assert pages[["sign", "magnitude", "level_before"]].tolist() == [(0, 0, 0), (1, 7, 5)]
    assert not pages["accumulators"].any()


def test_settling_period_is_signed_and_in_buckets():
    records = create_open_alarms()
    alarms.start_settling(records, FIRST_ONLY, -1, ModelConfig.from_step(3600, "auto"))
    assert records["settling_buckets"].tolist() == [-7 * 24, 0]

"""Anomaly tests. Impulses keep outliers out of the estimators; alarms decide what the alert step reports.

`alarms` defines the alarm record and the operations on it, `thresholds` decides what evidence is significant,
`detector` opens and closes alarms, and `aggregates` runs the detector on sections.
"""

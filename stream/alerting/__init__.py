"""From alarms to incidents and their alerts."""

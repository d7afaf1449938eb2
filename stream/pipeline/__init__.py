"""The model and alert steps as one task, which every engine runs."""

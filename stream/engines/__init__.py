"""The engines, which do the I/O, run the steps, and commit their state."""

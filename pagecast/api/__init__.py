"""The Python API, and the start-up path that it shares with the command line."""

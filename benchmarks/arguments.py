"""The command line that all benchmarks share."""

import argparse


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser whose `--help` prints `description` with its line breaks preserved."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)

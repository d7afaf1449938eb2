"""The command line: flags, commands, process setup and terminal output."""

from pagecast.cli.commands import main

__all__ = ["main"]

"""Command classes whose help and usage errors contain no credentials.

Typer prints configured defaults in `--help`, and quotes the arguments that it cannot parse. Either may be a secret.
"""

import re
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import quote_identifier


class RedactingCommand(TyperCommand):
    """A command that shows neither values from `pagecast.toml` nor unexpected arguments."""

    allow_extra_args = True  # `parse_args` rejects them, without quoting them.

    def get_help(self, ctx: Any) -> str:
        """Return the help text, with the built-in defaults only. This clears `ctx.default_map`."""
        ctx.default_map = None
        return super().get_help(ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args` into `ctx`, or raise a usage error."""
        _reject_malformed_options(ctx, args)
        extra_arguments = super().parse_args(ctx, args)
        if extra_arguments and not ctx.resilient_parsing:
            ctx.fail(f"Got {len(extra_arguments)} unexpected extra argument(s). Quote a value that contains spaces.")
        return extra_arguments


class RedactingGroup(TyperGroup):
    """A group that shows an unknown command only if it has the form of a command name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args` into `ctx`, or raise a usage error. A flag whose default is None gets the default False."""
        for parameter in self.get_params(ctx):
            # Typer's own flags default to None, and validating that imports pydantic, which takes 0.1 s.
            if isinstance(parameter, TyperOption) and parameter.is_flag and parameter.default is None:
                parameter.default = False
        command_index = next((index for index, value in enumerate(args) if not value.startswith("-")), len(args))
        _reject_malformed_options(ctx, args[:command_index])
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Return the name, command and arguments that `args` select, or raise a usage error."""
        quoted_name = quote_identifier(args[0])
        if quoted_name != repr(args[0]) and not ctx.resilient_parsing:
            ctx.fail(f"No such command {quoted_name}.")
        return super().resolve_command(ctx, args)


def reject_secret_sources(sources: Sequence[str]) -> None:
    """Reject the URLs among `sources` that a "no such file" error would print.

    Raises:
        ConfigurationError: A source is an HTTP URL, such as a webhook without its flag, or a URL with user information.
    """
    for number, source in enumerate(sources, 1):
        if re.match(r"https?://", source, re.IGNORECASE):
            raise ConfigurationError(
                f"Source {number} is an HTTP URL, which is not a supported source. A hook's URL follows its flag."
            )
        if re.match(r"\w+://.*@", source):
            raise ConfigurationError(
                f"Source {number} is a URL with credentials. Kafka credentials go in --kafka-config."
            )


def _reject_malformed_options(context: Any, arguments: Sequence[str]) -> None:
    """Raise a usage error for the mistakes that would make another error message quote an option's value.

    These are a name and value in one argument (`"--token X"`), and an option that would consume the next option as
    its value (`--step --token=X`, as after an empty shell variable).
    """
    if context.resilient_parsing:
        return
    options = [parameter for parameter in context.command.get_params(context) if isinstance(parameter, TyperOption)]
    takes_value = {name: not option.is_flag for option in options for name in option.opts}
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            return
        if takes_value.get(argument):
            if next(remaining, "").partition("=")[0] in takes_value:
                context.fail(f"Option {argument!r} requires an argument.")
        elif (match := re.match(r"--[a-z-]*", argument)) and match[0] != argument.partition("=")[0]:
            context.fail(f"No such option: {match[0]}... Separate an option from its value with = or a new argument.")

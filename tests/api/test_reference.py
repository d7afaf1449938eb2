"""docs/python.md against the signatures of the public API."""

import dataclasses
import inspect
import json
import re
from annotationlib import Format
from pathlib import Path

import pytest

import pagecast
from pagecast.tables.explanation import Explanation

REFERENCE = (Path(__file__).parents[2] / "docs/python.md").read_text()
PUBLIC_CALLABLES = {name: getattr(pagecast, name) for name in {*pagecast.__all__, "mount"} - {"PagecastError"}} | {
    f"Forecaster.{name}": method
    for name, method in inspect.getmembers(pagecast.Forecaster, callable)
    if not name.startswith("_")
}


def get_section(name):
    """Return the text between the heading of the public `name` and the next heading."""
    match = re.search(rf"^#+ `{re.escape(name)}`\n(.*?)(?=^#+ |\Z)", REFERENCE, re.DOTALL | re.MULTILINE)
    assert match, f"There is no section for {name}."
    return match[1]


def format_parameter(parameter):
    """Return the name and default cells that an `inspect.Parameter` should have in a parameter table."""
    if parameter.kind == parameter.VAR_KEYWORD:
        return f"`**{parameter.name}`", ""
    if parameter.kind == parameter.VAR_POSITIONAL:
        return f"`*{parameter.name}`", "required"
    if parameter.default is parameter.empty:
        return f"`{parameter.name}`", "required"
    default = json.dumps(parameter.default) if isinstance(parameter.default, str) else repr(parameter.default)
    return f"`{parameter.name}`", f"`{default}`"


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLABLES))
def test_reference_lists_every_parameter_and_default(name):
    signature = inspect.signature(PUBLIC_CALLABLES[name], annotation_format=Format.STRING)
    expected = [format_parameter(parameter) for parameter in signature.parameters.values() if parameter.name != "self"]
    rows = re.findall(r"^\| (\S+) \| ?(.*?) \| .* \|$", get_section(name), re.MULTILINE)
    assert [row for row in rows if row[0].startswith("`")] == expected


def test_reference_lists_every_explanation_attribute():
    documented = re.findall(r"^\| `(\w+)` \|", get_section("Explanation"), re.MULTILINE)
    assert documented == [field.name for field in dataclasses.fields(Explanation)]

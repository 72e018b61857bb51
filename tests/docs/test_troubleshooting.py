"""The messages of regionops that the troubleshooting page quotes are still in the source."""

import ast
import functools
import re

import pytest

from tests.support.paths import ROOT


def quoted_messages():
    """From the section's headings, and from the first column of its table."""
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    section = page.split("\n## Messages from regionops\n")[1].split("\n## ")[0]
    places = re.findall(r"(?m)^(?:###|\|) ([^|\n]+)", section)
    return [message for place in places for message in re.findall(r"`(.+?)`", place)]


@functools.cache
def string_literals():
    """An f-string gives one for each piece between its fields. Docstrings are left out."""
    nodes = [node for file in ROOT.glob("src/regionops/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return {value for value in constants if isinstance(value, str)}


@pytest.mark.parametrize("message", quoted_messages())
def test_a_quoted_message_is_in_the_source(message):
    # These two prefixes are added where a message is printed.
    for piece in re.sub(r"^regionops (run: )?", "", message).split("…"):
        assert any(piece.strip(" :") in literal for literal in string_literals()), piece

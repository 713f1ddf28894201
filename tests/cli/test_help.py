import re
import shlex

import pytest
from typer.main import get_command

from secondsite import __version__
from secondsite.cli import app

ROOT = get_command(app)


def every(command=ROOT, words=()):
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from every(inner, (*words, name))


COMMANDS = dict(every())


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_each_help_is_whole_and_has_an_example_that_parses(words, cli):
    status, out, _ = cli(*words, "--help")
    assert status == 0
    assert "\\" not in out
    assert "...\n" not in out.partition("Commands:")[2]
    assert not re.search(r"^  \S+( \S+)? +(\[required\])?$", out, re.MULTILINE)  # each is explained
    program, *example = shlex.split(out.partition("Example:")[2])
    assert (program, *example[: len(words)]) == ("secondsite", *words)
    name = max((w for w in COMMANDS if tuple(example[: len(w)]) == w), key=len)
    assert COMMANDS[name].make_context("secondsite", example[len(name) :]).params


def test_a_flag_takes_a_value_in_every_command_or_in_none():
    kinds = {}
    for parameter in (p for command in COMMANDS.values() for p in command.params):
        if parameter.param_type_name == "option":
            kinds.setdefault(parameter.opts[0], set()).add(bool(parameter.is_flag))
    assert [flag for flag, own in kinds.items() if len(own) > 1] == []


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"secondsite {__version__}\n")


@pytest.mark.parametrize(
    ("typed", "offered"), [("rec", "recalibrate"), ("train twin --fi", "--fisher")]
)
def test_completion(typed, offered, cli, monkeypatch):
    monkeypatch.setenv("_SECONDSITE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"secondsite {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli()[1].split() == [offered]


def test_the_arguments_are_listed_once(cli):
    assert cli("predict", "--help")[1].count("\n  MODEL ") == 1

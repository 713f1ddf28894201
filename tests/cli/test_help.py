"""The command line is derived from the functions, and says the same as they do."""

import inspect
import re
import shlex
import shutil
import subprocess
from importlib import import_module

import pytest

import secondsite
from secondsite import __version__
from secondsite.cli import COMMANDS
from secondsite.cli.flags import arguments_of


@pytest.fixture
def called(cli, monkeypatch):
    """Run a command line, and return the arguments that its function was given."""

    def run(line):
        given, words = [], next(words for words in COMMANDS if line.startswith(words + " "))
        module, name = COMMANDS[words].place
        monkeypatch.setattr(import_module(module), name, lambda **named: given.append(named))
        monkeypatch.setattr("secondsite.cli.show", lambda *_: None)
        status, _, error = cli(*shlex.split(line))
        return given[0] if status == 0 else error

    return run


@pytest.mark.parametrize("words", ["", "train", "federate", *COMMANDS])
def test_each_help_is_whole_and_has_an_example_that_parses(words, cli, called):
    status, out, _ = cli(*words.split(), "--help")
    assert status == 0
    assert "In Python" not in out
    assert not re.search(
        r"^  \S+( \S+)?  +(\[required\])?$", out, re.MULTILINE
    )  # each is explained
    example = out.partition("Example:")[2].strip().removeprefix("secondsite ")
    assert example.startswith(words)
    assert isinstance(called(example), dict)


@pytest.mark.parametrize("words", [words for words in COMMANDS if "federate" not in words])
def test_what_is_read_from_the_source_is_the_signature_of_the_function(words):
    signature = inspect.signature(getattr(secondsite, COMMANDS[words].place[1])).parameters
    read = {argument.name: argument.default for argument in arguments_of(COMMANDS[words])}
    assert signature.keys() - read.keys() <= {"encoder", "transition", *COMMANDS[words].without}
    read.pop("out", None)  # which a command needs, and Python does not
    assert read == {name: signature[name].default for name in read}


def test_each_value_reaches_the_function_in_its_type(called):
    line = (
        "train twin a --out o b --from m --by x --by '[y]' --state 8 --learning-rate 1e-3 --pooled"
    )
    assert called(line) == {
        "sites": ["a", "b"],
        "out": "o",
        "from_model": "m",
        "by": ["x", "[y]"],
        "pooled": True,
        "learning_rate": 0.001,
        "state": 8,
    }
    assert called("validate p --out=o --missing -1 --missing - --precision slope=0.3") == {
        "predictions": "p",
        "out": "o",
        "missing": ["-1", "-"],
        "precision": {"slope": 0.3},
    }
    assert called("recalibrate m --site s --no-shrink --out first --out last") == {
        "model": "m",
        "out": "last",
        "shrink": False,
        "site_column": "s",
    }
    assert called("forecast m s --out o --at -2 --chart 007")["chart"] == ["007"]
    assert called("train images a --out o --mean 0.1,0.2,0.3 --no-frozen")["mean"] == "0.1,0.2,0.3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train twin a", "--out"),
        ("train twin --out o", "SITES"),
        ("train twin a --out o --epochs many", "many"),
        ("train twin a --out o --epochs 1.5", "not a whole number"),
        ("train twin a --out o --fisher none", "not a number"),
        ("train trees a --out o --epochs 2", "--epochs"),
        ("validate p --out o --precision slope", "--precision takes a name and a number"),
    ],
)
def test_a_bad_line_is_refused_in_one_sentence(line, message, called):
    error = called(line)
    assert message in error
    assert error.count("\n") == 1


def test_a_message_names_an_argument_in_python_and_a_flag_in_a_terminal(cli, tmp_path):
    with pytest.raises(secondsite.InputError, match=r"`learning_rate` must be between"):
        secondsite.train_twin("north", learning_rate=2)
    error = cli("train", "twin", "north", "--out", tmp_path, "--learning-rate", 2)[2]
    assert error.startswith("Error: --learning-rate must be between")
    (tmp_path / "report.html").touch()
    assert "another --out, or add --force to" in cli("validate", "p", "--out", tmp_path)[2]


def test_a_flag_takes_a_value_in_every_command_or_in_none():
    kinds = {}
    for argument in (one for command in COMMANDS.values() for one in arguments_of(command)):
        kinds.setdefault(argument.flag, set()).add(argument.value_type is bool)
    assert [flag for flag, found in kinds.items() if len(found) > 1] == []


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"secondsite {__version__}\n")


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
def test_completion(cli, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/bash")
    monkeypatch.setenv("BASH_VERSION", "5")
    script = cli("--show-completion")[1]
    for typed, offered in [("rec", "recalibrate"), ("train twin --fi", "--fisher")]:
        ask = f"COMP_WORDS=(secondsite {typed}); COMP_CWORD={len(typed.split())}; _secondsite"
        whole = f"{script}\n{ask}; echo ${{COMPREPLY[@]}}"
        done = subprocess.run(["bash"], input=whole, capture_output=True, text=True)
        assert done.stdout.split() == [offered]

"""A program written against a release keeps working: interface.txt may gain, and never lose.

`python tests/release/test_interface.py` prints what that file should hold.
"""

import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

from typer.main import get_command

import secondsite
from secondsite import training
from secondsite.cli import app
from secondsite.report.explanation import Explanation

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs/reference/python.md").read_text("utf-8")


def signature(function):
    """Without annotations."""
    own = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(kept)))


def members(kind):
    """Those that we wrote, and not scikit-learn's."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("secondsite")]
    names = {name for base in own for name in vars(base)}
    names |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    for name in sorted(name for name in names if not name.startswith(("_", "set_"))):
        member = getattr(kind, name, None)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def result_classes(function):
    if function is secondsite.explain:  # it gives either of two
        return get_args(get_type_hints(function, localns={"Explanation": Explanation})["return"])
    return [own for own in [get_type_hints(function)["return"]] if inspect.isclass(own)]


def python():
    for name in secondsite.__all__:
        if inspect.isfunction(own := getattr(secondsite, name)):
            yield name + signature(own)
            if results := result_classes(own):
                every = sorted({member for result in results for member in members(result)})
                promised = (m for m in every if re.search(rf"`\.{m.partition('(')[0]}\b", PAGE))
                yield f"{name} gives {' '.join(promised)}"
        elif inspect.isclass(own):
            made = "" if issubclass(own, Exception) else signature(own)
            yield f"{name}{made} has {' '.join(members(own)) or own.__base__.__name__}"
    for name in training.__all__:
        yield f"training.{name}{signature(getattr(training, name))}"


def commands(command, words):
    own = ("/".join(p.opts + p.secondary_opts) + "!" * p.required for p in command.params)
    yield " ".join([words, *own])
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{words} {name}")


def interface():
    entries = [*python(), *commands(get_command(app), "secondsite")]
    wrapped = (
        textwrap.fill(e, 100, subsequent_indent="    ", break_on_hyphens=False) for e in entries
    )
    return "\n".join(wrapped)


def test_the_functions_arguments_and_flags_are_as_released():
    assert interface().splitlines() == (HERE / "interface.txt").read_text().splitlines()


def test_the_reference_has_every_name_and_argument():
    shared = PAGE.partition("## Shared arguments")[2].partition("\n## ")[0]
    for name in secondsite.__all__:
        own = getattr(secondsite, name)
        arguments = inspect.signature(own).parameters if inspect.isfunction(own) else ()
        (entry,) = re.findall(rf"^\| `{name}\b.*", PAGE, re.MULTILINE)
        assert [a for a in arguments if not re.search(rf"\b{a}\b", entry + shared)] == []


if __name__ == "__main__":
    print(interface())

"""A program written against a release keeps working: interface.txt may gain, and never lose.

It lists the names that the docs show, and no others. `python tests/release/test_interface.py`
prints what it should hold.
"""

import inspect
import re
import textwrap
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import secondsite
from secondsite import training
from secondsite.cli import COMMANDS
from secondsite.cli.flags import REQUIRED, arguments_of

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
PAGE = (DOCS / "reference/python.md").read_text("utf-8")
OF_TRAINING = PAGE.partition("## secondsite.training")[2]
OF_TRAINING += (DOCS / "reference/caltwin.md").read_text("utf-8").partition("## Your own module")[2]


def signature(function, shown_in=None):
    """Without annotations, and with only the arguments that the text `shown_in` names."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and (not shown_in or re.search(rf"[`(, *]{name}[`=,)]", shown_in))
    ]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(kept)))


def members(kind):
    """Those that we wrote and that the reference shows."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("secondsite")]
    names = {name for base in ours for name in vars(base)}
    names |= {field.name for field in fields(kind)} if is_dataclass(kind) else set()
    for name in sorted(name for name in names if re.search(rf"`\.{name}\b", PAGE)):
        member = getattr(kind, name, None)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def python():
    for name in sorted(secondsite.__all__):
        if inspect.isfunction(public := getattr(secondsite, name)):
            yield name + signature(public)
            returned = get_type_hints(public)["return"]
            results = [kind for kind in get_args(returned) or [returned] if inspect.isclass(kind)]
            if shown := sorted({member for kind in results for member in members(kind)}):
                yield f"{name} gives {' '.join(shown)}"
        elif inspect.isclass(public):
            made = "" if issubclass(public, Exception) else signature(public)
            yield f"{name}{made} has {' '.join(members(public)) or public.__base__.__name__}"
    for name in training.__all__:
        called = f"`{name}(" in OF_TRAINING
        yield f"training.{name}{signature(getattr(training, name), OF_TRAINING) if called else ''}"


def commands():
    yield "secondsite --version --install-completion --show-completion"
    for words, command in sorted(COMMANDS.items()):
        shown = []
        for argument in arguments_of(command):
            name = argument.name if argument.positional else argument.flag
            if argument.value_type is bool and argument.default is not False:
                name += "/" + name.replace("--", "--no-")
            shown.append(name + "!" * (argument.default is REQUIRED))
        yield " ".join(["secondsite", words, *shown])


def interface():
    wrapped = (
        textwrap.fill(entry, 100, subsequent_indent="    ", break_on_hyphens=False)
        for entry in (*python(), *commands())
    )
    return "\n".join(wrapped)


def test_the_functions_arguments_and_flags_are_as_released():
    assert interface().splitlines() == (HERE / "interface.txt").read_text().splitlines()


def test_the_reference_has_every_name_and_argument():
    shared = PAGE.partition("## Shared arguments")[2].partition("\n## Functions")[0]
    for name in secondsite.__all__:
        public = getattr(secondsite, name)
        takes_arguments = callable(public) and public is not secondsite.InputError
        arguments = inspect.signature(public).parameters if takes_arguments else ()
        (entry,) = re.findall(rf"^\| `{name}\b.*", PAGE, re.MULTILINE)
        assert [a for a in arguments if not re.search(rf"\b{a}\b", entry + shared)] == []


if __name__ == "__main__":
    print(interface())

"""Derive each command's arguments, flags and help from its Python function.

The function's signature and docstring are read from its source, since to import it would load NumPy
and polars, and make `--help` several times as slow. A learner's settings come from its options.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, get_args

from cyclopts import Parameter, Token
from cyclopts.help import PlainFormatter

import secondsite
from secondsite import arguments
from secondsite.errors import InputError

REQUIRED: Any = inspect.Parameter.empty
_METAVARS = {
    "Model": "MODEL",
    "Sources": "SITE",
    "Place": "PATH",
    "PathLike": "PATH",
    "Mapping": "NAME=X",
}
_RENAMED = {"from_model": "--from", "site_column": "--site"}


@dataclass(frozen=True)
class Command:
    """A command, and what its function cannot say of it."""

    function: str  # as `module:name`, or a public name
    example: str  # what follows its own words in the example that its help shows
    learner: str = ""  # for a shorthand of `train`, the learner whose settings it takes
    without: tuple[str, ...] = ()  # the arguments that are not flags
    out: str = "required"  # or "optional", or "positional"
    resumes: bool = False
    positional: tuple[str, ...] = ()  # the arguments that only Python takes by name

    @property
    def place(self) -> tuple[str, str]:
        """The module of the function, and its name there."""
        module, _, name = self.function.rpartition(":")
        return f"secondsite.{module or secondsite._HOMES[name]}", name


@dataclass(frozen=True)
class Argument:
    """One argument of a command's function."""

    name: str
    annotation: str
    default: Any
    text: str
    positional: bool = False
    repeats: bool = False  # whether the command line takes several

    @property
    def flag(self) -> str:
        return _RENAMED.get(self.name, "--" + self.name.replace("_", "-"))

    @property
    def is_mapping(self) -> bool:
        """Whether its function takes only numbers by name, which are then given as NAME=X."""
        return self.annotation.startswith("Mapping")

    @property
    def metavar(self) -> str | None:
        """What stands for its value in the help."""
        named = (word for kind, word in _METAVARS.items() if kind in self.annotation)
        return {bool: None, int: "N", float: "X"}.get(self.value_type, next(named, "TEXT"))

    @property
    def value_type(self) -> type:
        """What its text is turned into. A function that also takes text is given the text."""
        kinds = set(re.findall(r"\w+", self.annotation)) - {"None", "Sequence"}
        return next((t for t in (bool, int, float) if kinds == {t.__name__}), str)


def _definition(module: str, name: str) -> ast.FunctionDef:
    """Parse one function, as far as the end of its docstring."""
    path = Path(secondsite.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    found = re.search(rf'^def {name}\(.*?""".*?"""', path.read_text("utf-8"), re.M | re.S)
    assert found
    (definition,) = ast.parse(found[0]).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def description_of(command: Command) -> str:
    """Return the function's docstring up to its arguments."""
    docstring = ast.get_docstring(_definition(*command.place)) or ""
    paragraphs = re.split(r"\n\n(?:Args|Returns):", docstring)[0].split("\n\n")
    return "\n\n".join(filter(None, map(_for_terminal, paragraphs)))


def _for_terminal(text: str) -> str:
    """Join the lines, and leave out each sentence that starts with "In Python"."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", " ".join(text.split()))
    kept = " ".join(sentence for sentence in sentences if not sentence.startswith("In Python"))
    return re.sub(r'`("[^`]*")`', r"\1", kept)


def arguments_of(command: Command) -> list[Argument]:
    """Return the function's arguments, with a learner's settings in place of `**settings`.

    Any other `**name` stands for the keyword arguments of the function `_name` beside it.
    """
    module, name = command.place
    definition = _definition(module, "train" if command.learner else name)
    found = _declared(definition, command)
    while (rest := definition.args.kwarg) and rest.arg != "settings":
        definition = _definition(module, f"_{rest.arg}")
        definition.args.args = []
        found += _declared(definition, command)
    names = {argument.name for argument in found}
    found += [one for one in _settings(command.learner) if one.name not in names] if rest else []
    unwanted = {*command.without, "learner"} if command.learner else command.without
    return [argument for argument in found if argument.name not in unwanted]


def _declared(definition: ast.FunctionDef, command: Command) -> list[Argument]:
    entries = arguments.documented_arguments(ast.get_docstring(definition))
    declared, found = definition.args, []
    unset = [None] * (len(declared.args) - len(declared.defaults))
    defaults = [*unset, *declared.defaults, *declared.kw_defaults]
    for one, node in zip([*declared.args, *declared.kwonlyargs], defaults, strict=True):
        default = REQUIRED if node is None else _value(node)
        annotation = _spelled_out(ast.unparse(one.annotation or ast.Constant(None)))
        positional = one in declared.args or one.arg in command.positional
        repeats = bool(re.search("Sequence|Sources|Mapping", annotation))
        if one.arg == "out":
            positional = command.out == "positional"
            default = default if command.out == "optional" else REQUIRED
        elif positional:  # a command that works at one site takes one
            repeats &= one.arg != "site" or default is not REQUIRED
        text = _for_terminal(entries[one.arg].partition(":")[2])
        found.append(Argument(one.arg, annotation, default, text, positional, repeats))
    return found


def _spelled_out(annotation: str) -> str:
    """Add what a type of `arguments` stands for."""
    alias = getattr(arguments, annotation, None)
    return f"{annotation} | {inspect.formatannotation(alias)}" if alias else annotation


def _value(node: ast.expr) -> Any:
    """A default is a literal, or a constant of `arguments`."""
    return getattr(arguments, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _settings(learner: str) -> list[Argument]:
    """Return the settings of one learner, or of them all, but for those that are code."""
    from secondsite.learners.options import LEARNERS, setting_docs

    kinds = [LEARNERS[learner]] if learner else LEARNERS.values()
    entries, found = setting_docs(*kinds), {}
    for field in (field for kind in kinds for field in fields(kind)):
        annotation = inspect.formatannotation(field.type)
        if not re.fullmatch(r"[\w.]*Callable\[.*\] \| None", annotation):
            text = _for_terminal(entries[field.name].partition(":")[2])
            found[field.name] = Argument(field.name, annotation, field.default, text)
    return list(found.values())


def as_flags(text: str, known: Mapping[str, Argument]) -> str:
    """Show each argument that a text names in backticks, as `out` or `force=True`, as its flag."""

    def shown(found: re.Match[str]) -> str:
        if not (argument := known.get(found[1])):
            return found[0]
        flag, value = argument.name.upper() if argument.positional else argument.flag, found[2]
        if value in ("True", "False"):
            return flag if value == "True" else flag.replace("--", "--no-")
        return flag if value is None else f"{flag} {value.strip(chr(39) + chr(34))}"

    return re.sub(r"`([a-z_]+)(?:=([^`]*))?`", shown, text)


def parser_of(known: Mapping[str, Argument]) -> Callable[..., dict[str, Any]]:
    """Return a function for Cyclopts to call, which gives the arguments that the user has set."""
    parameters = sorted((_parameter(one, known) for one in known.values()), key=lambda p: p.kind)
    signature = inspect.Signature(parameters)

    def given(*positional: Any, **named: Any) -> dict[str, Any]:
        bound = signature.bind(*positional, **named).arguments
        bound |= {k: _pairs(known[k], v) for k, v in bound.items() if v and known[k].is_mapping}
        return {
            k: list(v) if isinstance(v, tuple) else v for k, v in bound.items() if v is not None
        }

    vars(given)["__signature__"] = signature
    given.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return given


def _pairs(argument: Argument, given: list[str]) -> dict[str, float]:
    try:
        return {name.strip(): float(value) for name, value in (pair.split("=") for pair in given)}
    except ValueError:
        raise InputError(f"{argument.flag} takes a name and a number, as in NAME=0.3.") from None


def _number(kind: type, tokens: Sequence[Token]) -> object:
    """Cyclopts would round 1.5 to a whole number, and take "none" for a flag that is not given."""
    text, (number, *_) = tokens[-1].value, get_args(kind) or [kind]
    try:
        return number(text)
    except ValueError:
        wanted = "a whole number" if number is int else "a number"
        raise ValueError(f"{text!r} is not {wanted}.") from None


def _parameter(argument: Argument, known: Mapping[str, Argument]) -> inspect.Parameter:
    kind: Any = argument.value_type
    text, default = as_flags(argument.text, known), argument.default
    if argument.positional:
        settings = Parameter(help=text, required=default is REQUIRED, negative=(), metavar="")
        place = (
            inspect.Parameter.VAR_POSITIONAL
            if argument.repeats
            else inspect.Parameter.POSITIONAL_ONLY
        )
        return inspect.Parameter(argument.name, place, annotation=Annotated[kind, settings])
    negatable = kind is bool and default is not False
    settings = Parameter(
        argument.flag,
        help=text + " May be repeated." * argument.repeats,
        negative=argument.flag.replace("--", "--no-") if negatable else (),
        metavar=argument.metavar,
        show_default=default not in (REQUIRED, None, False, ()),
        allow_leading_hyphen=kind is not bool,  # as in --missing -1
        allow_repeating=True,
        json_list=False,
        converter=_number if kind in (int, float) and not argument.repeats else None,
    )
    kind = list[kind] if argument.repeats else kind
    default = None if default == () else default
    return inspect.Parameter(
        argument.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind | None if default is None else kind, settings],
    )


class HelpInColumns(PlainFormatter):
    """Lays out names beside their descriptions. Rich's tables would add a third to the time."""

    def __call__(self, console: Any, options: Any, panel: Any) -> None:
        names = [" / ".join(entry.display_labels_with_metavar) for entry in panel.entries]
        indent, lines = " " * (max(map(len, names), default=0) + 4), [f"{panel.title}:"]
        for name, entry in zip(names, panel.entries, strict=True):
            text = entry.description.primary_renderable.plain + " [required]" * entry.required
            text += f" [default: {entry.default}]" if entry.default else ""
            start = f"  {name}".ljust(len(indent))
            lines += textwrap.wrap(
                text, max(console.width, 60), initial_indent=start, subsequent_indent=indent
            )
        if names:
            console.out(*lines, "", sep="\n", highlight=False)

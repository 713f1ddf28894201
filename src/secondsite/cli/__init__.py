"""The command line: run a command's Python function, and print what it returns.

Each function is imported only when it is called, and Rich only where a table is printed.
"""

import codecs
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from cyclopts import App, CycloptsError, Group

import secondsite
from secondsite.cli.flags import (
    Command,
    HelpInColumns,
    arguments_of,
    as_flags,
    description_of,
    parser_of,
)
from secondsite.errors import InputError, is_out_of_memory
from secondsite.notices import logger
from secondsite.parallel import collect_less_garbage

_NOT_IN_A_CONSORTIUM = ("fragments", "pooled", "classes")

# Every command by its words, in the order in which they are used.
COMMANDS = {
    "demo": Command("demo", "--out demo", out="optional"),
    "download": Command("download", "physionet2019 data", out="positional", resumes=True),
    "simulate": Command("simulate", "hospitals --stays 500", out="positional"),
    "inspect": Command("inspect", "north.csv south/site.toml", out="optional"),
    "describe": Command("describe", "export"),
    **{
        f"train {learner}": Command(f"train_{learner}", example, learner, resumes=True)
        for learner, example in {
            "regression": "all.csv --external 'all.csv#r1*' --out run",
            "trees": "north south --external east --out run",
            "twin": "north south --external east --out run",
            "images": "north --positive '>=2' --out run",
        }.items()
    },
    "crossvalidate": Command(
        "crossvalidate",
        "regression all.csv --against trees --out run",
        without=("classes",),
        resumes=True,
    ),
    "predict": Command("predict", "run west.csv --out west-risks.csv"),
    "forecast": Command("forecast", "run east --steps 6 --out forecast.csv"),
    "plan": Command("plan", "run east --at 12 --budget 4 --out plans"),
    "prune": Command("prune", "run north south --external east --out pruned"),
    "recalibrate": Command("recalibrate", "run east --out at-east"),
    "monitor": Command("monitor", "run east --delay 30d --out at-east"),
    "explain": Command("explain", "pruned east --out maps"),
    "export": Command("export", "run --out calculator.html"),
    "validate": Command(
        "validate", "risks.csv --label died --risk p --out report", positional=("sites",)
    ),
    "study": Command("study", "study.toml --out study --cores 4", resumes=True),
    "federate trial": Command(
        "commands.federate:trial",
        "north south --external east --out run",
        without=_NOT_IN_A_CONSORTIUM,
        resumes=True,
    ),
    "federate keys": Command("commands.federate:keys", "keys north south --host hub.example.org"),
    "federate join": Command("commands.federate:join", "keys/north export.csv"),
    "federate run": Command(
        "commands.federate:run",
        "keys/coordinator --external east --out run",
        without=(*_NOT_IN_A_CONSORTIUM, "device"),
        resumes=True,
    ),
}
_GROUPS = {
    "train": "Train a model site by site, and score it.",
    "federate": "Train across hospitals that keep their data.",
}
_PURPOSE = (
    "Train clinical models that hold up at a hospital they have never seen, and show whether they "
    "do. Research software, not a medical device."
)
if TYPE_CHECKING:
    from secondsite.report.page import ReportTable, Section

_HANDLER = "secondsite.plain"
_PLAIN = {"–": "-", "—": "-", "−": "-", "×": "x", "±": "+/-", "≥": ">=", "≤": "<=", "…": "..."}
_PLAIN |= {"’": "'", "²": "^2", "τ": "tau"}


def _example(words: str) -> str:
    whole = next(name for name in COMMANDS if f"{name} ".startswith(f"{words} ".lstrip()))
    return f"Example:\n  secondsite {whole} {COMMANDS[whole].example}"


def application(parsers: dict[str, Callable[..., Any]]) -> App:
    """Return the tree of commands. Only those that have a parser know their arguments."""
    root = App(
        "secondsite",
        _PURPOSE,
        version=f"secondsite {secondsite.__version__}",
        help_epilogue=_example(""),
        help_format="plaintext",
        help_formatter=HelpInColumns(),
        help_flags="--help",
        group_arguments=Group("Arguments", sort_key=0),
        group_parameters=Group("Options", sort_key=1),
    )
    for place, (words, command) in enumerate(COMMANDS.items()):
        *group, name = words.split()
        parent = root
        for word in group:
            if word not in root:
                text, example = _GROUPS[word], _example(word)
                root.command(
                    App(word, text, help_epilogue=example, sort_key=place, version_flags=())
                )
            parent = root[word]
        if not parsers or words in parsers:
            parent.command(
                App(
                    name,
                    description_of(command),
                    default_command=parsers.get(words),
                    help_epilogue=_example(words),
                    sort_key=place,
                    version_flags=(),
                )
            )

    @root.command(name="--install-completion", sort_key=len(COMMANDS))
    def install_completion() -> None:
        """Set up tab completion in your shell."""
        print(f"Open a new terminal to use {_whole_application().install_completion()}.")

    @root.command(name="--show-completion", sort_key=len(COMMANDS))
    def show_completion() -> None:
        """Print the script for tab completion in your shell."""
        print(_whole_application().generate_completion())

    return root


def _whole_application() -> App:
    each = {words: {a.name: a for a in arguments_of(one)} for words, one in COMMANDS.items()}
    return application({words: parser_of(known) for words, known in each.items()})


class _Notices(logging.Handler):
    """Prints notices and messages about progress on stderr."""

    def __init__(self, worded: Callable[[str], str]) -> None:
        super().__init__()
        self.worded = worded

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if hasattr(record, "aside") else "Notice: "
        # sys.stderr is looked up each time, since a progress bar replaces it while it shows.
        print(prefix + self.worded(record.getMessage()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a short message and the exit status 2."""
    accept_any_text()
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    words = next((w for w in COMMANDS if tokens[: len(w.split())] == w.split()), "")
    known = {one.name: one for one in arguments_of(COMMANDS[words])} if words else {}
    try:
        app = application({words: parser_of(known)} if words else {})
        call, bound, _ = app.parse_args(tokens, print_error=False, exit_on_error=False)
        given = call(*bound.args, **bound.kwargs)
    except (CycloptsError, InputError) as error:
        _fail(f"{error} See `{' '.join(['secondsite', *words.split()])} --help`.")
    if given is not None:  # the help gives nothing
        if arguments is None:  # so this is the command's own process
            collect_less_garbage()
        _run(words, given, lambda text: as_flags(text, known))
    raise SystemExit(0)


def _run(words: str, given: dict[str, Any], worded: Callable[[str], str]) -> None:
    module, name = COMMANDS[words].place
    logger.addHandler(handler := _Notices(worded))
    try:
        show(words, getattr(import_module(module), name)(**given))
    except KeyboardInterrupt:
        if COMMANDS[words].resumes:
            print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise SystemExit(130) from None
    except InputError as error:
        _fail(worded(show_template(error) if words == "inspect" else str(error)))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        _fail(
            worded("The device is out of memory. Free some, or use `device='cpu'` if it is a GPU.")
        )
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    finally:
        logger.removeHandler(handler)


def _fail(message: str) -> NoReturn:
    """Print an error with its control characters escaped, and exit."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"Error: {printable}", file=sys.stderr)
    raise SystemExit(2)


def _plain(error: UnicodeError) -> tuple[str, int]:
    """Spell a symbol in ASCII, and give any other character as its escape, such as `\\u5317`."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN.get(c) or ascii(c)[1:-1] for c in lacking), error.end


codecs.register_error(_HANDLER, _plain)


def accept_any_text() -> None:
    """Make stdout and stderr replace the characters that they cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def show(command: str, result: Any) -> None:
    """Print what the function of a command has returned."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":
        return  # of the processes of `torchrun`, only the first prints
    match command:
        case "download" | "simulate":
            print(*result.sites, sep="\n")
        case "inspect":
            _show_sections(result.sections)
        case "describe":
            _show_toml(result)
        case "predict":
            print(f"{len(result.predictions):,} risks: {result.path}")
        case "forecast":
            if table := result.table:
                print(table.caption)
                _show_table(table)
                print(table.note, result.assumptions)
            print(f"The forecast has {len(result.forecast):,} rows: {result.path}")
            print(result.units)
            if result.chart:
                print(f"The page shows individual patients' data: {result.chart}")
        case "export":
            for name, text in result.description.items():
                print(f"{name}: {text}")
            if result.path.suffix.lower() == ".onnx":
                print(f"ONNX Runtime's risks differ by at most {result.largest_gap:.1e}.")
            print(f"Written: {result.path}")
        case "federate keys":
            print(f"Keep {result}. Give each hospital its own folder, by a safe way.")
        case "federate join":
            pass
        case _:
            _show_report(result)
            for name, page in getattr(result, "pages", {}).items():
                print(f"{name}: {page}")
            if command == "plan":
                print(f"The best plans and their ranked alternatives are in {result.folder}")


def show_template(error: InputError) -> str:
    """Print any `site.toml` to start from that comes with an error, and return its message."""
    if not (template := getattr(error, "template", None)):
        return str(error)
    _show_toml(template)
    printed = "one to start from has been printed, which `> NAME.toml` would save"
    return str(error).replace("`secondsite inspect` prints one to start from", printed)


def _show_toml(text: str) -> None:
    """A TOML file is UTF-8, whatever the terminal's encoding is."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.flush()


def _show_report(result: Any) -> None:
    """Print a report's summary, its main table and its path."""
    from rich.console import Console

    Console().print(_text("\n\n".join(result.summary)))
    if result.table.rows:
        _show_table(result.table)
    print(f"Report: {result.report}")


def _show_sections(sections: "list[Section]") -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    for section in sections:
        console.print(Text(section.title, "bold"))
        for line in [*section.text, *(f"- {item}" for item in section.items)]:
            console.print(Text(line), soft_wrap=True)
        for table in section.tables:
            _show_table(table)


def _show_table(whole: "ReportTable") -> None:
    """Print a table, in several parts if it is too wide for one."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    for part in whole.parts():
        columns = (Column(_text(heading), overflow="fold") for heading in part.header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in part.rows:
            cells = ((c, "") if isinstance(c, str) else (c.text, c.detail) for c in row)
            table.add_row(*(_text(text, detail) for text, detail in cells))
        Console().print(table)


def _text(text: str, detail: str = "") -> Any:
    """Return text as the terminal will show it, so that its width can be measured. Any detail is
    dimmed on the next line."""
    from rich.text import Text

    encoding = sys.stdout.encoding or "utf-8"
    text, detail = (part.encode(encoding, _HANDLER).decode(encoding) for part in (text, detail))
    return Text.assemble(text, (f"\n{detail}" if detail else "", "dim"))

"""Print each command's result on stdout, also on a terminal that lacks some characters.

Rich is imported only where a table is printed, since it takes a third of the time of `--help`.
"""

import codecs
import io
import os
import sys
from typing import TYPE_CHECKING, Any

from secondsite.errors import InputError

if TYPE_CHECKING:
    from secondsite.report.page import ReportTable, Section

_HANDLER = "secondsite.plain"
_PLAIN = {"–": "-", "—": "-", "−": "-", "×": "x", "±": "+/-", "≥": ">=", "≤": "<=", "…": "..."}
_PLAIN |= {"’": "'", "²": "^2", "τ": "tau"}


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
            if result.assumptions:
                print(result.assumptions)
            print(f"The forecast has {len(result.forecast):,} rows: {result.path}")
            if result.chart:
                print(f"The fan charts show individual patients' data: {result.chart}")
        case "export":
            for name, text in result.description.items():
                print(f"{name}: {text}")
            print(f"ONNX Runtime's risks differ by at most {result.largest_gap:.1e}: {result.path}")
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

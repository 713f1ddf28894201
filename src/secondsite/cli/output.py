"""Print results on stdout."""

import os
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from secondsite.cli.terminal import as_printed

if TYPE_CHECKING:
    from secondsite.report import page
    from secondsite.report.results import Written


def show_run(run: "Written") -> None:
    """Print a run's summary, its main table and the path of its report."""
    if (
        "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    ):  # only one rank prints
        return
    console = Console()
    console.print(_text(console, "\n\n".join(run.summary)))
    if run.table.rows:
        _show_table(console, run.table)
    print(f"Report: {run.report}")


def show_sections(sections: "list[page.Section]") -> None:
    """Print the text and the tables of a report's sections."""
    console = Console()
    for section in sections:
        console.print(Text(section.title, "bold"))
        for line in [*section.text, *(f"- {item}" for item in section.items)]:
            console.print(Text(line), soft_wrap=True)
        for table in section.tables:
            _show_table(console, table)


def _show_table(console: Console, whole: "page.ReportTable") -> None:
    """Print a table, in several parts if it is too wide for one."""
    for part in whole.parts():
        columns = (Column(_text(console, heading), overflow="fold") for heading in part.header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in part.rows:
            cells = ((c, "") if isinstance(c, str) else (c.text, c.detail) for c in row)
            table.add_row(*(_text(console, text, detail) for text, detail in cells))
        console.print(table)


def _text(console: Console, text: str, detail: str = "") -> Text:
    """Return text to be laid out for this console, with any detail dimmed on the next line."""
    text, detail = (as_printed(part, console.encoding) for part in (text, detail))
    return Text.assemble(text, (f"\n{detail}" if detail else "", "dim"))

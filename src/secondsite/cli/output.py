"""Print results on stdout."""

import os
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from secondsite.report import page
    from secondsite.runs.results import Written


def show_run(run: "Written") -> None:
    """Print a run's summary, its main table and the path of its report."""
    if (
        "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    ):  # only one rank prints
        return
    console = Console()
    console.print(Text("\n\n".join(run.summary)))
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
        columns = (Column(Text(heading), overflow="fold") for heading in part.header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in part.rows:
            cells = ((c, "") if isinstance(c, str) else (c.text, c.detail) for c in row)
            table.add_row(*(Text.assemble(a, (f"\n{b}" if b else "", "dim")) for a, b in cells))
        console.print(table)

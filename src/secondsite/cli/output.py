"""Results on stdout."""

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
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":  # under torchrun
        return
    console = Console()
    if run.table.rows:
        _show_table(console, run.table)
    for paragraph in run.summary:
        console.print(Text(paragraph), end="\n\n")
    print(f"Report: {run.report}")


def show_sections(sections: "list[page.Section]") -> None:
    console = Console()
    for section in sections:
        console.print(Text(section.title, "bold"))
        for line in [*section.text, *(f"- {item}" for item in section.items)]:
            console.print(Text(line), soft_wrap=True)
        for table in section.tables:
            _show_table(console, table)


def _show_table(console: Console, whole: "page.ReportTable") -> None:
    for panel in whole.panels():
        columns = (Column(Text(heading), overflow="fold") for heading in panel.header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in panel.rows:
            cells = ((c, "") if isinstance(c, str) else (c.text, c.detail) for c in row)
            table.add_row(*(Text.assemble(a, (f"\n{b}" * bool(b), "dim")) for a, b in cells))
        console.print(table)

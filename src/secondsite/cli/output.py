"""Results on stdout."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from secondsite.workflows.results import Report


def show_run(run: "Report") -> None:
    console = Console()
    for panel in run.table.panels():
        columns = (Column(Text(heading), overflow="fold") for heading in panel.header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in panel.rows:
            cells = (
                (cell, "") if isinstance(cell, str) else (cell.text, cell.detail) for cell in row
            )
            table.add_row(*(Text.assemble(a, (f"\n{b}" * bool(b), "dim")) for a, b in cells))
        console.print(table)
    for paragraph in run.summary:
        console.print(Text(paragraph), end="\n\n")
    print(f"Report: {run.report}")

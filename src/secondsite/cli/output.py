"""Results on stdout."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from secondsite.workflows.results import Run


def show_run(run: "Run") -> None:
    columns = (Column(Text(heading), overflow="fold") for heading in run.summary.header)
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in run.summary.rows:
        cells = (
            Text(c) if isinstance(c, str) else Text(f"{c.text} {c.detail}".strip()) for c in row
        )
        table.add_row(*cells)
    Console().print(table)
    print(f"Report: {run.report}")

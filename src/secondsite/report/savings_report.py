"""Report the weights, FLOPs and time that pruning saves in a backbone."""

from secondsite.learners.images.cost import Cost
from secondsite.report.page import ReportTable, Row, Section


def _saved(before: float, after: float) -> str:
    return f"{100 * (1 - after / before):z.1f}%"


def savings_summary(before: Cost, after: Cost) -> str:
    return (
        f"It saves {_saved(before.nonzero_weights, after.nonzero_weights)} of the non-zero "
        f"weights and {_saved(before.flops, after.flops)} of the FLOPs. One image takes "
        f"{after.milliseconds:,.1f} ms, against {before.milliseconds:,.1f} ms."
    )


def savings_section(before: Cost, after: Cost) -> Section:
    shown = {
        "weights": ("Weights", 1, 0),
        "nonzero_weights": ("Weights that are not zero", 1, 0),
        "flops": ("MFLOPs for one image", 1e6, 1),
        "milliseconds": ("Milliseconds for one image", 1, 1),
    }
    rows: list[Row] = []
    for key, (name, unit, decimals) in shown.items():
        pair = getattr(before, key), getattr(after, key)
        rows.append([name, *(f"{value / unit:,.{decimals}f}" for value in pair), _saved(*pair)])
    note = (
        "A weight that is only zeroed is still multiplied. Times are medians on this machine, "
        "with one CPU thread; a few percent either way is noise."
    )
    header = ["Cost", "Unpruned", "Pruned", "Saved"]
    return Section(
        "Savings", tables=[ReportTable("savings", "The whole network", header, rows, note)]
    )

"""The sections on pruning: the features kept, how each method performs, and what is saved."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.experiments.pruning import BySite, PruningResult, Search
from secondsite.metrics.measures import MEASURES
from secondsite.pruning.separability import RANDOM_MASKS, Separability
from secondsite.report.canvas import COLOURS, GUIDE, draw
from secondsite.report.page import MOST_SITE_ROWS, Figure, ReportTable, Row, Section, Supplement
from secondsite.report.words import cell, inline, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from secondsite.learners.images.backbone_pruning import Cost

METHODS = {
    "none": "Unpruned",
    "greedy": "Greedy",
    "magnitude": "Magnitude",
    "l1": "L1 refit",
    "paper": "Greedy by the paper's rule",
}
# For each method: a sentence on what it does, and the share that it keeps by default.
BACKBONE_METHODS = {
    "backbone-magnitude": ("Magnitude pruning keeps the backbone's largest {keep} of weights", 0.5),
    "backbone-l1": (
        "L1 pruning keeps {keep} of the filters in each of the backbone's layers",
        0.75,
    ),
    "tram": ("TRAM keeps {keep} of the patches at each of its pruning layers", 0.75),
    "ltmp": ("LTMP merges and drops tokens, aiming for {keep} of the FLOPs", 0.75),
}
STAGES = {"before": "Unpruned", "after": "Pruned", "refitted": "Pruned and recalibrated"}


def pruning_supplement(result: PruningResult, headings: dict[str, str]) -> Supplement:
    """Return what a report says of pruning a head. `headings` has each site's, by its name."""
    metrics = {key: value for key, value in vars(result).items() if key != "search"}
    return Supplement(
        opening=[_summary(result)],
        sections=[_section(result, headings)],
        metrics={"pruning": metrics},
    )


def _summary(result: PruningResult) -> str:
    """Say how many features were kept, and what the tune data show."""
    before, after = result.methods["none"], result.methods[result.method]
    if result.unchanged:
        return (
            f"All {before.kept:,} features are kept, because {result.unchanged}. The risks are "
            "unchanged. The paper's rule takes the best tune score, and would keep "
            f"{result.methods['paper'].kept:,}. For that, give --rule paper (rule='paper' in "
            "Python)."
        )
    gain = result.tune_gain
    kept = (
        f"{METHODS[result.method]} pruning keeps {after.kept:,} of {before.kept:,} features "
        f"({percent(after.kept / before.kept)})."
    )
    if before.tune_score is None:
        return f"{kept} The tune scores are hidden, since they could reveal a small count."
    if result.rule == "no-loss":
        verdict = "The tune patients show no loss"
    elif (gain.value or 0) <= 0:
        verdict = "Tune data shows no gain from pruning"
    elif gain.lower is None:
        verdict = "With no confidence interval, tune data cannot tell a gain from chance"
    elif not gain.excludes(0):
        verdict = "Tune data shows no gain from pruning beyond chance"
    else:
        verdict = (
            "Tune data shows a gain, which is optimistic because the same data chose the setting"
        )
    return (
        f"{kept} {verdict}: the mean of AUROC and AUPRC goes from "
        f"{before.tune_score:.3f} to {after.tune_score:.3f}, a change of {inline(gain, 'auroc')}."
    )


def _section(result: PruningResult, headings: dict[str, str]) -> Section:
    shown = [_methods_table(result, headings)]
    shown += [] if result.unchanged else [_stages_table(result, headings)]
    text = [
        "Pruning removes some of the features that the model's last layer uses. The methods are "
        "compared by the score M, which is the mean of AUROC and AUPRC. Each method's setting was "
        "chosen on the tune data, which are held out from both training and testing."
    ]
    if result.rule == "no-loss":
        text.append(
            "Greedy pruning drops features only if the tune patients show no loss, by bounds on "
            "the change in M and on how far the logits move. The paper's rule and the baselines "
            "take the setting with the best tune score, which may be the best by chance."
        )
    if isinstance(result.separability, str):
        text.append(f"Class separability is not given, because {result.separability}.")
    else:
        shown.append(_separability_table(result.separability))
    plots = [] if result.methods["none"].tune_score is None else [_heat_map(result.search)]
    plots += [_prefix_curve(result.search)] if result.search.shows_training else []
    return Section("Pruning", text, tables=shown, figures=plots)


def _rows(headings: dict[str, str], keys: Sequence[str], columns: Collection[BySite]) -> list[Row]:
    """Return a row for each of these measures at each site."""
    return [
        [f"{MEASURES[key].name}: {heading}", *(cell(column[site][key], key) for column in columns)]
        for site, heading in headings.items()
        for key in keys
    ]


def _methods_table(result: PruningResult, headings: dict[str, str]) -> ReportTable:
    methods, total = result.methods.values(), result.methods["none"].kept
    scores = ("–" if m.tune_score is None else f"{m.tune_score:.3f}" for m in methods)
    rows: list[Row] = [
        ["Features kept", *(f"{m.kept:,} ({percent(m.kept / total)})" for m in methods)],
        ["M on tune data", *scores],
        *_rows(headings, ("auroc", "auprc"), [m.sites for m in methods]),
    ]
    header = ["Method", *(METHODS[m] + " (saved)" * (m == result.method) for m in result.methods)]
    caption = "Discrimination without pruning and with each method"
    return ReportTable("pruning_methods", caption, header, rows, most_rows=MOST_SITE_ROWS)


def _stages_table(result: PruningResult, headings: dict[str, str]) -> ReportTable:
    """Tabulate calibration before pruning, after pruning and after recalibration."""
    binary = any("slope" in measures for measures in result.stages["before"].values())
    keys = ("log_loss", "observed_expected", "slope") if binary else ("log_loss", "ece")
    rows = _rows(headings, keys, result.stages.values())
    note = (
        "Pruning shrinks and shifts the logits, which changes the predicted risks. The "
        "Methods say what was then done to the calibration."
    )
    header = ["Measure", *(STAGES[stage] for stage in result.stages)]
    caption = "Calibration before and after pruning"
    return ReportTable("pruning_calibration", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _separability_table(found: dict[str, Separability]) -> ReportTable:
    names = {
        "within_variance": "Within-class variance",
        "fisher_ratio": "Fisher ratio",
        "silhouette": "Silhouette",
    }
    note = (
        "The classes are better separated when the variance within them is lower and the other "
        "two measures are higher. Removing any features lowers the variance, so compare the kept "
        f"features with the last column, the mean of {RANDOM_MASKS} random sets of the same size."
    )
    rows: list[Row] = [
        [name, *(f"{getattr(s, key):.4g}" for s in found.values())] for key, name in names.items()
    ]
    header = ["Measure", "All features", "Kept features", "Random features"]
    return ReportTable(
        "pruning_separability", "Class separability in the internal test", header, rows, note
    )


def _heat_map(search: Search) -> Figure:
    """Draw the tune score of every setting in the grid."""
    sizes, shares = np.unique(search.grid["group_size"]), np.unique(search.grid["min_keep"])

    def plot(axes: "Axes") -> None:
        mesh = axes.pcolormesh(
            search.grid["tune_score"].reshape(len(sizes), -1),
            cmap="cividis",
            edgecolors="white",
            linewidth=0.5,
        )
        axes.figure.colorbar(mesh, label="M on tune data").formatter.set_useOffset(False)  # type: ignore[attr-defined]
        chosen = shares.searchsorted(search.min_keep), sizes.searchsorted(search.curve.group_size)
        axes.plot(*np.add(chosen, 0.5), "*", color="white", markeredgecolor="black", markersize=13)
        axes.set_xticks(np.arange(len(shares)) + 0.5, [f"{r:g}" for r in shares], fontsize=8)
        axes.set_yticks(np.arange(len(sizes)) + 0.5, [str(n) for n in sizes], fontsize=8)
        axes.set(xlabel="Minimum proportion kept, r", ylabel="Group size, n")

    caption = "The score of each setting of greedy pruning. The paper's rule chooses the star."
    if not np.ptp(search.grid["tune_score"]):
        caption += " Every setting scores the same."
    return draw("pruning_grid", caption, plot)


def _prefix_curve(search: Search) -> Figure:
    """Draw the training score against the number of features kept, for the chosen group size."""
    curve = search.curve
    kept = curve.best(search.min_keep)

    def plot(axes: "Axes") -> None:
        axes.axhline(curve.scores[-1], label="All features", **GUIDE)
        axes.plot(
            curve.kept, curve.scores, color=COLOURS[0], marker="." if len(curve.kept) < 40 else ""
        )
        height = curve.scores[curve.kept == kept]
        axes.plot(
            kept, height, "*", color=COLOURS[1], markersize=13, label="Chosen by the paper's rule"
        )
        axes.set(xlabel="Features kept", ylabel="M on training data", xlim=(0, None))

    caption = (
        f"The training score as features are added in groups of {curve.group_size}, from the "
        "best group to the worst."
    )
    return draw("pruning_prefixes", caption, plot)


def savings_supplement(change: str, before: Any, after: Any, photos: Any) -> Supplement:
    """Measure two image networks on a few photographs. `change` is a sentence on what was done."""
    from secondsite.learners.images.backbone_pruning import costs  # it needs timm

    pair = costs(before, after, photos)
    return Supplement(
        opening=[f"{change} {_savings_summary(*pair)}"],
        sections=[_savings_section(*pair)],
        metrics={"savings": dict(zip(("unpruned", "pruned"), pair, strict=True))},
    )


def _saved(before: float, after: float) -> str:
    return f"{100 * (1 - after / before):z.1f}%"


def _savings_summary(before: "Cost", after: "Cost") -> str:
    return (
        f"It saves {_saved(before.nonzero_weights, after.nonzero_weights)} of the non-zero "
        f"weights and {_saved(before.flops, after.flops)} of the FLOPs. One image takes "
        f"{after.milliseconds:,.1f} ms, against {before.milliseconds:,.1f} ms."
    )


def _savings_section(before: "Cost", after: "Cost") -> Section:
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

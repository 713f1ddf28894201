"""What a report says of the model beside others, or beside itself before an update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from secondsite.errors import listed
from secondsite.metrics.comparison import Comparison, SideBySide
from secondsite.metrics.measures import MAIN, MEASURES
from secondsite.metrics.meta_analysis import AS_IT_IS
from secondsite.metrics.publishing import HIDDEN, Measures
from secondsite.metrics.site import Curves
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.across import POOLED_HEADER, pooled_cells
from secondsite.report.canvas import (
    GUIDE,
    ROUND_TICKS,
    as_percent,
    draw,
    label,
    line_style,
    point_style,
)
from secondsite.report.figures import MOST_FIGURES, plot_decisions, plot_roc
from secondsite.report.page import Cell, Figure, ReportTable, Row, Section
from secondsite.report.tables import defined_keys, stacked
from secondsite.report.words import MOST_DESCRIBED, at_site, cell, chance_note, inline, span

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COMPARED = (*MAIN, "sensitivity", "specificity", "ppv", "net_benefit", "utility")
_WITH_DIFFERENCES, _WITHOUT = ("auroc", "brier"), ("observed_expected", "slope")


def comparison_sentences(validation: Validation, sites: list[EvaluatedSite]) -> list[str]:
    """Give the difference in AUROC from each other model, and any that matter in the risks.

    It is that at the average site if there is a meta-analysis. Otherwise it is that at each of one
    or two `sites`, or of all the assessed patients together.
    """
    return [text for other in validation.compared[1:] for text in _beside(validation, other, sites)]


def _beside(validation: Validation, other: str, sites: list[EvaluatedSite]) -> list[str]:
    assert validation.side_by_side
    first, together = validation.compared[0], validation.side_by_side.comparisons[other]
    rows = " on the rows that both predict" if together.rows_left_out else ""
    if together.same_risks:
        what = "scores" if validation.is_score else "risks"
        return [f"The models {first} and {other} give the same {what}{rows}."]
    places = {_assessed(validation): together.difference["auroc"]}
    pooled = validation.differences_across[other].get("auroc")
    if pooled and pooled.value is not None:
        places, sites = {"at the average site": pooled.mean}, []
    elif len(sites) <= MOST_DESCRIBED:
        places = {at_site(validation, s): s.comparisons[other].difference["auroc"] for s in sites}
    gaps = [
        f"{inline(gap, 'auroc')} {place}{chance_note(gap)}"
        for place, gap in places.items()
        if gap.value is not None
    ]
    if not gaps:
        why = "is withheld" if HIDDEN in places.values() else "cannot be estimated"
        return [f"The difference in AUROC between {first} and {other}{rows} {why}."]
    text = f"The difference in AUROC ({first} minus {other}){rows} is {', and '.join(gaps)}"
    if all(gap.value == gap.lower == gap.upper == 0 for gap in places.values()):
        text = f"The models {first} and {other} have the same AUROC{rows} {' and '.join(places)}"
    elif pooled and pooled.prediction_lower is not None:
        text += f"; at a new site, expect {span(pooled.prediction, 'auroc')}"
    if sites and not any(site.evidence.counts.has_enough() for site in sites):
        return [f"{text}.", "There are too few events to say which is better."]
    # Sites with a small difference in Brier score also have a small variance, and would take most
    # of the weight in an average. All the patients together give a fairer figure.
    brier, same_order = together.difference["brier"], together.difference["auroc"].value == 0
    if brier.value is None or (len(validation.compared) > 2 and not same_order):
        return [f"{text}."]
    whose = " over all patients" if len(validation.assessed) > 1 else ""
    sentences = [
        f"{text}.",
        f"The difference in Brier score{whose} is {inline(brier, 'brier')}{chance_note(brier)}.",
    ]
    ratio = together.second.get("observed_expected")
    if same_order and ratio and ratio.value is not None:  # so only the calibration can differ
        value = inline(ratio, "observed_expected")
        sentences.append(f"For {other}, observed/expected{whose}{rows} is {value}.")
    return sentences


def _assessed(validation: Validation) -> str:
    """Name the assessed sites in a sentence, as in "at all 3 sites together"."""
    sites = validation.assessed
    if len(sites) == 1:
        return at_site(validation, sites[0])
    if sites[0].internal:
        return f"in the {len(sites):,} {validation.internal_kind}s together"
    if len(sites) == len(validation.sites):
        return f"at all {len(sites):,} sites together"
    return f"at the {len(sites):,} sites that are not {validation.internal_kind}s, together"


def update_sentences(validation: Validation) -> list[str]:
    """Say how far off the original risks were, and what recalibrating them has gained."""
    site, sentences = validation.overall or validation.sites[0], []
    if not (comparison := site.comparisons.get(validation.compared[1])):
        return []
    if (ratio := comparison.second.get("observed_expected")) and ratio.value is not None:
        before = inline(ratio, "observed_expected")
        sentences.append(
            f"Before the update, observed/expected {at_site(validation, site)} is {before}."
        )
    for key, name in (("log_loss", "log loss"), ("brier", "Brier score")):
        if (change := comparison.difference[key]) == HIDDEN:
            return sentences
        sentences.append(
            f"The update changes the {name} by {inline(change, key)}{chance_note(change)}."
        )
    sentences.append("A fall is a gain.")
    if not site.evidence.counts.has_enough():
        sentences.append("There are too few events to say whether it helps.")
    return sentences


def comparison_section(validation: Validation) -> Section | None:
    if not (models := validation.side_by_side):
        return None
    first, *others = validation.compared
    text = (
        f"Each difference is {first} minus {others[0] if len(others) == 1 else 'the other model'}, "
        "on the same rows and in the same bootstrap resamples of patients."
    )
    if not validation.is_score:
        text += " A positive difference in AUROC favours the first, as does a negative one in "
        text += "Brier score."
    if len(others) > 1 and validation.resamples:
        text += " No interval is adjusted for the number of comparisons."
    if validation.threshold is not None and not validation.is_score:
        text += (
            " Each model raises its own alarms, but every net benefit weighs false alarms by the "
            "threshold of the first."
        )
    if undrawn := [other for other in others if other not in models.curves]:
        text += (
            f" There are no curves of {listed(undrawn)}, since the rows that can be compared are "
            "too few, or their curves could reveal a small count."
        )
    if models.rounded:
        text += (
            " Exact results could reveal the outcomes of the few patients who lack a risk. A model "
            "that lacks some therefore has only rounded measures and no decision curve, and the "
            "ROC curves are rounded."
        )
    tables = _model_table(validation, models), _pooled_table(validation), _site_table(validation)
    shown = [table for table in tables if table]
    return Section("Comparison", [text], tables=shown, figures=_figures(validation, models))


def _model_table(validation: Validation, models: SideBySide) -> ReportTable:
    """Tabulate a few measures of each model, and their paired differences, in one row for each."""
    each, note = models.comparisons, ""
    firsts = [one.first for one in each.values()]
    keys = defined_keys(_WITH_DIFFERENCES + _WITHOUT, firsts)

    def row(name: str, measures: Measures, gaps: Measures | None) -> Row:
        cells: Row = [name]
        for key in keys:
            cells.append(cell(measures[key], key))
            if key in _WITH_DIFFERENCES:
                cells.append(Cell("–") if gaps is None else cell(gaps[key], key))
        return cells

    first = validation.compared[0]
    complete = {other: one for other, one in each.items() if not one.rows_left_out}
    rows = [row(first, one.first, None) for one in list(complete.values())[:1]]
    rows += [row(other, one.second, one.difference) for other, one in complete.items()]
    for other, one in each.items():
        if other not in complete:
            rows.append(row(f"{first}, on the rows of {other}", one.first, None))
            rows.append(row(other, one.second, one.difference))
            note = "A model that lacks risks for some rows is compared with the first on the rest."
    header = ["Model"]
    for key in keys:
        name = MEASURES[key].name
        header += [name, f"Difference in {name}"] if key in _WITH_DIFFERENCES else [name]
    return ReportTable("models", f"The models {_assessed(validation)}", header, rows, note)


def _pooled_table(validation: Validation) -> ReportTable | None:
    """Tabulate the meta-analysis of the differences from each other model, if there is one."""
    several = len(validation.compared) > 2
    rows: list[Row] = [
        [MEASURES[key].name, *[other] * several, *pooled_cells(pooled, key, AS_IT_IS.name)]
        for other, differences in validation.differences_across.items()
        for key, pooled in differences.items()
        if pooled.value is not None
    ]
    header = ["Difference in", *["Compared with"] * several, *POOLED_HEADER]
    caption = "Meta-analysis of the differences"
    return ReportTable("comparison_across_sites", caption, header, rows) if rows else None


def _site_table(validation: Validation) -> ReportTable:
    """Tabulate all the measures of the model and of each other at each site.

    A page shows only the AUROC, if there are many sites or several other models.
    """
    first, *others = validation.compared
    several = len(others) > 1

    def table(keys: Sequence[str] | None) -> ReportTable:
        def rows(site: EvaluatedSite) -> list[Row]:
            return [
                [
                    MEASURES[key].name,
                    *[other] * several,
                    *(cell(m[key], key) for m in (both.first, both.second, both.difference)),
                ]
                for other, both in site.comparisons.items()
                for key in defined_keys(_COMPARED, [both.difference])
                if keys is None or key in keys
            ]

        models = ["Compared with", first, "Other model"] if several else [first, *others]
        header = ["Measure", *models, "Difference"]
        return stacked(validation, "comparison", "The models at each site", header, rows)

    if not several and len(validation.shown) <= MOST_DESCRIBED:
        return table(None)
    brief, rest = table(_COMPARED[:1]), table(_COMPARED[1:])
    return replace(brief, rows=brief.rows + rest.rows)


def _figures(validation: Validation, models: SideBySide) -> list[Figure]:
    """Draw the ROC, calibration and decision curves of all the models, in one figure of each."""
    rows = "" if models.on_all_rows else ", on the rows that they all predict"
    figures = []
    for number, outcome in enumerate(validation.outcome.names[: MOST_FIGURES // 3], 1):
        curves = {model: each[outcome] for model, each in models.curves.items() if outcome in each}
        if not curves:
            continue
        whose = "the models" if validation.outcome.task == "binary" else f"the models for {outcome}"
        whose += f" {_assessed(validation)}"
        plots = {"roc": (f"ROC curves of {whose}{rows}.", partial(plot_roc, curves))}
        if not validation.is_score:
            points = "" if models.rounded else ", and points are groups of risk, mostly deciles"
            plots["calibration"] = (
                f"Calibration of {whose}{rows}. Lines are smooth curves with their 95% confidence "
                f"bands{points}.",
                partial(_plot_calibration, curves),
            )
        if any(each.decision for each in curves.values()):
            decisions = {model: each.decision for model, each in curves.items()}
            plots["decision"] = (
                f"Decision curves of {whose}{'' if models.rounded else rows}.",
                partial(plot_decisions, decisions, validation.threshold),
            )
        figures += [draw(f"models_{kind}_{number}", *plot) for kind, plot in plots.items()]
    return figures


def _plot_calibration(curves: Mapping[str, Curves], axes: "Axes") -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    side = 0.0
    for index, (model, each) in enumerate(curves.items()):
        assert each.calibration
        style, smooth = point_style(index), each.calibration.smooth
        if len(each.calibration.groups[0]):
            axes.plot(*each.calibration.groups, clip_on=False, **style)[0].set_linestyle("none")
        else:
            style = line_style(index)
        axes.plot([], [], label=label(model), **style)
        side = max(side, each.calibration.edges[-1], 1.05 * smooth.observed.max() if smooth else 0)
        if smooth:
            band = smooth.risk, smooth.lower, smooth.upper
            axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)
            axes.plot(smooth.risk, smooth.observed, **line_style(index))
    ends = 0, min(1, side)
    axes.set(xlabel="Predicted risk", ylabel="Observed proportion", xlim=ends, ylim=ends)
    axes.locator_params(**ROUND_TICKS)
    as_percent(axes.xaxis)
    as_percent(axes.yaxis)


def comparison_metrics(validation: Validation) -> dict[str, object]:
    """Return the keys of metrics.json that compare the model with others.

    Those at the top are for the first of the others. With several, `against` has them for each.
    """
    if not (models := validation.side_by_side):
        return {"comparisons": {}}
    each = {}
    for other, together in models.comparisons.items():
        found: dict[str, object] = {
            "comparisons": {s.name: _as_json(s.comparisons[other]) for s in validation.sites},
            "assessed_comparison": _as_json(together),
        }
        if validation.overall:
            found["overall_comparison"] = _as_json(validation.overall.comparisons[other])
            found["differences_across_sites"] = validation.differences_across[other]
        each[other] = found
    several = {"against": each} if len(each) > 1 else {}
    return {"models": validation.compared, **each[validation.compared[1]], **several}


def _as_json(comparison: Comparison) -> dict[str, object]:
    return {key: getattr(comparison, key) for key in ("first", "second", "difference")}

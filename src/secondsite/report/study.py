"""A study's page, and its table as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD
from secondsite.experiments.findings import Finding
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES, Measure
from secondsite.metrics.publishing import HIDDEN
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Cell, Figure, Page, ReportTable, Row, Section, closing_sections
from secondsite.report.words import with_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = {
    "auroc": MEASURES["auroc"],
    "utility": MEASURES["utility"],
    "observed_expected": Measure("O/E", 2),
    "slope": Measure("Slope", 2),
    "ece": Measure("ECE", 4),
    "latent_mse": Measure("Latent MSE", 4),
    "vital_mse": Measure("Vitals' MSE", 3),
    "forgetting": Measure("Forgetting", 3),
}
BRIEF = ("auroc", "utility", "observed_expected")
MOST_FOREST_PLOTS = 24
NOTE = (
    "Means over seeds, with 95% intervals that cover both seeds and patients. A row that starts "
    "with 'against' holds the paired differences from the first variant. O/E is observed over "
    "expected."
)
MEASURE_NOTES = {  # each is shown only if a study has that measure
    "vital_mse": "The vitals' MSE is of the next step, in real units, as a share of that of "
    "carrying the last value forward.",
    "latent_mse": "Each model has its own latent space, so a lower latent MSE need not be a better "
    "forecast: read it beside the vitals' MSE.",
    "forgetting": "Forgetting is the AUROC that a site lost after the model left it.",
}
METHODS_TEXT = [
    "A seed sets both the split and the training, and all variants share it. Within a seed, the "
    "orders of the sites are averaged, as are the models of the variant 'alone'. Patients are "
    "resampled alike for all variants. An interval's variance is that over resamples plus that "
    "between seeds, with Student's t. With one seed it covers patients alone.",
    "No interval is adjusted for the number of comparisons.",
]

Block = dict[str, dict[str, Finding]]  # by variant and measure

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def _note(findings: Sequence[Finding]) -> str:
    measures = {finding.measure for finding in findings}
    return " ".join([NOTE, *(text for key, text in MEASURE_NOTES.items() if key in measures)])


def _blocks(findings: Sequence[Finding]) -> dict[tuple[str, str], Block]:
    """Group the findings by scenario and by what was scored."""
    blocks: dict[tuple[str, str], Block] = {}
    for f in findings:
        blocks.setdefault((f.scenario, f.scored), {}).setdefault(f.variant, {})[f.measure] = f
    return blocks


def _title(scenario: str, scored: str) -> str:
    return f"{scored} ({scenario})" if scenario else scored


def _cell(estimate: Estimate, form: str) -> Cell:
    if estimate.value is None:
        return Cell(WITHHELD if estimate == HIDDEN else "undefined")
    return with_interval(estimate, form)


def _difference(finding: Finding | None) -> Cell:
    if finding is None or finding.difference is None:
        return Cell("–")
    if finding.change:
        return _cell(finding.change, "+z.1%")
    return _cell(finding.difference, f"+z.{COLUMNS[finding.measure].decimals + 1}f")


def _rows(block: Block, keys: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    for at, (variant, found) in enumerate(block.items()):
        forms = ("#.3g" if key == "latent_mse" else f"z.{COLUMNS[key].decimals}f" for key in keys)
        pairs = zip(keys, forms, strict=True)
        rows.append([variant, *(_cell(found[k].value, f) if k in found else "–" for k, f in pairs)])
        if at:
            rows.append(
                [f"against {next(iter(block))}", *(_difference(found.get(k)) for k in keys)]
            )
    return rows


def _keys(findings: Sequence[Finding], among: Sequence[str]) -> list[str]:
    defined = {finding.measure for finding in findings if finding.value.value is not None}
    return [key for key in among if key in defined]


def main_table(findings: Sequence[Finding], simulated: bool, *, brief: bool = False) -> ReportTable:
    """Return the table of variants. A `brief` one, for a terminal, has only the chief measures of
    each scenario's first block."""
    keys, rows, seen = _keys(findings, BRIEF if brief else list(COLUMNS)), [], set()
    for (scenario, scored), block in _blocks(findings).items():
        if not (brief and scenario in seen):
            for at, row in enumerate(_rows(block, keys)):
                rows.append(["" if at else _title(scenario, scored), *row])
        seen.add(scenario)
    header = ["Scored at", "Variant", *(COLUMNS[key].name for key in keys)]
    caption = "The variants on simulated data" if simulated else "The variants"
    return ReportTable("study", caption, header, rows, _note(findings))


def findings_frame(findings: Sequence[Finding], simulated: bool) -> pl.DataFrame:
    """Return the content of table.csv."""
    names = ("scenario", "scored", "variant", "measure")
    columns = [pl.Series(name, [getattr(f, name) for f in findings]) for name in names]
    for kind in ("value", "difference", "change"):
        for end in ("value", "lower", "upper"):
            heading = kind if end == "value" else end if kind == "value" else f"{kind}_{end}"
            numbers = [getattr(getattr(f, kind), end, None) for f in findings]
            columns.append(pl.Series(heading, numbers, pl.Float64))
    reasons = pl.Series([finding.value.reason for finding in findings], dtype=pl.String)
    return pl.DataFrame(columns).with_columns(reason=reasons, simulated=pl.lit(int(simulated)))


def study_page(
    title: str,
    findings: Sequence[Finding],
    settings: Mapping[str, Mapping[str, Any]],
    digests: Mapping[str, str],
    simulated: bool,
) -> Page:
    """Return the report: a summary, and then a table and a forest plot for each scored site."""
    summary, sections, seen = [], [], set()
    for at, ((scenario, scored), block) in enumerate(_blocks(findings).items()):
        here, name = (
            [f for found in block.values() for f in found.values()],
            _title(scenario, scored),
        )
        keys = _keys(here, list(COLUMNS))
        header = ["Variant", *(COLUMNS[key].name for key in keys)]
        table = ReportTable(f"study_{at + 1}", "Measures", header, _rows(block, keys), panel=4)
        figures = (
            [_forest(f"study_{at + 1}", block)] if len(block) > 1 and at < MOST_FOREST_PLOTS else []
        )
        sections.append(Section(f"At {name}", tables=[table], figures=figures))
        if scenario not in seen or scored.endswith(", external"):
            summary.append(_verdict(name, block, len(settings[scenario]["seeds"])))
        seen.add(scenario)
    flat = {
        _title(name, key): value for name, given in settings.items() for key, value in given.items()
    }
    sections.append(Section("Methods", [_note(findings), *METHODS_TEXT]))
    sections += closing_sections(flat, digests)
    return Page(title, [Section("Summary", summary), *sections], simulated)


def _verdict(name: str, block: Block, seeds: int) -> str:
    """Say in words which variants have a better or a worse AUROC than the first."""
    (first, reference), *others = ((variant, found["auroc"]) for variant, found in block.items())
    verdicts: dict[str, list[str]] = {"Better": [], "Worse": [], "The same": [], "Not decided": []}
    for variant, finding in others:
        gap = finding.difference or Estimate(None)
        decided = "Better" if (gap.value or 0) > 0 else "Worse"
        if gap.lower == gap.upper == 0:
            verdicts["The same"].append(variant)
        else:
            verdict = decided if gap.excludes(0) else "Not decided"
            verdicts[verdict].append(f"{variant}, {_difference(finding)}")
    text = f"At {name}, {first} has an AUROC of {_cell(reference.value, '.3f')}."
    text += "".join(f" {word}: {'; '.join(named)}." for word, named in verdicts.items() if named)
    if not reference.unseen:
        text += " No site was unseen, so this does not show how they do at a new site."
    if seeds == 1:
        text += " With one seed, the intervals leave out the variation between training runs."
    return text


def _forest(name: str, block: Block) -> Figure:
    first, *others = block

    def plot(axes: "Axes") -> None:
        axes.axvline(0, **GUIDE)
        for row, variant in enumerate(others):
            gap = block[variant]["auroc"].difference or Estimate(None)
            value, *ends = np.array([gap.value, gap.lower, gap.upper], float)
            axes.plot(ends, [row, row], color=COLOURS[0])
            axes.plot(value, row, "s", color=COLOURS[0])
        axes.set_yticks(range(len(others)), [label(variant, 22) for variant in others], fontsize=9)
        axes.set(ylim=(len(others) - 0.5, -0.5), xlabel="Difference in AUROC")
        axes.locator_params("x", nbins=4, steps=None)
        axes.tick_params(left=False)

    caption = f"Each variant's AUROC minus that of {first}, with its 95% interval."
    return draw(name, caption, plot, height=0.8 + 0.35 * len(others))


def markdown(table: ReportTable) -> bytes:
    def line(cells: list[str] | list[str | Cell]) -> str:
        return f"| {' | '.join(_for_markdown(str(cell)) for cell in cells)} |"

    lines = [line(table.header), "|---" * len(table.header) + "|", *map(line, table.rows)]
    parts = _for_markdown(table.caption), "\n".join(lines), _for_markdown(table.note)
    return ("\n\n".join(parts) + "\n").encode()


def _for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def latex(table: ReportTable) -> bytes:
    """Return the table as LaTeX, which needs the packages booktabs, longtable and array."""

    def cell(content: str | Cell) -> str:
        if isinstance(content, str) or not content.detail:
            return _for_latex(str(content))
        return rf"{_for_latex(content.text)}\newline{{\tiny {_for_latex(content.detail)}}}"

    def line(cells: list[str] | list[str | Cell]) -> str:
        return " & ".join(map(cell, cells)) + r" \\"

    width = rf"\dimexpr\linewidth/{len(table.header)}-2\tabcolsep\relax"
    lines = [
        r"% Needs \usepackage{array,booktabs,longtable}",
        r"{\scriptsize\setlength{\tabcolsep}{2pt}",
        rf"\begin{{longtable}}{{*{{{len(table.header)}}}{{>{{\raggedright\arraybackslash}}p{{{width}}}}}}}",
        rf"\caption{{{_for_latex(f'{table.caption}. {table.note}')}}} \\",
        *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
        r"\end{longtable}}",
    ]
    return ("\n".join(lines) + "\n").encode()


def _for_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(mark, mark) for mark in " ".join(text.split()))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)

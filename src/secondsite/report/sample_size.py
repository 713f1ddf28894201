"""Whether there were enough patients to develop the model, and to validate it."""

from collections.abc import Sequence
from dataclasses import dataclass

from secondsite.disclosure import WITHHELD, Count
from secondsite.metrics.sample_size import EXPLAINED, development_size, validation_size
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section
from secondsite.report.words import count_text, counted

NEEDED_FOR = {
    "auroc": "the AUROC",
    "observed_expected": "observed/expected",
    "slope": "the calibration slope",
}


@dataclass(frozen=True)
class Needed:
    """The patients that each measure needs for the precision wanted, and the measures that lack
    them.

    A measure whose interval is narrow enough already lacks none. Nor does the slope of a model that
    may be no better than chance, since the size that it needs then grows without limit.
    """

    patients: dict[str, int]
    lacking: list[str]

    @property
    def most(self) -> int:
        return max(self.patients[key] for key in self.lacking or self.patients)


def needed_at(validation: Validation, site: EvaluatedSite, outcome: int) -> Needed | None:
    """Return the sizes for one outcome, or None if its count of events is hidden or too small."""
    counts, measures = site.evidence.counts, site.evidence.measures
    events, auroc = counts.patients_with_event[outcome], measures[validation.key("auroc", outcome)]
    publishable = not counts.hides("patients_with_event", outcome)
    if not (publishable and 0 < events < counts.patients and auroc.value is not None):
        return None
    widths = {
        k: w for k, w in validation.precision.items() if k == "auroc" or not validation.is_score
    }
    sizes, lacking = validation_size(events / counts.patients, auroc.value, widths), []
    near_chance = auroc.lower is not None and not auroc.excludes(0.5)
    for key, size in sizes.items():
        found = measures[validation.key(key, outcome)]
        narrow = (
            found.lower is not None
            and found.upper is not None
            and found.upper - found.lower <= widths[key]
        )
        if counts.patients < size and not narrow and not (key == "slope" and near_chance):
            lacking.append(key)
    return Needed(sizes, lacking)


def sample_size_section(validation: Validation, development: Sequence[str]) -> Section:
    """Return the section, which starts with the paragraphs on the `development` data."""
    several, rows = validation.outcome.task != "binary", list[Row]()
    keys = ["auroc"] if validation.is_score else list(validation.precision)
    for site in dict.fromkeys([*validation.totals, *validation.shown]):
        for k, name in enumerate(validation.outcome.names):
            if needed := needed_at(validation, site, k):
                sizes = site.evidence.counts.patients, *(needed.patients[key] for key in keys)
                heading = f"{site.heading}: {name}" if several else site.heading
                rows.append([heading, *map(count_text, sizes)])
    text = (
        "The sizes that a validation needs follow Riley et al. (Stat Med 2021;40:4230), from each "
        "sample's own share of patients with the event and its AUROC. They assume that the risks "
        "are well calibrated, and that their logits are normal among those with the event and "
        "among those without it. A sample whose count of events is hidden gets none. A smaller "
        "sample also counts as large enough if its intervals are already as narrow as wanted."
    )
    if "slope" in keys:
        text += " The size for the slope grows without limit as the AUROC nears 0.5."
    if any(site.evidence.counts.rows > site.evidence.counts.patients for site in validation.sites):
        text += " The formulas take one row for each patient, so here they are only a guide."
    elif validation.horizon is not None:
        text += " The formulas assume complete follow-up, so here they are only a guide."
    header = ["Site", "Patients scored"]
    header += [f"Needed for {NEEDED_FOR[key]}, width {validation.precision[key]:g}" for key in keys]
    caption = "Patients needed for 95% confidence intervals of the widths wanted"
    table = ReportTable("sample_size", caption, header, rows, most_rows=MOST_SITE_ROWS)
    return Section("Sample size", [*development, text], tables=[table] if rows else [])


def development_sentences(
    patients: Count,
    events: Sequence[Count],
    coefficients: int,
    predictors: int,
    *,
    rounded: bool = False,
) -> tuple[list[str], list[str]]:
    """Return what Riley's criteria ask of the development data, and a limitation if it fell short.

    A model that has no `coefficients` is held to a regression with one for each predictor. The
    counts may have been `rounded` up.
    """
    if any(isinstance(count, str) and count != WITHHELD for count in (patients, *events)):
        return [], ["The development sample is very small, so the model may be overfitted."]
    if not isinstance(patients, int) or not (coefficients or predictors):
        return [], []
    rarer = [min(n, patients - n) for n in events if isinstance(n, int) and 0 < n < patients]
    if not rarer:
        return [], []
    needed = development_size(coefficients or predictors, min(rarer) / patients)
    what = f"its {counted(coefficients, 'coefficient')} beside the intercept"
    if not coefficients:
        what = f"even a regression on its {counted(predictors, 'predictor')}"
    text = (
        f"Riley's criteria (BMJ 2020;368:m441) ask for {needed:,} patients for {what}, if "
        f"Nagelkerke's R² is {EXPLAINED}, which is their cautious default."
    )
    small = (
        "The development sample is too small by Riley's criteria, with "
        f"{'at most ' * rounded}{patients:,} patients of the {needed:,} needed, so the model may "
        "be overfitted."
    )
    return [text], [small] if patients < needed else []

"""The plain sentences that open a report. Each is computed from the results."""

from dataclasses import dataclass

import numpy as np

from secondsite.errors import listed
from secondsite.evidence.bootstrap import Draws
from secondsite.evidence.decisions import DecisionCurve
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.subgroups import SMALLEST_COUNT
from secondsite.evidence.validation import EvaluatedSite, Validation
from secondsite.report.words import inline, percent

MIN_VALIDATION_EVENTS = 100  # with the event, and without it
MOST_TOLD_APART = 4  # beyond this many sites or outcomes, the sentences list names only


@dataclass(frozen=True)
class _Case:
    """One outcome at one site."""

    place: str
    ratio: Estimate
    slope: Estimate
    decision: DecisionCurve | None
    with_event: int
    without_event: int


def summary(validation: Validation) -> list[str]:
    """A paragraph each on ranking, calibration, decisions and sample size."""
    inside = [site for site in validation.sites if site.role == "internal test"]
    judged = [site for site in validation.sites if site not in inside] or inside
    cases = _cases(validation, judged)
    paragraphs = [
        _standing(validation, judged),
        _ranking(validation, inside if judged != inside else [], judged),
        _comparison(validation, judged),
        _calibration(cases),
        _decisions(cases),
        [*_size(cases), *["Brackets hold 95% intervals."] * bool(validation.resamples)],
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _cases(validation: Validation, sites: list[EvaluatedSite]) -> list[_Case]:
    cases = []
    for site in sites:
        evidence, several = site.evidence, validation.outcome.task != "binary"
        for k, name in enumerate(validation.outcome.names):
            suffix, curves = f"_{name}" * several, evidence.curves.get(name)
            cases.append(
                _Case(
                    f"for {name} " * several + _at(validation, site),
                    evidence.measures[f"observed_expected{suffix}"],
                    evidence.measures[f"slope{suffix}"],
                    curves.decision if curves else None,
                    evidence.counts.patients_with_event[k],
                    evidence.counts.patients_without_event[k],
                )
            )
    return cases


def _at(validation: Validation, site: EvaluatedSite) -> str:
    return "in these data" if [s.name for s in validation.sites] == ["all"] else f"at {site.name}"


def _standing(validation: Validation, judged: list[EvaluatedSite]) -> list[str]:
    if adapted := [site.name for site in judged if site.role == "recalibrated here"]:
        return [
            f"The model was recalibrated on patients of {listed(adapted)}, so that site no longer "
            "counts as external. The results are for its other patients."
        ]
    if all(site.role == "internal test" for site in validation.sites):
        return ["No external site was scored, so nothing here shows how the model travels."]
    return []


def _ranking(
    validation: Validation, inside: list[EvaluatedSite], judged: list[EvaluatedSite]
) -> list[str]:
    measure = "AUROC" if validation.outcome.task == "binary" else "mean AUROC"
    home = [site for site in inside if site.evidence.measures["auroc"].value is not None]
    scored = [site for site in judged if site.evidence.measures["auroc"].value is not None]
    sentences = [
        f"Ranking cannot be judged {_at(validation, site)}: "
        f"{site.evidence.measures['auroc'].reason}."
        for site in inside + judged
        if site not in home + scored
    ][:MOST_TOLD_APART]
    if len({site.evidence.counts.occurring for site in home + scored}) > 1:
        sentences.append("Some outcomes do not occur at every site, so the means are not alike.")
    if len(scored) > MOST_TOLD_APART:
        ordered = sorted(scored, key=lambda site: site.evidence.measures["auroc"].value or 0)
        sentences.append(f"Of {len(scored)} sites, these two rank worst and best.")
        scored = [ordered[0], ordered[-1]]
    if home:
        reference = Draws(np.mean([site.evidence.draws["auroc"].values for site in home], axis=0))
        where = f"at {home[0].name}" if len(home) == 1 else f"of {len(home)} sites, on average"
        sentences.append(
            f"In the internal test {where}, the {measure} is "
            f"{inline(reference.estimate(), 'auroc')}."
        )
    for site in scored:
        own, at = inline(site.evidence.measures["auroc"], "auroc"), _at(validation, site)
        if not home:
            sentences.append(f"The {measure} {at} is {own}.")
        else:
            change = (site.evidence.draws["auroc"] - reference).estimate()
            way = "fell" if (change.value or 0) < 0 else "rose"
            sentences.append(
                f"At {site.name} it {way} to {own}, a change of "
                f"{inline(change, 'auroc')}{_doubt(change)}."
            )
        if (hour := site.evidence.measures.get("auroc_hour_alone")) and hour.value is not None:
            sentences.append(f"The hour of the stay alone gives {hour.value:.3f} there.")
    return sentences


def _doubt(difference: Estimate) -> str:
    return (
        ""
        if (difference.upper or 0) - (difference.lower or 0) < 1e-6 or difference.excludes(0)
        else ", which may be chance"
    )


def _comparison(validation: Validation, judged: list[EvaluatedSite]) -> list[str]:
    first, second = validation.compared
    sentences = []
    for site in judged[:MOST_TOLD_APART]:
        if comparison := validation.comparisons.get(site.name):
            gap, brier = comparison.difference["auroc"], comparison.difference["brier"]
            if gap.value is not None:
                sentences.append(
                    f"{first} minus {second}, {_at(validation, site)}: AUROC {inline(gap, 'auroc')}"
                    f"{_doubt(gap)}; Brier score {inline(brier, 'brier')}{_doubt(brier)}."
                )
    return sentences


def _side(estimate: Estimate) -> int:
    """−1 or 1 if the interval lies under or over 1, and 0 if it does not."""
    return int(np.sign((estimate.value or 0) - 1)) * estimate.excludes(1)


def _calibration(cases: list[_Case]) -> list[str]:
    cases = [case for case in cases if case.ratio.value is not None]
    if any(case.ratio.lower is None for case in cases):  # with no interval there is no verdict
        return [
            f"There were {inline(case.ratio, 'observed_expected')} events for each one "
            f"predicted {case.place}."
            for case in cases[:MOST_TOLD_APART]
        ]
    if len(cases) > MOST_TOLD_APART:
        sides = {-1: "Risks run high", 1: "Risks run low", 0: "They are not clearly high or low"}
        places = {side: [c.place for c in cases if _side(c.ratio) == side] for side in sides}
        return [f"{words} {listed(places[side])}." for side, words in sides.items() if places[side]]
    sentences = []
    for case in cases:
        verdict = {-1: "run high", 1: "run low", 0: "are not clearly high or low"}[
            _side(case.ratio)
        ]
        sentences.append(
            f"Risks {verdict} {case.place}: there were {inline(case.ratio, 'observed_expected')} "
            "events for each one predicted."
        )
        if side := _side(case.slope):
            fault = "too extreme" if side < 0 else "too close together"
            if (case.slope.value or 0) < 0 and case.slope.excludes(0):
                fault = "the wrong way round (is the right label the event?)"
            sentences.append(f"They are {fault}, with a slope of {inline(case.slope, 'slope')}.")
    return sentences


def _decisions(cases: list[_Case]) -> list[str]:
    curves = {case.place: case.decision for case in cases if case.decision}
    goal = "both alarming for all and for none"
    if len(curves) > MOST_TOLD_APART:
        if any(curve.band is None for curve in curves.values()):
            return []
        useless = [place for place, curve in curves.items() if not curve.clearly_useful]
        if not useless:
            return [f"In every case, the model clearly beats {goal} at some thresholds."]
        return [f"At no threshold does the model clearly beat {goal} {listed(useless)}."]
    sentences = []
    for place, curve in curves.items():
        if not curve.useful:
            sentences.append(f"At no threshold does the model beat {goal} {place}.")
            continue
        sure = f", and clearly so {_span(curve.clearly_useful)}" if curve.clearly_useful else ""
        sure = sure or ", but never clearly" * (curve.band is not None)
        sentences.append(
            f"{place[0].upper()}{place[1:]}, the model beats {goal} at thresholds "
            f"{_span(curve.useful)}{sure}."
        )
    return sentences


def _span(thresholds: tuple[float, float]) -> str:
    low, high = map(percent, thresholds)
    return f"from {low} to {high}" if low != high else f"near {low}"


def _size(cases: list[_Case]) -> list[str]:
    small = [
        case for case in cases if min(case.with_event, case.without_event) < MIN_VALIDATION_EVENTS
    ]
    wanted = f"at least {MIN_VALIDATION_EVENTS} patients with the event and as many without"
    if not small:
        return [
            f"The sample is large enough to tell: it has {wanted}"
            + ", everywhere" * (len(cases) > 1)
            + "."
        ]
    if len(small) > MOST_TOLD_APART:
        return [
            f"The sample is too small to tell {listed(c.place for c in small)}. It takes {wanted}."
        ]
    sentences = []
    for case in small:
        count = min(case.with_event, case.without_event)
        many = f"fewer than {SMALLEST_COUNT}" if 0 < count < SMALLEST_COUNT else str(count)
        kind = "with" if count == case.with_event else "without"
        sentences.append(
            f"The sample {case.place} is too small to tell: {many} patients {kind} the event."
        )
    return [*sentences, f"It takes {wanted}."]

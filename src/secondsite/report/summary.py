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

MIN_VALIDATION_EVENTS = 100  # patients with the event, and as many without it
MOST_DESCRIBED = 4  # beyond this many sites or outcomes, the sentences list names only
# By the side of 1 on which the interval of observed/expected lies.
_VERDICTS = {-1: "too high", 1: "too low", 0: "not clearly too high or too low"}


@dataclass(frozen=True)
class _Case:
    """The results for one outcome at one site. `place` names both, as in "for AMD at north"."""

    place: str
    ratio: Estimate
    slope: Estimate
    decision: DecisionCurve | None
    with_event: int
    without_event: int


def summary(validation: Validation) -> list[str]:
    """Return paragraphs on discrimination, calibration, net benefit and sample size.

    They describe the sites that are not internal tests, or the internal tests if there is no other
    site.
    """
    internal = [site for site in validation.sites if site.role == "internal test"]
    assessed = [site for site in validation.sites if site not in internal] or internal
    cases = _cases(validation, assessed)
    paragraphs = [
        _external_status(validation, assessed),
        _discrimination(validation, internal if assessed != internal else [], assessed),
        _comparison(validation, assessed),
        _calibration(cases),
        _decisions(cases),
        _sample_size(cases),
    ]
    if validation.resamples:
        paragraphs[-1].append("Ranges in brackets are 95% confidence intervals.")
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _cases(validation: Validation, sites: list[EvaluatedSite]) -> list[_Case]:
    cases = []
    for site in sites:
        evidence, several = site.evidence, validation.outcome.task != "binary"
        for k, name in enumerate(validation.outcome.names):
            suffix, curves = f"_{name}" if several else "", evidence.curves.get(name)
            at = _at(validation, site)
            cases.append(
                _Case(
                    f"for {name} {at}" if several else at,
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


def _external_status(validation: Validation, assessed: list[EvaluatedSite]) -> list[str]:
    """Warn if the results are not those of an external validation."""
    if adapted := [site.name for site in assessed if site.role == "recalibrated here"]:
        return [
            f"The model was recalibrated on patients of {listed(adapted)}, so that site no longer "
            "counts as external. The results are for its other patients."
        ]
    if all(site.role == "internal test" for site in validation.sites):
        return [
            "No external site was scored, so this report does not show how the model performs "
            "at other sites."
        ]
    return []


def _discrimination(
    validation: Validation, internal: list[EvaluatedSite], assessed: list[EvaluatedSite]
) -> list[str]:
    """Give each assessed site's AUROC, and its change from the internal test if there is one."""
    measure = "AUROC" if validation.outcome.task == "binary" else "mean AUROC"
    baseline = [site for site in internal if site.evidence.measures["auroc"].value is not None]
    scored = [site for site in assessed if site.evidence.measures["auroc"].value is not None]
    sentences = [
        f"Discrimination cannot be assessed {_at(validation, site)}, because "
        f"{site.evidence.measures['auroc'].reason}."
        for site in internal + assessed
        if site not in baseline + scored
    ][:MOST_DESCRIBED]
    if len({site.evidence.counts.occurring for site in baseline + scored}) > 1:
        sentences.append(
            "Some outcomes do not occur at every site, so the means are not comparable."
        )
    if len(scored) > MOST_DESCRIBED:
        ordered = sorted(scored, key=lambda site: site.evidence.measures["auroc"].value or 0)
        sentences.append(
            f"Of {len(scored)} sites, the next two have the lowest and highest {measure}."
        )
        scored = [ordered[0], ordered[-1]]
    if baseline:
        reference = Draws(
            np.mean([site.evidence.draws["auroc"].values for site in baseline], axis=0)
        )
        where = (
            f"at {baseline[0].name}"
            if len(baseline) == 1
            else f"of {len(baseline)} sites, on average"
        )
        sentences.append(
            f"In the internal test {where}, the {measure} is "
            f"{inline(reference.estimate(), 'auroc')}."
        )
    for site in scored:
        own, at = inline(site.evidence.measures["auroc"], "auroc"), _at(validation, site)
        if not baseline:
            sentences.append(f"The {measure} {at} is {own}.")
        else:
            change = (site.evidence.draws["auroc"] - reference).estimate()
            way = "fell" if (change.value or 0) < 0 else "rose"
            sentences.append(
                f"At {site.name} it {way} to {own}, a change of "
                f"{inline(change, 'auroc')}{_chance_note(change)}."
            )
        if (hour := site.evidence.measures.get("auroc_hour_alone")) and hour.value is not None:
            sentences.append(
                f"For comparison, the hour of the stay alone has an AUROC of "
                f"{hour.value:.3f} there."
            )
    return sentences


def _chance_note(difference: Estimate) -> str:
    """Return a caution if a difference has an interval that includes 0, and otherwise ""."""
    return (
        ""
        if (difference.upper or 0) - (difference.lower or 0) < 1e-6 or difference.excludes(0)
        else ", which may be due to chance"
    )


def _comparison(validation: Validation, assessed: list[EvaluatedSite]) -> list[str]:
    """Give the differences in AUROC and Brier score between two models."""
    first, second = validation.compared
    sentences = []
    for site in assessed[:MOST_DESCRIBED]:
        if comparison := validation.comparisons.get(site.name):
            gap, brier = comparison.difference["auroc"], comparison.difference["brier"]
            if gap.value is not None:
                sentences.append(
                    f"The difference in AUROC {_at(validation, site)} ({first} minus {second}) is "
                    f"{inline(gap, 'auroc')}{_chance_note(gap)}. The difference in Brier score is "
                    f"{inline(brier, 'brier')}{_chance_note(brier)}."
                )
    return sentences


def _direction(estimate: Estimate) -> int:
    """Return −1 if the interval lies below 1, 1 if it lies above 1, and otherwise 0."""
    return int(np.sign((estimate.value or 0) - 1)) * estimate.excludes(1)


def _calibration(cases: list[_Case]) -> list[str]:
    """Say whether the risks are too high or too low, and too extreme or too moderate."""
    cases = [case for case in cases if case.ratio.value is not None]
    if any(case.ratio.lower is None for case in cases):  # with no interval there is no verdict
        return [
            f"The ratio of observed to expected events {case.place} is "
            f"{inline(case.ratio, 'observed_expected')}."
            for case in cases[:MOST_DESCRIBED]
        ]
    if len(cases) > MOST_DESCRIBED:
        places = {
            side: [c.place for c in cases if _direction(c.ratio) == side] for side in _VERDICTS
        }
        return [
            f"Predicted risks are {words} {listed(places[side])}."
            for side, words in _VERDICTS.items()
            if places[side]
        ]
    sentences = []
    for case in cases:
        verdict = _VERDICTS[_direction(case.ratio)]
        sentences.append(
            f"Predicted risks are {verdict} {case.place}: the ratio of observed to expected events "
            f"is {inline(case.ratio, 'observed_expected')}."
        )
        if side := _direction(case.slope):
            fault = "too extreme" if side < 0 else "too moderate"
            if (case.slope.value or 0) < 0 and case.slope.excludes(0):
                fault = "reversed (check which label is the event)"
            sentences.append(
                f"They are {fault}, with a calibration slope of {inline(case.slope, 'slope')}."
            )
    return sentences


def _decisions(cases: list[_Case]) -> list[str]:
    """Say at which thresholds the model has a higher net benefit than the default strategies."""
    curves = {case.place: case.decision for case in cases if case.decision}
    goal = "the default strategies (an alarm for all, or for none)"
    if len(curves) > MOST_DESCRIBED:
        if any(curve.band is None for curve in curves.values()):
            return []
        useless = [place for place, curve in curves.items() if not curve.clearly_useful]
        if not useless:
            return [
                f"In every case, there are thresholds at which the model has a clearly higher net "
                f"benefit than {goal}."
            ]
        return [
            f"At no threshold does the model have a clearly higher net benefit than {goal} "
            f"{listed(useless)}."
        ]
    sentences = []
    for place, curve in curves.items():
        if not curve.useful:
            sentences.append(
                f"At no threshold does the model have a higher net benefit than {goal} {place}."
            )
            continue
        sentences.append(
            f"{place[0].upper()}{place[1:]}, the model has a higher net benefit than {goal} at "
            f"thresholds {_span(curve.useful)}."
        )
        if curve.clearly_useful:
            sentences.append(
                f"The confidence interval confirms this {_span(curve.clearly_useful)}."
            )
        elif curve.band is not None:
            sentences.append("This advantage may be due to chance at every threshold.")
    return sentences


def _span(thresholds: tuple[float, float]) -> str:
    low, high = map(percent, thresholds)
    return f"from {low} to {high}" if low != high else f"near {low}"


def _sample_size(cases: list[_Case]) -> list[str]:
    """Say whether there are enough patients with and without the event."""
    small = [
        case for case in cases if min(case.with_event, case.without_event) < MIN_VALIDATION_EVENTS
    ]
    wanted = f"at least {MIN_VALIDATION_EVENTS} patients with the event and as many without it"
    advice = f"A validation needs {wanted}."
    if not small:
        which = "Each sample" if len(cases) > 1 else "The sample"
        return [f"{which} is large enough for a validation, with {wanted}."]
    if len(small) > MOST_DESCRIBED:
        places = listed(case.place for case in small)
        return [f"The sample is too small for firm conclusions {places}.", advice]
    sentences = []
    for case in small:
        count = min(case.with_event, case.without_event)
        many = f"fewer than {SMALLEST_COUNT}" if 0 < count < SMALLEST_COUNT else str(count)
        kind = "with" if count == case.with_event else "without"
        sentences.append(
            f"The sample {case.place} is too small for firm conclusions: it has {many} "
            f"patients {kind} the event."
        )
    return [*sentences, advice]

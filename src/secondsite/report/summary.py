"""The first screen of a report: a verdict, the results behind it, and what undermines them.

Each sentence is computed from the results.
"""

from dataclasses import dataclass

import numpy as np

from secondsite.errors import listed
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, Draws
from secondsite.metrics.decisions import DecisionCurve
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import mean_where_defined
from secondsite.metrics.meta_analysis import FEWEST_SITES, Pooled
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.across import (
    FAULTS,
    MOST_NAMED,
    NEAR_ENOUGH,
    across_limitations,
    answer,
    fault,
    general_faults,
    no_answer,
    outliers,
    overview,
    predicted,
)
from secondsite.report.comparison import comparison_sentences, update_sentences
from secondsite.report.follow_up import follow_up_sentence
from secondsite.report.page import Section, Supplement
from secondsite.report.sample_size import NEEDED_FOR, Needed, needed_at
from secondsite.report.subgroups import subgroup_cautions
from secondsite.report.words import MOST_DESCRIBED, at_site, chance_note, inline, joined, percent
from secondsite.sites.predictions.table import REJECTED

# By the side of 1 on which the interval of observed/expected lies.
_VERDICTS = {-1: "too high", 1: "too low", 0: "not clearly too high or too low"}
_DO_NOT_USE = "Do not use the model on this evidence"
_NO_CALIBRATION = (
    "A score orders patients but gives no risks, so its calibration and its net benefit cannot be "
    "judged. That needs a formula that turns its points into risks."
)


@dataclass(frozen=True)
class _Case:
    """The results for one outcome at one site. `place` names both, as in "for AMD at north"."""

    place: str
    ratio: Estimate
    slope: Estimate
    decision: DecisionCurve | None
    with_event: int
    without_event: int
    hidden: bool  # whether those two counts are, so that they only say if there are enough
    enough: bool  # whether there are enough events for a verdict
    shortfall: int  # with too few, −1 or 1 if that is because the risks are far too high or low
    needed: Needed | None
    ends_early: bool  # whether it lacks patients at the horizon, rather than events


def summary_section(validation: Validation, added: Supplement) -> Section:
    """Return the summary, with what the command has `added`.

    It describes the sites that are not internal tests, or the internal tests if there is no other
    site. One or two sites are described one by one, and more are summed up.
    """
    limitations = [*_rejected(validation), *added.limitations, *_withheld(validation)]
    if validation.cross_fitted:
        text = [*added.opening, *_recalibrated(validation), " ".join(update_sentences(validation))]
        return Section("Summary", [*added.cautions, *filter(None, text)], limitations=limitations)
    assessed, together = validation.assessed, validation.assessed_together
    many = len(assessed) >= FEWEST_SITES
    described = [together] if many and together else assessed
    drawn = [site for site in validation.shown if site.internal == assessed[0].internal]
    cases = _cases(validation, described)
    if many:
        results = [*general_faults(validation), *outliers(validation)]
        results = results if predicted(validation) else [*overview(validation), *results]
    else:
        results = [*_discrimination(validation), *_calibration(cases)]
    if validation.is_score:
        results.append(_NO_CALIBRATION)
    curves = cases if any(case.decision for case in cases) else _cases(validation, drawn)
    paragraphs = [
        [*added.opening, *follow_up_sentence(validation)],
        results,
        comparison_sentences(validation, described),
        _decisions(curves),
    ]
    verdict = [*added.cautions, *_apparent(validation), *_verdict(validation)]
    verdict += [*answer(validation), *no_answer(validation)]
    return Section(
        "Summary",
        [" ".join(sentences) for sentences in paragraphs if sentences],
        verdict=" ".join(verdict),
        limitations=[
            *across_limitations(validation),
            *subgroup_cautions(validation),
            *_too_small(cases, validation.limit),
            *limitations,
        ],
    )


def _rejected(validation: Validation) -> list[str]:
    if not (sites := [site for site, _ in validation.rejected]):
        return []
    where = listed(dict.fromkeys(sites))
    return [
        f"The model gave no risk to {len(sites):,} photograph(s) of {where}, since they are "
        f"{REJECTED}. These results hold only for those that it accepts."
    ]


def _apparent(validation: Validation) -> list[str]:
    if not (names := [site.name for site in validation.sites if site.role == "apparent"]):
        return []
    return [
        f"The results at {listed(names)} are apparent, and no validation: they include patients "
        "that the model was fitted to, which flatters it."
    ]


def _verdict(validation: Validation) -> list[str]:
    """Say whether the model can be used at a new site, or else at the sites that were scored."""
    assessed = validation.assessed
    if assessed[0].internal:
        sentences = [
            "No external site was scored, so this report does not show whether the model can be "
            "used at another site."
        ]
        if len(validation.sites) >= FEWEST_SITES and assessed[0].role == "internal test":
            sentences.append("The command crossvalidate does, by leaving out each site in turn.")
        return sentences
    if adapted := _recalibrated(validation):
        return adapted
    if validation.resamples < FEWEST_RESAMPLES:
        return ["Without confidence intervals, there is no verdict on using the model."]
    outcomes = range(0 if validation.is_score else len(validation.outcome.names))
    keys = [validation.key(measure, k) for k in outcomes for measure in FAULTS]
    judged = [site for site in assessed if site.evidence.counts.has_enough()]
    if found := predicted(validation):
        return [_at_a_new_site(validation, found["auroc"], judged, keys)]
    together = validation.assessed_together
    if len(assessed) >= FEWEST_SITES and together and together.evidence.counts.has_enough():
        judged = [together]
    if not (judged := [s for s in judged if s.evidence.measures["auroc"].lower is not None]):
        early = validation.ending_early
        lack = "followed until the horizon" if early else "with the event, or without it,"
        return [f"There are too few patients {lack} to say whether the model can be used."]
    if failed := [site for site in judged if not _ranks(site.evidence.measures["auroc"])]:
        where = listed(at_site(validation, site) for site in failed)
        return [f"{_DO_NOT_USE}: {where} it may rank patients no better than chance."]
    where = joined([at_site(validation, site) for site in judged[:MOST_NAMED]])
    each = [site.evidence.measures[key] for site in judged for key in keys]
    risks = _on_the_risks(each, each, "on more patients")
    return [f"The model ranks patients better than chance {where}{risks}."]


def _at_a_new_site(
    validation: Validation, auroc: Pooled, sites: list[EvaluatedSite], keys: list[str]
) -> str:
    """Give the verdict from the meta-analyses of the AUROC and of the measures in `keys`."""
    if _ranks(auroc.prediction):
        each = [validation.across[key] for key in keys]
        risks = _on_the_risks([p.mean for p in each], [p.prediction for p in each], "there")
        return f"The model can be expected to rank a new site's patients better than chance{risks}."
    doubt = "it may rank a new site's patients no better than chance"
    clear = sum(_ranks(site.evidence.measures["auroc"]) for site in sites)
    if _ranks(auroc.mean) or 2 * clear > len(sites):
        return f"Validate the model locally before any use, since {doubt}."
    return f"{_DO_NOT_USE}: {doubt}."


def _on_the_risks(means: list[Estimate], ranges: list[Estimate], where: str) -> str:
    """End a verdict with what the measures of calibration say, if there are any."""
    low, high = NEAR_ENOUGH
    if not means:
        return ""
    if any(mean.excludes(1) and not low <= (mean.value or 0) <= high for mean in means):
        return ", but its risks need recalibrating before use"
    if all(_within(estimate, low, high) for estimate in ranges):
        if any(mean.excludes(1) for mean in means):
            return ", and its risks are a little off, so recalibrating would gain a little"
        return ", and its risks need no recalibrating"
    return f", but its risks need checking {where} before use"


def _ranks(auroc: Estimate) -> bool:
    """Tell whether an AUROC is clearly better than chance."""
    return _within(auroc, 0.5, 1)


def _within(estimate: Estimate, low: float, high: float) -> bool:
    """Tell whether the estimate has an interval, and all of it lies above `low` up to `high`."""
    lower, upper = estimate.lower, estimate.upper
    return lower is not None and upper is not None and low < lower and upper <= high


def performance_sentences(validation: Validation) -> list[str]:
    """Return the paragraph on many sites that opens the section on performance."""
    if len(validation.assessed) < FEWEST_SITES or validation.cross_fitted:
        return []
    sentences = [*overview(validation), *_baseline(validation)[1]]
    return [" ".join(sentences)] if sentences else []


def _withheld(validation: Validation) -> list[str]:
    """Say why results are missing, if a site that the report shows has a hidden count."""
    if not (names := [s.name for s in validation.shown if s.evidence.counts.hides_events]):
        return []
    where = (
        at_site(validation, validation.shown[0])
        if len(validation.sites) == 1
        else f"at {listed(names)}"
    )
    return [
        f"Some results {where} are rounded or withheld, since they could reveal a count of under "
        f"{validation.limit} patients. Outside a consortium, min_cell_count can be lowered."
    ]


def _cases(validation: Validation, sites: list[EvaluatedSite]) -> list[_Case]:
    cases = []
    for site in sites:
        evidence, at = site.evidence, at_site(validation, site)
        for k, name in enumerate(validation.outcome.names):
            curves, enough = evidence.curves.get(name), evidence.counts.has_enough(k)
            cases.append(
                _Case(
                    at if validation.outcome.task == "binary" else f"for {name} {at}",
                    validation.ratio_at(site, k)
                    if site in validation.sites
                    else evidence.measures[validation.key("observed_expected", k)],
                    evidence.measures[validation.key("slope", k)],
                    curves.decision if curves and enough else None,
                    evidence.counts.patients_with_event[k],
                    evidence.counts.patients_without_event[k],
                    evidence.counts.hides("patients_with_event", k),
                    enough,
                    evidence.counts.shortfall(k),
                    needed_at(validation, site, k),
                    site in validation.ending_early,
                )
            )
    return cases


def _recalibrated(validation: Validation) -> list[str]:
    """Warn of the sites that no longer give an external validation."""
    if not (adapted := [s.name for s in validation.sites if s.role == "recalibrated here"]):
        return []
    return [
        f"The model was recalibrated on patients of {listed(adapted)}, "
        f"{'so that site does not count' if len(adapted) == 1 else 'which do not count'} "
        "as external. Each scored patient was left out of the update that gives their risk."
    ]


def _internal_tests(validation: Validation) -> list[EvaluatedSite]:
    """Return the internal tests with which other sites are compared."""
    found = [site for site in validation.sites if site.internal and site.role != "apparent"]
    return [] if validation.assessed[0].internal else found


def _baseline(validation: Validation) -> tuple[Draws | None, list[str]]:
    """Return the AUROC of the internal tests, if they have one, and a sentence that gives it."""
    measure = "AUROC" if validation.outcome.task == "binary" else "mean AUROC"
    internal = _internal_tests(validation)
    joint = [site for site in validation.together if site.internal and internal]
    sites = [s for s in joint or internal if s.evidence.measures["auroc"].value is not None]
    if not sites:
        return None, []
    sites = [site for site in sites if site.evidence.counts.has_enough()] or sites[:1]
    draws = mean_where_defined([site.evidence.draws["auroc"] for site in sites])
    value = inline(draws.estimate(), "auroc")
    tested = validation.internal_kind == "internal test"
    how = "the internal test" if tested else "cross-validation"
    where = f"{how} at {sites[0].name}"
    if len(sites) > 1:
        some = f"{len(sites)} of the " * (len(sites) < len(internal))
        where = f"{how}{'s of' if tested else ' at'} {some}{len(internal)} sites, on average"
    return draws, [f"In {where}, the {measure} is {value}."]


def _discrimination(validation: Validation) -> list[str]:
    """Give each assessed site's AUROC, and its change from the internal test if there is one."""
    measure = "AUROC" if validation.outcome.task == "binary" else "mean AUROC"
    assessed, internal = validation.assessed, _internal_tests(validation)
    described = assessed + (internal if len(internal) <= MOST_DESCRIBED else [])
    scored = [site for site in described if site.evidence.measures["auroc"].value is not None]
    sentences = [
        f"Discrimination cannot be assessed {at_site(validation, site)}, because "
        f"{site.evidence.measures['auroc'].reason}."
        for site in described
        if site not in scored and site.evidence.measures["auroc"] != HIDDEN
    ]
    if len({site.evidence.counts.occurring for site in scored}) > 1:
        sentences.append(
            "Some outcomes do not occur at every site, so the means are not comparable."
        )
    reference, baseline = _baseline(validation)
    sentences += baseline
    for site in (site for site in assessed if site in scored):
        auroc, at = inline(site.evidence.measures["auroc"], "auroc"), at_site(validation, site)
        if not reference or reference.unreliable or site.evidence.draws["auroc"].unreliable:
            sentences.append(f"The {measure} {at} is {auroc}.")
        else:
            change = (site.evidence.draws["auroc"] - reference).estimate()
            way = "fell" if (change.value or 0) < 0 else "rose"
            sentences.append(
                f"At {site.name} it {way} to {auroc}, a change of "
                f"{inline(change, 'auroc')}{chance_note(change)}."
            )
        if (hour := site.evidence.measures.get("auroc_hour_alone")) and hour.value is not None:
            sentences.append(
                f"For comparison, the hour of the stay alone has an AUROC of "
                f"{hour.value:.3f} there."
            )
    return sentences


def _direction(estimate: Estimate) -> int:
    """Return −1 if the interval lies below 1, 1 if it lies above 1, and otherwise 0."""
    return int(np.sign((estimate.value or 0) - 1)) * estimate.excludes(1)


def _calibration(cases: list[_Case]) -> list[str]:
    """Say whether the risks are too high or too low, and too extreme or too moderate."""
    cases = [case for case in cases if case.ratio.value is not None]
    judged = [
        case
        for case in cases
        if (case.enough or case.shortfall or case.ends_early) and case.ratio.lower is not None
    ]
    if len(cases) > MOST_DESCRIBED and judged:
        places = {w: [c for c in judged if _direction(c.ratio) == s] for s, w in _VERDICTS.items()}
        for side, words in zip((-1, 1), FAULTS["slope"], strict=True):
            off = [case for case in judged if _direction(case.slope) == side]
            places[f"{words}, by their calibration slope,"] = off
        return [
            f"Predicted risks are {words} {listed(case.place for case in alike)}."
            for words, alike in places.items()
            if alike
        ]
    sentences = []
    for case in cases[:MOST_DESCRIBED]:
        ratio, slope = inline(case.ratio, "observed_expected"), inline(case.slope, "slope")
        if case not in judged:
            sentences.append(f"The ratio of observed to expected events {case.place} is {ratio}.")
            if not (case.enough or case.ends_early):
                sentences.append("There are too few events for a verdict on calibration.")
            elif case.slope.value is not None:
                sentences.append(f"The calibration slope is {slope}.")
            continue
        sentences.append(
            f"Predicted risks are {_VERDICTS[_direction(case.ratio)]} {case.place}: the ratio of "
            f"observed to expected events is {ratio}."
        )
        if wrong := fault("slope", case.slope):
            sentences.append(f"They are {wrong}, with a calibration slope of {slope}.")
    return sentences


def _decisions(cases: list[_Case]) -> list[str]:
    """Say at which thresholds the model has a higher net benefit than the default strategies."""
    curves = {case.place: case.decision for case in cases if case.decision}
    goal = "an alarm for all or for none"
    if len(curves) > MOST_DESCRIBED:
        if any(curve.band is None for curve in curves.values()):
            return []
        useless = [place for place, curve in curves.items() if not curve.clearly_useful]
        if not useless:
            return [
                "Wherever there are enough events to judge, there are thresholds at which the "
                f"model has a clearly higher net benefit than {goal}."
            ]
        gain = f"threshold gives a clearly higher net benefit than {goal}"
        if len(useless) == len(curves):
            return [f"Within each site alone, no {gain}."]
        where = joined(useless) if len(useless) <= MOST_NAMED else listed(useless, MOST_NAMED)
        return [f"{where[0].upper()}{where[1:]}, no {gain}."]
    sentences = []
    for place, curve in curves.items():
        if not curve.useful:
            sentences.append(
                f"At no threshold does the model have a higher net benefit than {goal} {place}."
            )
            continue
        start = f"{place[0].upper()}{place[1:]}, the model has a higher net benefit than {goal}"
        doubt = "" if curve.band is None else ", which may be due to chance"
        if curve.clearly_useful:
            same = curve.clearly_useful == curve.useful
            doubt = f", and clearly so {'throughout' if same else _span(curve.clearly_useful)}"
        sentences.append(f"{start} at thresholds {_span(curve.useful)}{doubt}.")
    return sentences


def _span(thresholds: tuple[float, float]) -> str:
    low, high = map(percent, thresholds)
    return f"from {low} to {high}" if low != high else f"near {low}"


def _too_small(cases: list[_Case], limit: int) -> list[str]:
    """Say where there are too few patients for the precision wanted, by Riley's formulas."""
    cases = [case for case in cases if not (case.hidden and case.enough)]
    small = [case for case in cases if case.ends_early or not case.needed or case.needed.lacking]
    if len(small) > MOST_DESCRIBED:
        return [f"The sample is too small for firm conclusions {listed(c.place for c in small)}."]
    sentences = []
    for case in small:
        start = f"The sample {case.place} is too small for firm conclusions"
        if case.ends_early:
            sentences.append(f"{start}: few patients were followed until the horizon.")
            continue
        if case.needed:
            measures = joined([NEEDED_FOR[key] for key in case.needed.lacking])
            most = f"{float(f'{case.needed.most:.2g}'):,.0f}"
            sentences.append(
                f"The sample {case.place} is too small to estimate {measures} precisely: that "
                f"would need about {most} patients."
            )
            continue
        count = min(case.with_event, case.without_event)
        kind = "with" if count == case.with_event else "without"
        if case.hidden:
            sentences.append(
                f"{start}: it has fewer than {max(limit, FEWEST_EVENTS)} patients with the "
                "event, or without it."
            )
        elif not count:
            sentences.append(f"{start}: it has no patients {kind} the event.")
    return sentences

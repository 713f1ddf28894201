"""The events that a site had and those that its risks predict, as a binomial likelihood.

That holds for any number of events, so every site can count in the meta-analysis of
observed/expected and of the calibration intercept. Rows that belong to one patient, unequal risks
and lost follow-up change the binomial variance by a factor, as in a quasi-likelihood.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.calibration import clipped
from secondsite.metrics.censored_measures import pseudo_observations
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT, FollowUp
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import Binomials
from secondsite.metrics.rubin import pooled
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import FEWEST_EVENTS, count_patients

STEPS = 256  # into which the time up to the horizon is cut
LEAST_DISPERSION = 0.1  # risks that made no error in a sample would otherwise seem certain
LOG_LINK, LOGIT_LINK = 50.0, 1.0  # as the `sharpness` of `Binomials`

Amount = Annotated[float, Field(ge=0, le=1e15)]
Factor = Annotated[float, Field(gt=0, le=1e15)]


@dataclass(frozen=True)
class Course:
    """A site's follow-up in each step of time. It has single events, so it never leaves a site."""

    events: np.ndarray  # (STEPS,)
    followed: np.ndarray  # (STEPS,) how many rows would be followed then, if none had any event
    rows: int
    reaches_horizon: bool
    suffices: bool  # to estimate the risk by the horizon from this site alone


@dataclass(frozen=True)
class Tally:
    """One outcome at one site."""

    events: Amount  # the rows with the event
    trials: Amount  # the rows, or as many fully followed rows as they are worth; 0 if not known
    risk: Annotated[float, Field(gt=0, le=1)]  # the mean predicted risk
    gradient: Factor  # of the logit of the mean risk, by the calibration intercept
    dispersion: Factor  # the variance of the events, over that of independent rows of equal risk
    information: Amount  # that latter variance, which says how well the dispersion is known
    inflation: Factor = 1.0  # a further factor of the variance, for incomplete follow-up
    course: Course | None = None
    projected: bool = False  # `trials` rests on the timing of the events at all the sites
    under: int = 0  # if not 0, the events are known only to be at least 1 and fewer than this

    @property
    def ratio(self) -> float:
        """Observed/expected."""
        return self.events / self.trials / self.risk

    @property
    def effective(self) -> tuple[float, float]:
        """The independent rows with and without the event that would tell as much."""
        factor = self.dispersion * self.inflation
        return self.events / factor, max(self.trials - self.events, 0) / factor

    def estimate(self, tests: int = 1) -> Estimate:
        """Return observed/expected with Clopper and Pearson's interval, corrected for `tests`.

        Its variance is at least the binomial one, since a few events may understate chance.
        """
        events, others = replace(self, dispersion=max(self.dispersion, 1)).effective
        tail = (1 - LEVEL) / 2 / tests
        lower = special.betaincinv(events, others + 1, tail) if events else 0
        upper = special.betaincinv(events + 1, others, 1 - tail) if others else 1
        return Estimate(self.ratio, float(lower / self.risk), float(upper / self.risk))


def tallies_of(sample: Sample) -> list[Tally | None]:
    """Return a tally for each outcome of a scorable sample, or None where none is expected."""
    if copies := sample.copies():
        return [_pooled(each) for each in zip(*map(tallies_of, copies), strict=True)]
    found: list[Tally | None] = []
    for k, rows in enumerate(sample.usable.T):
        y, p, patient = sample.labels[rows, k] * 1.0, sample.risks[rows, k], sample.patient[rows]
        follow_up = None if sample.follow_up is None else sample.followed()
        if sample.is_score or not p.any() or (follow_up and not follow_up.begins_in_time):
            found.append(None)
            continue
        events, variance = float(y.sum(dtype=float)), _variance(y, p, patient)
        information = events * (1 - events / len(y)) * (variance > 0)
        dispersion, risk = variance / information if information else 1.0, p.mean(dtype=float)
        tally = Tally(events, len(y), float(risk), 1.0, dispersion, information)
        if follow_up:
            tally = _with_follow_up(tally, follow_up, p, patient)
        share = events / (tally.trials or len(y))
        found.append(replace(tally, gradient=_gradient(p, share, hazards=follow_up is not None)))
    return found


def _pooled(each: Sequence[Tally | None]) -> Tally | None:
    """Pool a site's tallies over imputations, by Rubin's rules for log observed/expected."""
    if len(tallies := [one for one in each if one]) < len(each):
        return None
    first, figures = tallies[0], [(t.risk, t.gradient, t.dispersion, t.inflation) for t in tallies]
    means = np.exp(np.log(np.maximum(figures, 1e-300)).mean(0))
    risk, gradient, dispersion, inflation = means.tolist()
    if 0 < first.events < first.trials and first.information:
        within = dispersion * inflation * (1 / first.events - 1 / first.trials)
        logs = np.log([[one.risk] for one in tallies])
        inflation *= pooled(logs, np.full((1, 1, 1), within)).covariance.item() / within
    return replace(first, risk=risk, gradient=gradient, dispersion=dispersion, inflation=inflation)


def _variance(observed: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> float:
    """Return the sandwich variance of the observed total, with patients as the units.

    For independent rows it is too small by the same factor as the binomial variance is.
    """
    patients, rows = count_patients(patient), len(patient)
    errors = np.bincount(patient, observed - risks * observed.sum() / risks.sum())
    return float(errors @ errors * (1 - 1 / rows) / (1 - 1 / patients)) if patients > 1 else 0.0


def _gradient(risks: np.ndarray, share: float, *, hazards: bool) -> float:
    """Return how far the logit of the mean risk moves for each unit of the calibration intercept,
    on its way to the observed `share`. With `hazards`, that is on the complementary log-log scale.
    """
    p = clipped(risks.astype(float))
    start, gradient = special.logit(p.mean()), 1.0
    gap = special.logit(share) - start if 0 < share < 1 else 0.0
    for _ in range(4):
        factor = np.exp(shift := np.clip(gap / gradient, -15, 15) if abs(gap) > 1e-3 else 1e-3)
        moved = -np.expm1(factor * np.log1p(-p)) if hazards else factor * p / (1 - p + factor * p)
        gradient = max((special.logit(min(moved.mean(), 1 - 1e-12)) - start) / shift, 0.02)
    return float(gradient)


def _with_follow_up(
    tally: Tally, follow_up: FollowUp, risks: np.ndarray, patient: np.ndarray
) -> Tally:
    """Set the trials so that the share with the event is the site's own observed risk."""
    event, reaches = follow_up.status == EVENT, follow_up.reaches_horizon
    starts = np.arange(STEPS) * follow_up.horizon / STEPS
    step = (np.searchsorted(starts, follow_up.time[event]) - 1).clip(min=0)
    known = (patient[event], patient[follow_up.status > EVENT])
    suffices = reaches and min(map(count_patients, known)) >= FEWEST_EVENTS
    followed = _followed(follow_up, starts)
    course = Course(np.bincount(step, minlength=STEPS), followed, len(risks), reaches, suffices)
    if not reaches:
        risk = _early_mean(follow_up, risks) or tally.risk
        return replace(tally, trials=0.0, risk=risk, course=course)
    tally = replace(tally, risk=follow_up.mean(risks) or tally.risk, course=course)
    if not (observed := float((follow_up.weights * event).mean())):
        return replace(tally, trials=float(followed.mean()))
    tally = replace(tally, trials=tally.events / observed)
    if not suffices or not tally.information:
        return tally
    if follow_up.is_delayed:
        variance = _variance(follow_up.weights * event, follow_up.weights * risks, patient)
    else:
        variance = _variance(pseudo_observations(follow_up), risks, patient)
    binomial = tally.dispersion * observed * (1 - observed) / tally.trials
    return replace(tally, inflation=variance / len(risks) ** 2 / binomial or 1.0)


def _early_mean(follow_up: FollowUp, risks: np.ndarray) -> float:
    """Return the mean risk where follow-up ends early. With delayed entry that needs weights, which
    are those of an earlier horizon: the time by which half of the censoring has occurred."""
    horizon = float(np.median(follow_up.time[follow_up.status == CENSORED]))
    rows = follow_up.entry < horizon
    if not follow_up.is_delayed or not rows.any():
        return float(risks.mean())
    given = np.column_stack([follow_up.time, follow_up.status, follow_up.entry])
    return FollowUp.of(given[rows], horizon).mean(risks[rows])


def _followed(follow_up: FollowUp, times: np.ndarray) -> np.ndarray:
    """Return the rows at risk just after each time, over the share that is free of any event."""
    ended = follow_up.by_level(np.isin(follow_up.status, (EVENT, COMPETING)))
    at_risk = follow_up.at_risk(np.ones(len(follow_up.time))).clip(min=1)
    free = np.r_[1.0, np.cumprod(1 - ended / at_risk)]
    past = np.searchsorted(np.unique(follow_up.time), times, "right")
    entered, left = (
        np.searchsorted(np.sort(each), times, "right") for each in (follow_up.entry, follow_up.time)
    )
    last = at_risk[-1] / free[-2] if free[-2] else 0.0  # which stands once no row is free
    return np.divide(entered - left, free[past], np.full(len(times), last), where=free[past] > 0)


def completed(tallies: Mapping[str, Tally]) -> dict[str, Tally]:
    """Complete the sites' tallies with what they can only learn from each other.

    A site with few events takes its dispersion mostly from the others. One that has no expected
    events even then is left out.
    """
    information = sum(one.information for one in tallies.values())
    total = sum(one.information * one.dispersion for one in tallies.values())
    usual = max((total + 1) / (information + 1), LEAST_DISPERSION)
    found = {}
    for name, one in (dict(tallies) | _projected(tallies)).items():
        own = one.information / (one.information + FEWEST_EVENTS * usual)
        if one.trials > 0:
            found[name] = replace(one, dispersion=own * one.dispersion + (1 - own) * usual)
    return found


def _projected(tallies: Mapping[str, Tally]) -> dict[str, Tally]:
    """Return the tallies of the sites whose own follow-up does not suffice, with the trials that
    the time which they did observe is worth.

    A risk says nothing of when the event comes, so that is learned from all the sites: by the time
    t, a site with the risk q by the horizon has the risk 1 − (1 − q)^A(t), where A rises from 0 to
    1. A and each q are fitted in turn, until they predict the events of each step and each site.
    """
    courses = {name: one.course for name, one in tallies.items() if one.course}
    reference = sum(course.events.sum() for course in courses.values() if course.reaches_horizon)
    if all(course.suffices for course in courses.values()) or reference < FEWEST_EVENTS:
        return {}
    events, followed = np.array([(c.events, c.followed) for c in courses.values()]).swapaxes(0, 1)
    by_site, by_step = events.sum(1), events.sum(0)
    rows = np.array([course.rows for course in courses.values()])
    steps, risk = by_step / by_step.sum(), (by_site / rows).clip(1e-6, 0.99)
    for _ in range(200):
        shares = -np.diff(np.exp(np.outer(np.log1p(-risk), np.r_[0, steps.cumsum()]))) * followed
        trials = np.maximum(shares.sum(1) / risk, by_site)
        before, risk = risk, (by_site / trials.clip(min=1e-9)).clip(1e-6, 0.99)
        steps *= by_step / ((risk / before) @ shares).clip(min=1e-9)
        steps /= steps.sum()
        if np.abs(risk / before - 1).max() < 1e-4:
            break

    def elasticity(risk: np.ndarray) -> np.ndarray:
        """The relative change in a risk, for each relative change in its hazard."""
        return -(1 - risk) * np.log1p(-risk) / risk

    seen, share = (by_site / rows).clip(1e-6, risk), (trials / rows).clip(1e-6, 1)
    of_timing = by_site * (1 - share) / share / reference
    inflation = (elasticity(risk) / elasticity(seen)) ** 2 * (1 - seen + of_timing) / (1 - risk)
    return {
        name: replace(
            tallies[name], trials=float(worth), inflation=max(float(factor), 1), projected=True
        )
        for (name, course), worth, factor in zip(courses.items(), trials, inflation, strict=True)
        if not course.suffices
    }


def without_count(tally: Tally, rows: int, limit: int, rows_per_event: float) -> Tally:
    """Return a tally that tells no more of a site's small count than that it is under the limit.

    It counts in patients, of whom each with the event has about `rows_per_event` rows with it. The
    expected events are known only to the nearest step of the limit, since with the totals of all
    the sites they would give the observed ones away.
    """
    expected = (tally.trials * tally.risk / rows_per_event // limit + 0.5) * limit
    trials = max(rows / rows_per_event, limit)
    return Tally(limit / 2, trials, min(expected / trials, 0.95), 1, 1, 0, under=limit)


def ratio_likelihoods(tallies: Sequence[Tally]) -> Binomials:
    """Return the likelihoods of the logarithm of observed/expected."""
    each = [(*one.effective, one.risk, one.under) for one in tallies]
    events, others, risk, under = np.array(each).T
    return Binomials(events, others, np.log(risk), np.ones(len(risk)), LOG_LINK, under)


def intercept_likelihoods(tallies: Sequence[Tally], known: Sequence[float | None]) -> Binomials:
    """Return the likelihoods of the calibration intercept, which peak at any `known` estimate."""
    each = [(*one.effective, one.risk, one.gradient, one.under) for one in tallies]
    events, others, risk, gradient, under = np.array(each).T
    with np.errstate(divide="ignore"):
        offset = np.log(events / others) - gradient * np.array(known, float)
    offset = np.where(np.isfinite(offset), offset, special.logit(clipped(risk)))
    return Binomials(events, others, offset, gradient, LOGIT_LINK, under)

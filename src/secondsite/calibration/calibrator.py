"""The one calibrator: it fits new logit = intercept + slope · logit, and turns logits into risks.

Every fit minimises `log_loss`, which is a sum over rows. So the rows may be at hand (`refit`), or
known only through the total of several sites' sums (`refit_from_totals`). A row that has a weight
is repeated by it. Classes share one slope, and any other outcome is fitted by itself.

An unpenalised fit to 50 patients is so noisy that it does more harm than good. Given `Spread`s, the
fit is instead the mode of a posterior, whose prior says how far a model is off at a new site.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

import numpy as np
import scipy
from pydantic import Field

from secondsite.metrics.calibration import EXACT, Calibration, clipped, logistic_loss, require_slope
from secondsite.metrics.estimate import Undefined, require_both_outcomes
from secondsite.metrics.meta_analysis import Pooled
from secondsite.metrics.newton import MOST_PASSES, TOLERANCE, bounded_step, newton
from secondsite.metrics.sample import Task
from secondsite.metrics.validation import Validation
from secondsite.notices import notice

DECIMALS = 9  # of a fit to totals, so that the order in which the sites are added changes nothing
MOST_TOTALS = 30  # for one fit; each is a round of messages in a consortium
TEMPERATURES = np.exp([-4, 4])  # the range of the slope in temperature scaling
FREEDOM = 4  # the prior is Student's t, whose tails let many patients overrule it completely
MOST_LOG_SLOPE = 5  # of a shrunk fit, either way, so that the risks never become all the same
FAR_OFF = 2  # in the logit
USUAL_SITES = 3  # a measured spread is averaged with the usual one, which counts as this many sites
MOST_EXPECTED = 10  # if this many patients should have had the event and none has, a label is wrong

Calibrations = tuple[Calibration, ...]  # one for each of a head's K outputs
Loss = Callable[..., np.ndarray]  # as `log_loss` is


def calibrated(logits: np.ndarray, calibrations: Sequence[Calibration]) -> np.ndarray:
    """Apply each output's intercept and slope to (N, K) logits."""
    intercepts, slopes = np.array([(c.intercept, c.slope) for c in calibrations]).T
    return intercepts + slopes * logits


def risks_of(task: Task, logits: np.ndarray, of_hazard: bool = False) -> np.ndarray:
    """Turn (N, K) logits into risks, by the softmax for classes and otherwise by the sigmoid.

    With `of_hazard`, they are log cumulative hazards instead.
    """
    if of_hazard:
        return -np.expm1(-np.exp(logits.clip(max=30)))
    return scipy.special.softmax(logits, 1) if task == "classes" else scipy.special.expit(logits)


def scores_of(task: Task, risks: np.ndarray, of_hazard: bool) -> np.ndarray:
    """Return the logits of (N, K) risks, or their log cumulative hazards."""
    risks = clipped(risks)
    if of_hazard:
        return np.log(-np.log1p(-risks))
    return np.log(risks) if task == "classes" else scipy.special.logit(risks)


def log_loss(
    labels: np.ndarray, logits: np.ndarray, beta: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the loss, its gradient and its Hessian in one array, for a slope and K intercepts.

    The labels and logits are (N, K). One column is an event against none, and several are classes.
    """
    loss, p = _loss_and_risks(labels, beta[1:] + beta[0] * logits, weights)
    residuals, weighed = p - labels, p
    if weights is not None:
        residuals, weighed = weights[:, None] * residuals, weights[:, None] * p
    along = weighed * (logits - (p * logits).sum(1, keepdims=True))
    hessian = np.empty((len(beta), len(beta)))
    hessian[0, 0] = np.vdot(along, logits)
    hessian[0, 1:] = hessian[1:, 0] = along.sum(0)
    hessian[1:, 1:] = np.diag(weighed.sum(0)) - weighed.T @ p
    return np.concatenate([[loss, np.vdot(residuals, logits)], residuals.sum(0), hessian.ravel()])


def log_log_loss(
    labels: np.ndarray, scores: np.ndarray, beta: np.ndarray, weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return the same for one event, whose (N, 1) scores are log cumulative hazards."""
    y, x = labels[:, 0], np.column_stack([scores, np.ones(len(scores))])
    hazard = np.exp((x @ beta).clip(-30, 30))
    risk = -np.expm1(-hazard)
    ratio = hazard * np.exp(-hazard) / risk  # the derivative of the log risk
    loss, first, second = (
        weights * np.where(y == 1, of_event, hazard)
        for of_event in (-np.log(risk), -ratio, ratio * (hazard / risk - 1))
    )
    return np.r_[loss.sum(), first @ x, (x.T * second @ x).ravel()]


def _loss_and_risks(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    if labels.shape[1] == 1 and weights is None:
        return logistic_loss(labels, logits)
    if labels.shape[1] == 1:
        losses, p = np.logaddexp(0, logits) - labels * logits, scipy.special.expit(logits)
    else:
        log_p = scipy.special.log_softmax(logits, axis=1)
        losses, p = -labels * log_p, np.exp(log_p)
    return (losses if weights is None else weights @ losses).sum(), p


def unpacked(sums: np.ndarray, size: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Split the result of `log_loss` for this many parameters into its three parts."""
    return sums[0], sums[1 : 1 + size], sums[1 + size :].reshape(size, size)


def refit(
    task: Task,
    labels: np.ndarray,
    logits: np.ndarray,
    patient: np.ndarray | None = None,
    spreads: Sequence["Spread"] = (),
    *,
    slope: bool = True,
    loss: Loss = log_loss,
) -> Calibrations:
    """Fit an intercept for each output and, if `slope` is true, a slope.

    With several labels, one that cannot be fitted keeps its logits unchanged. `Undefined` is raised
    if nothing can be fitted.

    Args:
        task: The kind of outcome.
        labels: The (N, K) labels, with NaN where one is unknown.
        logits: The (N, K) logits.
        patient: A number for each row's patient. By default each row is a patient.
        spreads: One for each outcome, to shrink the fit towards no change. There is then a result
            even without an event, unless many were expected.
        slope: Whether to fit the slope, or to keep it at 1.
        loss: `log_log_loss` if log cumulative hazards are given in place of the logits.
    """
    patients = np.arange(len(labels)) if patient is None else patient

    def fit(columns: list[int]) -> Calibrations:
        known = ~np.isnan(labels[:, columns[0]])
        y, z = (table[:, columns][known].astype(np.float64) for table in (labels, logits))
        if spreads:
            return _posterior_mode(
                y, z, patients[known], [spreads[k] for k in columns], slope, loss
            )
        return _fit_rows(y, z, slope, loss)

    return _each_outcome(task, labels.shape[1], fit)


def refit_to_count(
    scores: np.ndarray, events: int, patients: int, spread: "Spread | None", of_hazard: bool
) -> Calibration:
    """Fit an intercept to a count of events among patients who are like those with these scores.

    The count is binomial in their mean risk. With a `spread`, the fit is shrunk as `refit`'s is.
    """
    if not spread and events in (0, patients):
        raise Undefined("all the patients have the same outcome")
    scores = np.quantile(scores, (np.arange(1000) + 0.5) / 1000) if len(scores) > 1000 else scores

    def loss(shift: float) -> float:
        risk = clipped(risks_of("binary", scores + shift, of_hazard).mean())
        prior = np.log1p(shift**2 / ((FREEDOM - 2) * spread.intercept**2)) if spread else 0
        return (
            (FREEDOM + 1) / 2 * prior
            - events * np.log(risk)
            - (patients - events) * np.log1p(-risk)
        )

    near = min(np.arange(-12, 12, 0.1), key=loss)  # the prior's tails can give a second mode
    found = scipy.optimize.minimize_scalar(
        loss, bounds=(near - 0.1, near + 0.1), options={"xatol": 1e-9}
    )
    return Calibration(float(found.x))


def refit_from_totals(
    task: Task, outcomes: int, total: Callable[[list[int], np.ndarray], np.ndarray], *, slope: bool
) -> Calibrations:
    """Do as `refit` does with no shrinkage. `total(columns, beta)` adds up the sites' `log_loss`
    for those outcomes, or raises `Undefined` if they may not be fitted."""

    def fit(columns: list[int]) -> Calibrations:
        sums = partial(total, columns)
        beta = _maximum_likelihood(sums, np.zeros(len(columns)), slope, TOLERANCE, MOST_TOTALS)
        return _calibrations(beta[1:].round(DECIMALS), beta[0].round(DECIMALS))

    return _each_outcome(task, outcomes, fit)


def refit_after_pruning(task: Task, labels: np.ndarray, logits: np.ndarray) -> Calibrations | None:
    """Refit as much of the calibration as the tune rows allow.

    If the slope cannot be fitted, only the intercept is, and if that fails too the result is None.
    A notice says why.
    """
    try:
        return refit(task, labels, logits)
    except Undefined as reason:
        try:
            fitted, what = refit(task, labels, logits, slope=False), "The calibration slope"
        except Undefined:
            fitted, what = None, "Calibration"
        notice(f"{what} was not refitted: on tune data {reason}.")
        return fitted


def temperature(task: Task, labels: np.ndarray, logits: np.ndarray) -> Calibration:
    """Fit temperature scaling: the one slope, with no intercept, that minimises the log loss."""
    known = ~np.isnan(labels)
    require_both_outcomes(labels[known])
    width = labels.shape[1] if task == "classes" else 1
    y, z = (table[known].reshape(-1, width).astype(np.float64) for table in (labels, logits))

    def derivatives(slope: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, hessian = unpacked(log_loss(y, z, np.r_[slope, [0] * width]), 1 + width)
        step = bounded_step(gradient[:1], hessian[:1, :1], TEMPERATURES[1])
        return loss, np.clip(slope + step, *TEMPERATURES) - slope

    return Calibration(0.0, float(newton(derivatives, np.ones(1))[0][0]))


def _each_outcome(
    task: Task, outcomes: int, fit: Callable[[list[int]], Calibrations]
) -> Calibrations:
    """Fit the classes together, or else each outcome alone, leaving unchanged one that has no fit.

    If none has one, the first one's `Undefined` is raised.
    """
    if task == "classes":
        return fit(list(range(outcomes)))
    fitted: list[Calibration] = []
    reasons = []
    for k in range(outcomes):
        try:
            fitted += fit([k])
        except Undefined as reason:
            fitted.append(Calibration())
            reasons.append(reason)
    if len(reasons) == outcomes:
        raise reasons[0]
    return tuple(fitted)


def _calibrations(intercepts: np.ndarray, slope: float) -> Calibrations:
    if slope <= 0:
        raise Undefined("higher risks go with fewer events, and a refit would reverse their order")
    return tuple(Calibration(intercept, float(slope)) for intercept in intercepts.tolist())


def _log_odds(shares: np.ndarray) -> np.ndarray:
    """Return the logits that give these shares of one event, or of several classes."""
    return np.log(shares if len(shares) > 1 else shares / (1 - shares))


def _fit_rows(labels: np.ndarray, logits: np.ndarray, slope: bool, loss: Loss) -> Calibrations:
    """Rows that are at hand can show why there is no fit, and can be standardised for one."""
    if not (classes := labels.shape[1] > 1):
        require_both_outcomes(labels)
        if slope:
            require_slope(labels, logits)
    elif not labels.any(axis=0).all():
        raise Undefined("a class has no row")
    elif slope and (labels.argmax(1) == logits.argmax(1)).all():
        raise Undefined("the risks separate the classes perfectly, so the slope is infinite")
    centre = logits.mean(0)
    scale = ((logits - centre).std() or 1.0) if slope else 1.0
    sums = partial(loss, labels, (logits - centre) / scale)
    beta = _maximum_likelihood(sums, _log_odds(labels.mean(0)), slope, EXACT, MOST_PASSES)
    intercepts = beta[1:] - beta[0] / scale * centre
    return _calibrations(intercepts - classes * intercepts.mean(), beta[0] / scale)


def _maximum_likelihood(
    sums: Callable[[np.ndarray], np.ndarray],
    intercepts: np.ndarray,
    slope: bool,
    tolerance: float,
    most_passes: int,
) -> np.ndarray:
    """Return the slope and the intercepts that minimise a `log_loss`, from these `intercepts`."""
    free = slice(0 if slope else 1, None)

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient, hessian = unpacked(sums(beta), len(beta))
        hessian[1:, 1:] += len(intercepts) > 1  # holds the classes' mean intercept, which is free
        if slope and np.linalg.cond(hessian) > 1e10:
            return loss, beta * np.nan
        step = np.zeros(len(beta))
        step[free] = bounded_step(gradient[free], hessian[free, free], 10 + np.abs(beta).max())
        return loss, step

    start = np.r_[float(not slope), intercepts]
    beta, converged = newton(derivatives, start, tolerance, most_passes)
    if not converged:
        raise Undefined("the risks are all equal, or they separate the outcomes perfectly")
    return beta


Scale = Annotated[float, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class Spread:
    """How far a model's calibration is from perfect at a new site, as root mean squares."""

    intercept: Scale = 0.4
    slope: Scale = 0.15
    sites: Annotated[int, Field(ge=0)] = 0  # at which it was measured; with 0 it is the usual one

    @classmethod
    def of(cls, intercept: Pooled, slope: Pooled) -> Self:
        """Take it from the meta-analyses of the calibration intercept and slope."""

        def averaged(found: Pooled, perfect: float, usual: float) -> float:
            if found.value is None or found.tau is None:
                return usual
            square = (found.value - perfect) ** 2 + found.tau**2
            mean = (found.sites * square + USUAL_SITES * usual**2) / (found.sites + USUAL_SITES)
            return min(mean**0.5, 1000.0)

        usual, sites = cls(), 0 if intercept.value is None else intercept.sites
        return cls(averaged(intercept, 0, usual.intercept), averaged(slope, 1, usual.slope), sites)


def spreads_in(validation: Validation) -> tuple[Spread, ...]:
    """Return the spread of each outcome's calibration across the sites of a validation."""
    return tuple(
        Spread.of(*(validation.across[validation.key(key, k)] for key in ("intercept", "slope")))
        for k in range(len(validation.outcome.names))
    )


def _posterior_mode(
    labels: np.ndarray,
    logits: np.ndarray,
    patient: np.ndarray,
    spreads: Sequence[Spread],
    slope: bool,
    sums: Loss,
) -> Calibrations:
    """Fit the logarithm of one slope around the mean logit, and a shift of each output."""
    if not len(labels):
        raise Undefined("no row has a label")
    if not (classes := labels.shape[1] > 1):
        _require_plausible(labels[:, 0], logits[:, 0], patient)
    # Around this centre, a change of the slope leaves the mean risk much as it is.
    p = _loss_and_risks(labels, logits)[1]
    centre = np.average(logits, 0, None if classes else (p * (1 - p)).clip(1e-12))
    weight, centred = 1 / _rows_per_patient(labels, patient), logits - centre
    sds = np.r_[np.mean([one.slope for one in spreads]), [one.intercept for one in spreads]]
    squares = (FREEDOM - 2) * sds**2  # the degrees of freedom times the squared scale

    def derivatives(theta: np.ndarray) -> tuple[float, np.ndarray]:
        beta = np.r_[np.exp(theta[0]), centre + theta[1:]]
        loss, gradient, hessian = unpacked(weight * sums(labels, centred, beta), len(beta))
        chain = np.r_[beta[0], np.ones(len(centre))]  # the derivative of beta by theta
        gradient, hessian = gradient * chain, hessian * np.outer(chain, chain)
        hessian[0, 0] += gradient[0]
        pull = (FREEDOM + 1) / (squares + theta**2)  # of the prior
        gradient += pull * theta
        hessian += np.diag(pull * (squares - theta**2) / (squares + theta**2))
        pushed_out = abs(theta[0]) >= MOST_LOG_SLOPE - EXACT and theta[0] * gradient[0] < 0
        step, free = np.zeros(len(theta)), slice(0 if slope and not pushed_out else 1, None)
        step[free] = bounded_step(gradient[free], hessian[free, free], 1 + np.abs(theta).max() / 4)
        if (beyond := abs(theta[0] + step[0]) - MOST_LOG_SLOPE) > EXACT:
            step *= 1 - beyond / abs(step[0])
        return loss + (FREEDOM + 1) / 2 * np.log1p(theta**2 / squares).sum(), step

    # With few patients and risks that are far off, there is a second mode near their own fit.
    modes = [newton(derivatives, 0 * sds, EXACT)[0]]
    shifts = _log_odds((labels.sum(0) + 0.5) / (len(labels) + 1)) - centre
    far = np.r_[0.0, shifts - classes * shifts.mean()]
    if np.abs(far - modes[0]).max() > FAR_OFF:
        modes.append(newton(derivatives, far, EXACT)[0])
        modes.sort(key=lambda mode: derivatives(mode)[0])
    theta = modes[0]
    factor = np.exp(theta[0])
    return _calibrations(theta[1:] + (1 - factor) * centre, factor)


def _require_plausible(labels: np.ndarray, logits: np.ndarray, patient: np.ndarray) -> None:
    for label, words in ((1, "no row has the event"), (0, "every row has the event")):
        highest = np.zeros(patient.max(initial=0) + 1)
        np.maximum.at(highest, patient, scipy.special.expit(logits if label else -logits))
        if not (labels == label).any() and highest.sum() >= MOST_EXPECTED:
            raise Undefined(f"{words}, which the risks make very unlikely, so check the labels")


def _rows_per_patient(labels: np.ndarray, patient: np.ndarray) -> float:
    """Return how many rows say no more than one independent row would.

    A patient's rows with the event are taken as one event. Without an event, all a patient's rows
    are taken as one.
    """
    events = labels[:, 0] == 1
    rows = patient[events] if labels.shape[1] == 1 and events.any() else patient
    return len(rows) / len(np.unique(rows))

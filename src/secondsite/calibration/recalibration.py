"""Turn a head's logits into risks, and recalibrate them on new data."""

from collections.abc import Callable, Sequence

import numpy as np

from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined, require_both_outcomes
from secondsite.metrics.outcome import Task
from secondsite.metrics.special import expit, log_softmax, softmax
from secondsite.notices import notice

Calibrations = tuple[Calibration, ...]  # one for each of a head's K outputs


def calibrated(logits: np.ndarray, calibrations: Sequence[Calibration]) -> np.ndarray:
    """Apply each output's intercept and slope to (N, K) logits."""
    intercepts, slopes = np.array([(c.intercept, c.slope) for c in calibrations]).T
    return intercepts + slopes * logits


def risks_of(task: Task, logits: np.ndarray) -> np.ndarray:
    """Turn (N, K) logits into risks, by the softmax for classes and otherwise by the sigmoid."""
    return softmax(logits) if task == "classes" else expit(logits)


def refit(
    task: Task, labels: np.ndarray, logits: np.ndarray, *, slope: bool = True
) -> Calibrations:
    """Fit an intercept for each output and, if `slope` is true, a slope.

    The labels and logits are (N, K). Classes share one slope. With several labels, one that cannot
    be fitted keeps its logits unchanged. `Undefined` is raised if nothing can be fitted.
    """
    if task == "classes":
        return _refit_softmax(labels, logits, slope)

    def fit(k: int) -> Calibration:
        known = ~np.isnan(labels[:, k])
        y, z = labels[known, k].astype(np.float64), logits[known, k]
        one = Calibration.fit(y, z) if slope else Calibration.fit_intercept(y, z)
        return _require_positive_slope(one)

    return fit_each(fit, labels.shape[1])


def fit_each(fit: Callable[[int], Calibration], outcomes: int) -> Calibrations:
    """Fit each outcome by its number, and leave unchanged one that cannot be fitted.

    If none can be fitted, the first one's `Undefined` is raised.
    """
    fitted, reasons = [], []
    for k in range(outcomes):
        try:
            fitted.append(fit(k))
        except Undefined as reason:
            fitted.append(Calibration())
            reasons.append(reason)
    if len(reasons) == len(fitted):
        raise reasons[0]
    return tuple(fitted)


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


def _require_positive_slope(calibration: Calibration) -> Calibration:
    if calibration.slope <= 0:
        raise Undefined("higher risks go with fewer events, and a refit would reverse their order")
    return calibration


def temperature(task: Task, labels: np.ndarray, logits: np.ndarray) -> Calibration:
    """Fit temperature scaling: the one slope, with no intercept, that minimises the log loss."""
    from scipy.optimize import minimize_scalar  # slow to import, and prediction does not need it

    known = ~np.isnan(labels)
    require_both_outcomes(labels[known])

    def loss(log_slope: float) -> float:
        scaled = np.exp(log_slope) * logits
        if task == "classes":
            return -(labels * log_softmax(scaled))[known].sum()
        return np.logaddexp(0, (1 - 2 * labels[known]) * scaled[known]).sum()

    return Calibration(0.0, float(np.exp(minimize_scalar(loss, bounds=(-4, 4)).x)))


def _refit_softmax(labels: np.ndarray, logits: np.ndarray, slope: bool) -> Calibrations:
    """Fit an intercept for each class and, if `slope` is true, one slope for all classes."""
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    known = ~np.isnan(labels[:, 0])
    labels, logits = labels[known], logits[known]
    if not labels.any(axis=0).all():
        raise Undefined("a class has no row")
    if slope and (labels.argmax(1) == logits.argmax(1)).all():
        raise Undefined("the risks separate the classes perfectly, so the slope is infinite")

    def loss(beta: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = log_softmax(beta[1:] + beta[0] * logits)
        residual = (np.exp(log_p) - labels) / len(labels)
        gradient = np.r_[slope * (residual * logits).sum(), residual.sum(0)]
        return -(labels * log_p).sum() / len(labels), gradient

    start = np.r_[1.0, np.zeros(labels.shape[1])]
    beta = minimize(loss, start, jac=True, method="BFGS", options={"gtol": 1e-9}).x
    return tuple(
        _require_positive_slope(Calibration(float(shift), float(beta[0]))) for shift in beta[1:]
    )

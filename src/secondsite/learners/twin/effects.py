"""Correct the twin's effect of each treatment by a doubly robust step, and give its error.

Weight decay and early stopping shrink what the twin learns of a dose. If its effect were right, the
twin's residual r would be unrelated to the part u of an earlier dose that the patient's record did
not predict. The correction c is what makes it so: Σ u · (r − c · w · d) = 0, where d is the dose
less the twin's usual one, and w is the width of the forecast. Each site gives its sums.

In order: the correction and its draws, and then what one site adds to it.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.special import expit
from torch import Tensor

from secondsite.errors import listed
from secondsite.learners.censoring import label_weights
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.twin.batches import PREDICTION_STEPS, fitting, load_batch, pack
from secondsite.learners.twin.encoding import compress
from secondsite.learners.twin.layers import gap_features, gap_ratio
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import (
    Origins,
    PathNoise,
    each_chunk,
    expected_doses,
    roll,
    sampled_origins,
    shared_draws,
)
from secondsite.learners.twin.predictor import TwinPredictor
from secondsite.learners.twin.settings import MAX_HORIZON
from secondsite.learners.variables import by_variable
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.small_samples import count_patients
from secondsite.metrics.sums import Totals, summed
from secondsite.notices import notice
from secondsite.sites.records.levels import variable_of
from secondsite.sites.records.stays import Stays

# The lags at which each band starts, and the last one ends. A band's lags share one correction.
LAGS = np.array([0, 1, 2, 3, 6, 12, 24, MAX_HORIZON])
BANDS = len(LAGS) - 1
# The covariance before any data. Over a band, a usual dose may be off by a width, or by a logit.
PRIOR = np.diag(1.0 / np.diff(LAGS) ** 2)
ERROR_DRAWS = 24
DECIMALS = 10
NEWTON_STEPS = 4  # the risk's equations are not linear in the correction
# At another gap between visits than it was checked at, a correction may be the same or be in
# proportion to the gap. This is the error of that exponent.
GAP_EXPONENT_ERROR = 0.5
# The shares of an effect's heterogeneity that count as error in each band: for one patient, and for
# a site, whose patients are seldom just like those in whom the effect was checked. They were chosen
# on the simulated hospitals.
PATIENT_HETEROGENEITY = np.array([1, 0.5, 0.25, 0, 0, 0, 0])
SHARED_HETEROGENEITY = PATIENT_HETEROGENEITY.clip(max=1 / 3)


@dataclass(frozen=True)
class Correction:
    """What the twin misses of the effects of A treatments, on M measurements and then the risk.

    It is for each unit of a scaled dose: in widths of a measurement's forecast, and in the risk's
    logit before calibration. The treatments are coded as `_coding` says.
    """

    estimate: np.ndarray  # (A, M + 1, BANDS)
    covariance: np.ndarray  # (A, M + 1, BANDS, BANDS)
    # (A, M + 1) the standard deviation between patients of the twin's own effect at the next step.
    # Only the mean effect is checked against the records, so for one patient this counts as error.
    heterogeneity: np.ndarray
    # (A, M + 1, BANDS) the log of the time between the visits that it rests on, in usual gaps
    log_gap: np.ndarray

    @classmethod
    def unknown(cls, network: TwinNetwork) -> Self:
        """Return the correction that rests on no data, which is 0 with a wide error."""
        shape = len(network.scaling.given), len(network.scaling.measured) + 1
        covariance = np.tile(PRIOR, (*shape, 1, 1))
        return cls(np.zeros((*shape, BANDS)), covariance, np.zeros(shape), 0 * covariance[..., 0])

    @classmethod
    def of(cls, totals: Totals, network: TwinNetwork, calibration: Calibration) -> Self:
        """Solve the sites' equations under the prior, taking their total to be normal. With much
        data that gives their root, and its sandwich covariance."""
        estimate = cls.unknown(network).estimate
        for _ in range(NEWTON_STEPS):
            sums = totals(EffectSums.equations, calibration, estimate)
            slopes, variance = np.split(sums[..., 3:], 2, axis=-1)
            joint = PRIOR @ slopes.mT
            gain = joint @ np.linalg.pinv(slopes @ joint + variance, hermitian=True)
            estimate = (gain @ (sums[..., :1] + slopes @ estimate[..., None]))[..., 0]
        origins, squares = totals(EffectSums.differences)
        heterogeneity = np.sqrt(squares / origins.clip(min=1))
        log_gap = sums[..., 2] / sums[..., 1].clip(min=1e-9)
        # Masked totals differ from plain ones in their last bits, which a model's file should not.
        parts = estimate, PRIOR - gain @ joint.mT, heterogeneity, log_gap
        return cls(*(part.round(DECIMALS) + 0.0 for part in parts))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], network: TwinNetwork) -> Self:
        """Read a stored correction, or raise `ValueError` if it does not fit the network."""
        shapes = {name: array.shape for name, array in asdict(cls.unknown(network)).items()}
        if {name: array.shape for name, array in tensors.items()} != shapes:
            raise ValueError("its correction of effects does not fit its variables")
        return cls(**tensors)

    @property
    def variance(self) -> np.ndarray:
        return np.einsum("ambb->amb", self.covariance)

    def unchecked(self, network: TwinNetwork, planned: np.ndarray) -> list[str]:
        """Name those of the `planned` treatments (A,) for which the records have not halved the
        variance of any effect at the next step."""
        names = _treatment_names(network)
        known = (self.variance[..., 0] < PRIOR[0, 0] / 2).any(1)
        return sorted(set(names[planned].tolist()) - set(names[known].tolist()))

    def gaps(self, planned: np.ndarray) -> np.ndarray | None:
        """Return the successive gaps, in usual ones, at which the effects of the `planned`
        treatments (A,) were checked. The correction holds only for a route that has them too."""
        known = (1 - self.variance / PRIOR.diagonal())[planned]
        if not (known := known * (known > 1e-3)).any():
            return None
        logs = (known * self.log_gap[planned]).sum((0, 1)) / known.sum((0, 1)).clip(min=1e-9)
        return np.exp(logs).repeat(np.diff(LAGS))

    def replaced(self, where: np.ndarray, other: "Correction") -> "Correction":
        """Return this correction with the other's entries at the places `where` (A, M + 1)."""
        parts = asdict(self)
        for name, array in parts.items():
            array[where] = getattr(other, name)[where]
        return Correction(**parts)

    def next_step(self, network: TwinNetwork) -> Tensor:
        """Return the (A, M) correction of the measurements at the step after a dose."""
        return torch.from_numpy(_coding(network) @ self.estimate[:, :-1, 0]).to(network.bounds)

    def applied(self, network: TwinNetwork, draws: PathNoise) -> PathNoise:
        """Return these draws for paths that carry the correction."""
        return replace(draws, correction=_by_lag(network, self.estimate[None], draws))

    def varied(self, network: TwinNetwork, draws: PathNoise) -> PathNoise:
        """Return the draws for three groups of ERROR_DRAWS paths, from which `errors` follow.

        The groups have the same noise. The first carries the estimate, the second adds draws of its
        error, and the third adds draws of a patient's own departure from the mean effect as well.
        """
        treatments, count = len(self.estimate), ERROR_DRAWS
        # These are correlated between variables as the twin's noise is, and otherwise orthogonal.
        of_values, of_risk = (
            shared_draws(network, treatments * (BANDS + 2), 2 * count, seed).values[:, 0, :count]
            for seed in (0, 1)
        )
        z = torch.cat([of_values, of_risk[..., :1]], dim=-1).cpu().double().numpy()
        z = z.reshape(treatments, BANDS + 2, count, -1).transpose(2, 0, 3, 1)
        sizes, axes = np.linalg.eigh(self.covariance)
        error = (axes * np.sqrt(sizes.clip(min=0))[..., None, :]) @ z[..., :BANDS, None]
        drawn, own = self.estimate + error[..., 0], (self.heterogeneity * z[..., BANDS])[..., None]
        slope = network.by_visit * GAP_EXPONENT_ERROR * self.estimate[..., 0] * z[..., BANDS + 1]
        drawn[..., 0] -= slope * self.log_gap[..., 0]
        slopes = torch.from_numpy(_coding(network) @ np.concatenate([0 * slope, slope, slope]))
        plain = np.broadcast_to(self.estimate, drawn.shape)
        at_site = drawn + own * SHARED_HETEROGENEITY
        groups = np.concatenate([plain, at_site, drawn + own * PATIENT_HETEROGENEITY])
        paths = np.tile(np.arange(count) % draws.values.shape[2], 3)
        noise = draws.values, draws.measuring, draws.treating, draws.dosing
        values, measuring, treating, dosing = (tensor[:, :, paths] for tensor in noise)
        by_lag = _by_lag(network, groups, draws)
        gap_slope = slopes.to(by_lag) if network.by_visit else None
        return PathNoise(values, measuring, treating, dosing, None, by_lag, gap_slope)


def planned_in(*plans: np.ndarray) -> np.ndarray:
    """Tell which treatments (A,) have a dose anywhere in these plans (H, O, A)."""
    return np.any([~np.isnan(plan).all((0, 1)) for plan in plans], axis=0)


def errors(results: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's error in results (..., P, X) of the paths of `Correction.varied`.

    The first tensor (..., ERROR_DRAWS, X) holds draws of the error that all patients share. The
    second (..., X) is the standard error for one patient. It comes from the mean absolute draw,
    because a path jumps now and then, when a small change decides whether a test is ordered.
    """
    plain, at_site, for_patient = results.chunk(3, dim=-2)
    return at_site - plain, math.sqrt(math.pi / 2) * (for_patient - plain).abs().mean(-2)


def _treatment_names(network: TwinNetwork) -> np.ndarray:
    return np.array([variable_of(v.name) for v in network.variables if v.treatment])


def _coding(network: TwinNetwork) -> np.ndarray:
    """Return the (A, A) matrix that makes the first level of a category stand for any level.

    Each other level's effect is then a contrast with the first, which is known even where every
    patient has one level or another.
    """
    rivals = network.scaling.rivals.cpu().numpy()
    return np.maximum(np.eye(len(rivals)), rivals * (rivals.cumsum(1) == 1))


def _by_lag(network: TwinNetwork, corrections: np.ndarray, draws: PathNoise) -> Tensor:
    """Convert corrections (P, A, M + 1, BANDS) to the form that `PathNoise` has them in."""
    band = np.searchsorted(LAGS[1:-1], np.arange(len(draws.values)), side="right")
    by_lag = _coding(network) @ np.moveaxis(corrections[..., band], -1, 0)
    return torch.from_numpy(by_lag).to(draws.values)


MOST_CELLS = 2**26  # of a site's table of steps; a larger site gives a sample of its stays
MOST_CONFOUNDERS = 100  # the variables that a dose is regressed on, beside the twin's usual dose
RIDGE = 1.0
HETEROGENEITY_ORIGINS = 1000
# A variable guides a treatment if a change by one spread moves its log odds by this much.
GUIDING_LOG_ODDS = 0.2


@dataclass(frozen=True)
class _Steps:
    """A site's N steps, each with what the twin expected after it. The doses are coded."""

    doses: np.ndarray  # (N, A)
    usual: np.ndarray  # (N, A) what the twin expected usual care to give
    confounders: np.ndarray  # (N, C) the last values, and whether there are any
    residual: np.ndarray  # (N, M) of the next values, and 0 where they were not measured
    width: np.ndarray  # (N, M) of their forecast, and also 0 there
    # (N, M + 1) 1 where this step has no value. The twin has then not seen the last dose's effect,
    # so the correction at lag 0 applies once more.
    unseen: np.ndarray
    logit: np.ndarray  # (N, 1) of the risk at this step
    log_gap: np.ndarray  # (N, 1) of the time until the next step, in usual gaps


class EffectSums:
    """What one site adds to the correction. Every sum rests on `min_patients` patients."""

    def __init__(self, twin: TwinPredictor, stays: Stays, name: str) -> None:
        size = len(stays.time) * 4 * len(twin.network.variables)
        chosen = np.random.default_rng(0).permutation(len(stays)) * size < len(stays) * MOST_CELLS
        self._twin, self._stays, self._name = twin, twin.readable(stays.select(chosen)), name
        stay, self._rows = self._stays.stay_of_row, np.arange(len(self._stays.time))
        self._patient, self._first = patient_numbers(self._stays)[stay], self._stays.offsets[stay]
        self._goes_on = self._stays.steps_after(self._rows) > 0
        self._limit = max(stays.limits.min_patients, twin.card.min_patients)
        self._enough: dict[int, np.ndarray] = {}  # by treatment; the same at each Newton step

    @summed
    def equations(self, calibration: Calibration, estimate: np.ndarray) -> np.ndarray:
        """Return these along the last axis of (A, M + 1, BANDS, ·), under the correction so far:
        the sum of u · r, that of the rows' weights, that of their weighted log gaps, the BANDS
        slopes of the first sum, and its BANDS covariances, clustered by patient."""
        sums = np.zeros((*Correction.unknown(self._twin.network).estimate.shape, 3 + 2 * BANDS))
        if not self._goes_on.any():
            return sums
        steps, first = self._steps, self._first
        departures = (steps.doses - steps.usual).T
        shift = np.zeros((len(first), sums.shape[1]))
        for departure, correction in zip(departures, estimate, strict=True):
            d = _by_band(departure, first)
            shift += d @ correction.T + steps.unseen * d[:, 1:2] * correction[:, 0]
        width = steps.width
        of_values = steps.residual - width * shift[:, :-1], width, width**2, width > 0
        of_risk = self._risk_terms(np.roll(steps.logit[:, 0], -1) + shift[:, -1], calibration)
        residual, slope, noise, counted = map(np.column_stack, zip(of_values, of_risk, strict=True))
        # The treated may be measured more often, so a bias in all forecasts must not count.
        shares = counted / counted.sum(0).clip(min=1e-9)
        residual = residual - shares * residual.sum(0)
        for at, unpredicted in self._unpredicted.items():
            u, d = _by_band(unpredicted, first), _by_band(departures[at], first)
            slopes = np.stack([slope.T @ (band[:, None] * d) for band in u.T], axis=1)
            slopes -= (mean := shares.T @ u)[..., None] * (slope.T @ d)[:, None]
            again = slope * steps.unseen * d[:, 1:2]
            slopes[..., 0] += again.T @ u - mean * again.sum(0)[:, None]
            scores, weight = self._by_patient(u, residual), noise.T @ u**2
            variance = scores.mT @ scores
            # Few treated patients may agree by chance, as when none of them has the event.
            diagonal = np.einsum("mbb->mb", variance)
            diagonal[:] = np.maximum(diagonal, weight)
            if at not in self._enough:
                more, less = (
                    self._has_enough(side, counted) for side in (u.clip(0), u.clip(max=0))
                )
                self._enough[at] = more & less
            enough = self._enough[at]
            matrices = np.dstack([slopes, variance]) * np.tile(enough, 2)[:, None]
            found = scores.sum(1), weight, noise.T @ (u**2 * steps.log_gap), matrices
            sums[at] = np.dstack(found) * enough[..., None]
        return sums

    def _by_patient(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return (X, patients, BANDS) sums of values (N, X), with the weights (N, BANDS)."""
        each = [
            sparse.csr_array((band, (self._patient, self._rows))) @ values for band in weights.T
        ]
        return np.stack(each, axis=-1).swapaxes(0, 1)

    def _has_enough(self, u: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """Tell (M + 1, BANDS) where u has `min_patients` patients, by Kish's effective number.

        That number is small wherever a few of the patients make up most of a sum.
        """
        each = self._by_patient(u**2, counted)
        return each.sum(1) ** 2 >= self._limit * (each**2).sum(1).clip(min=1e-12)

    @cached_property
    def _unpredicted(self) -> dict[int, np.ndarray]:
        """The (N,) part of each treatment's dose that the record did not predict."""
        steps, starts, found = self._steps, self._rows == self._first, {}
        before = np.roll(steps.doses, 1, axis=0) * ~starts[:, None]
        for at in np.flatnonzero(~self._confounded()).tolist():
            known = [steps.confounders, steps.usual, before, np.delete(steps.doses, at, axis=1)]
            # To begin a record with a treatment, to start it later and to go on are three choices.
            choice, found[at] = np.where(starts, 0, 1 + (before[:, at] != 0)), np.zeros(len(starts))
            for alike in (self._goes_on & (choice == kind) for kind in range(3)):
                if alike.any():
                    predictors = np.hstack([part[alike] for part in known])
                    found[at][alike] = _residual_of(steps.doses[alike, at], predictors)
        return found

    @torch.no_grad()
    def _confounded(self) -> np.ndarray:
        """Tell (A,) which treatments are guided, at other sites, by a variable that this one lacks.

        Its sums for those would be confounded. To see what guides usual care, the twin is shown
        some of these stays with the lacking variables one spread high or low.
        """
        network, stays = self._twin.network, self._stays
        lacking = stays.lacking([v.name for v in network.measurements if v.stays])
        absent = [v for v in network.measurements if v.name in lacking]
        if not absent:
            return np.zeros(len(network.scaling.given), bool)
        rng, steps = np.random.default_rng(0), fitting(PREDICTION_STEPS, network)
        some = pack(rng.permutation(len(stays)), stays.lengths, steps)[0]
        batch = load_batch(stays, some, network.names, network.bounds.device)
        centre, spread, frequency = np.array([(v.centre, v.spread, v.frequency) for v in absent]).T
        shown = rng.random((*batch.real.shape, 1)) < frequency
        offsets, logits = np.where(shown, spread * rng.choice([-1, 1], shown.shape[1:]), np.nan), []
        for values in (centre + offsets, centre - offsets):
            columns = [network.names.index(v.name) for v in absent]
            batch.values[..., columns] = torch.from_numpy(values).to(batch.values)
            logits.append(network.usual_doses(network.read(batch.values, batch.hours)).logit)
        moves = ((logits[0] - logits[1]) / 2)[batch.real].square().mean(0).sqrt()
        guided = (network.scaling.rivals @ (moves > GUIDING_LOG_ODDS).float() > 0).cpu().numpy()
        if names := sorted(set(_treatment_names(network)[guided].tolist())):
            notice(
                f"{self._name} lacks {listed(by_variable(lacking)[0])}, by which the use of "
                f"{listed(names)} was guided elsewhere. It has no part in correcting that effect.",
                self._name,
            )
        return guided

    @cached_property
    @torch.no_grad()
    def _steps(self) -> _Steps:
        network, scaling, found, rows = self._twin.network, self._twin.network.scaling, [], []
        coding = torch.from_numpy(_coding(network)).to(network.bounds)
        common = scaling.frequency.argsort(descending=True, stable=True)[:MOST_CONFOUNDERS]
        for batch, state in self._twin.passes(self._stays):
            doses = scaling.scale_doses(batch.values[..., scaling.given])
            expected = network.next_values(state, doses, batch.hours)
            later = torch.cat([batch.values[1:], torch.nan * batch.values[:1]])
            measured = scaling.scale(later)[1] & scaling.dynamic
            last, ever = state.inputs.last[..., common], state.inputs.recency[..., common].sign()
            columns = (
                doses @ coding,
                expected_doses(network.usual_doses(state)) @ coding,
                torch.cat([last, ever], dim=-1),
                (scaling.standard(later[..., scaling.measured]) - expected.mean) * measured,
                expected.width * measured,
                torch.nn.functional.pad(1 - state.inputs.fresh, (0, 1)),
                network.logit(state)[..., None],
                gap_features(gap_ratio(batch.hours, network.settings.usual_gap, doses))[..., :1],
            )
            found.append([column[batch.real].cpu().numpy() for column in columns])
            rows.append(batch.rows)
        order = np.argsort(np.concatenate(rows))
        return _Steps(*(np.concatenate(parts)[order] for parts in zip(*found, strict=True)))

    def _risk_terms(self, logits: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Return as (4, N) the residual of the next step's label, given its `logits`, and then its
        slope, its variance and its weight."""
        labels, weights = self._next_labels
        risks = expit(calibration.intercept + calibration.slope * logits)
        variance = risks * (1 - risks)
        terms = labels - risks, calibration.slope * variance, weights * variance, 1 + 0 * risks
        return weights * np.array(terms)

    @cached_property
    def _next_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) labels of the next steps, and their weights."""
        stays, weights = self._stays, label_weights(self._stays)
        following = self._rows + self._goes_on
        if stays.target.kind == "stay":  # its one label is the target at every earlier step too
            following = stays.offsets[stays.stay_of_row + 1] - 1
        labels = np.where(self._goes_on, stays.labels[following], np.nan)
        fewest = min(count_patients(self._patient[labels == label]) for label in (0, 1))
        usable = ~np.isnan(labels) & (fewest >= self._limit)
        return np.nan_to_num(labels), usable * (1.0 if weights is None else weights[following])

    @summed
    def differences(self) -> np.ndarray:
        """Return, as (2, A, M + 1), a count of origins, and the summed squares around their mean of
        the twin's effect of a usual dose at the next step."""
        network, stays = self._twin.network, self._stays
        rows = sampled_origins(stays, HETEROGENEITY_ORIGINS, 1)
        if count_patients(self._patient[rows]) < self._limit:
            return np.zeros((2, *Correction.unknown(network).heterogeneity.shape))
        draws, rivals = shared_draws(network, 1, 2, 0), network.scaling.rivals
        # Row j changes the j-th coded treatment alone: a level takes the place of the first level.
        change = compress(torch.from_numpy(np.linalg.inv(_coding(network))).to(rivals))

        def outcome(origins: Origins, doses: Tensor) -> tuple[Tensor, Tensor]:
            (step,) = roll(network, origins.twin_state, doses[None], draws)
            logit = network.logit(step.twin_state)[..., None]
            means = torch.cat([step.expected.mean, logit], dim=-1).mean(1)
            return means, torch.cat([step.expected.width, 1 + 0 * logit], dim=-1).mean(1)

        def work(origins: Origins) -> np.ndarray:
            effects = []
            for rival, step in zip(rivals, change, strict=True):
                others = origins.doses * (1 - rival)
                given, width = outcome(origins, others + step.relu())
                without, _ = outcome(origins, others + (-step).relu())
                effects.append(torch.where(width > 0, (given - without) / width, 0))
            return torch.stack(effects, dim=1).cpu().double().numpy()

        effects = np.concatenate([*each_chunk(work, network, stays, rows, 2, "Checking effects")])
        return len(rows) * np.stack([np.ones(effects.shape[1:]), effects.var(0)])


def _residual_of(dose: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return what a linear regression on the predictors leaves of the dose."""
    predictors, dose = predictors - predictors.mean(0), dose - dose.mean()
    products = predictors.T @ predictors + RIDGE * np.eye(predictors.shape[1])
    return dose - predictors @ linalg.solve(products, predictors.T @ dose, assume_a="pos")


def _by_band(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Return (N, BANDS) sums of the values so many rows back, within a stay that starts at the row
    `first`."""
    ends = np.maximum(np.arange(1, len(values) + 1)[:, None] - LAGS, first[:, None])
    return -np.diff(np.r_[0, values.cumsum()][ends], axis=1)

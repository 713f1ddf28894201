"""Search for the best doses over a patient's next steps, and rank the plans that are found."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from secondsite.forecasting.inputs.limits import Limits, TargetRange
from secondsite.learners.twin.batches import fitting
from secondsite.learners.twin.draws import PathNoise, shared_draws
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.origins import CPU_PATHS, Origins, each_chunk
from secondsite.learners.twin.paths import RARE, Paths, around_mean, over_paths, run_paths
from secondsite.learners.variables import Variable
from secondsite.sites.records.stays import Stays

PLANS_KEPT = 3  # the number of plans that are ranked beside no treatment and usual care
SEARCH_ROUNDS = 4
SEARCH_PATHS = 8
RARE_MARGIN = 1.25  # the search stays this factor above RARE, because it sees few paths
RARITY_WEIGHT = 100.0  # the penalty on rare choices, which is meant to outweigh any gain
MIN_GAIN = 1e-4  # the least gain for which a plan is changed
DOSE_MULTIPLES = (0.5, 1.0, 2.0)  # the doses that are tried, as multiples of the usual dose


@dataclass(frozen=True)
class Ranked:
    """The scores of K plans at each of O origins.

    The plans are the FOUND best ones, then no treatment, and then usual care.
    """

    doses: np.ndarray  # (O, K, H, A) in own units; for usual care, their mean
    score: np.ndarray  # (O, K, 3) the mean over steps, with its interval; lower is better
    difference: np.ndarray  # (O, K, 3) the score minus that of usual care, with its interval
    rare: np.ndarray  # (O, K) whether usual care seldom makes one of the plan's choices


@dataclass(frozen=True)
class Planner:
    """A search for the plan of `steps` steps that scores best within the limits."""

    twin: TwinModel
    steps: int
    limits: Limits
    target: TargetRange | None  # without one, the aim is a low risk
    allow_rare: bool

    def run(self, stays: Stays, rows: np.ndarray, paths: int, seed: int) -> Iterator[Ranked]:
        """Yield the scored plans for these rows of the stays, in chunks.

        The final scores use other random draws than the search did, so a plan gets no credit for
        having suited the search's draws by chance.
        """
        network = self.twin.network
        searching = shared_draws(network, self.steps, SEARCH_PATHS, seed + 1)
        scoring = shared_draws(network, self.steps, paths, seed)

        def work(origins: Origins) -> Ranked:
            return self._rank(origins, self._search(origins, searching), scoring)

        return each_chunk(work, network, stays, rows, paths, "Planning")

    def _search(self, origins: Origins, draws: PathNoise) -> np.ndarray:
        """Return the best plans (O, FOUND, H, A) that a local search finds.

        Each round tries every change of one dose in the best plan so far, and then tries plans that
        combine the changes which helped.
        """
        given = [variable for variable in self.twin.network.variables if variable.treatment]
        levels = [_levels(*pair) for pair in zip(given, self.limits.dose, strict=True)]
        tried = self._starts(origins, draws, levels)
        losses, each = self._loss(origins, tried, draws), np.arange(len(tried))
        has_choice = any(len(doses) > 1 for doses in levels)
        for _ in range(SEARCH_ROUNDS if has_choice else 0):
            best, lowest = tried[each, losses.argmin(1)], losses.min(1)
            moves = _single_changes(best, levels)
            gains = lowest[:, None] - self._loss(origins, moves, draws)
            combined = np.stack(
                [self._combined(*one) for one in zip(best, moves, gains, strict=True)]
            )
            tried = np.concatenate([tried, combined], axis=1)
            losses = np.concatenate([losses, self._loss(origins, combined, draws)], axis=1)
            if (losses.min(1) >= lowest).all():
                break
        return np.stack([_best_distinct(*one) for one in zip(tried, losses, strict=True)])

    def _starts(self, origins: Origins, draws: PathNoise, levels: list[np.ndarray]) -> np.ndarray:
        """Return the two plans (O, 2, H, A) from which the search starts.

        The first is no treatment. The second is the median of usual care, or no treatment again if
        that exceeds the limits.
        """
        shape = len(origins.index), 1, self.steps, len(levels)
        scaled = self._paths(origins, np.full(shape, np.nan), draws).doses.sort(2).values
        usual = self._in_units(scaled[:, :, SEARCH_PATHS // 2]).transpose(1, 0, 2)
        for at, doses in enumerate(levels):
            usual[..., at] = doses[np.abs(usual[..., at, None] - doses).argmin(-1)]
        return np.stack([0 * usual, usual * self.limits.allow(usual)[:, None, None]], axis=1)

    def _combined(self, plan: np.ndarray, moves: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Return plans that combine the single changes in `moves`, as if their gains added up.

        Some make the best 1, 2, 4, ... changes to `plan`. As that plan may already have used up the
        limits, two more are built from nothing: one takes the doses in order of gain, and the other
        in order of gain per unit of cost.
        """
        cells = (moves != plan).reshape(len(moves), -1).argmax(1)
        doses = moves.reshape(len(moves), -1)[np.arange(len(moves)), cells]
        changed = self._changed(plan, cells, doses, gains)
        counts = 2 ** np.arange(int(np.ceil(np.log2(plan.size))) + 1)
        found = [changed[min(count, len(changed) - 1)] for count in counts.tolist()]

        gain_without = 0 * plan.ravel()
        gain_without[cells[doses == 0]] = gains[doses == 0]
        cells, doses = np.r_[cells, np.arange(plan.size)], np.r_[doses, plan.ravel()]
        gains = np.r_[gains, np.zeros(plan.size)] - gain_without[cells]
        costs = np.abs(doses) * self.limits.price[cells % plan.shape[1]]
        for weights in (np.ones(len(costs)), costs.clip(1e-9)):
            found.append(self._changed(0 * plan, cells, doses, gains, weights)[-1])
        return np.stack(found)

    def _changed(
        self,
        plan: np.ndarray,
        cells: np.ndarray,
        doses: np.ndarray,
        gains: np.ndarray,
        weights: np.ndarray | float = 1.0,
    ) -> list[np.ndarray]:
        """Apply the helpful changes that the limits allow, in order of gain divided by weight.

        Change i sets the dose at the flat position `cells[i]` to `doses[i]`. Return the original
        plan, followed by the plan after each change.
        """
        made, reached = [plan], np.full(plan.size, MIN_GAIN)
        for at in np.argsort(-gains / weights, kind="stable"):
            if gains[at] > reached[cells[at]]:
                changed = made[-1].copy()
                changed.flat[cells[at]] = doses[at]
                if self.limits.allow(changed):
                    made.append(changed)
                    reached[cells[at]] = gains[at]
        return made

    def _loss(self, origins: Origins, plans: np.ndarray, draws: PathNoise) -> np.ndarray:
        """Return what the search minimises, with shape (O, C), for C candidate plans (O, C, H, A).

        It is the mean score, plus a penalty on rare choices unless those are allowed.
        """
        at_once = fitting(CPU_PATHS, self.twin.network)
        losses, together = [], max(1, at_once // (SEARCH_PATHS * len(plans)))
        for start in range(0, plans.shape[1], together):
            paths = self._paths(origins, plans[:, start : start + together], draws)
            loss = self._score(paths).mean(1).cpu().double()
            if not self.allow_rare:
                rarity = (RARE_MARGIN * RARE / paths.chance.clamp(min=1e-6)).log().relu()
                loss += RARITY_WEIGHT * rarity.sum((0, 2)).cpu()
            losses.append(loss.view(len(plans), -1).numpy())
        return np.concatenate(losses, axis=1)

    def _paths(self, origins: Origins, plans: np.ndarray, draws: PathNoise) -> Paths:
        """Simulate the plans (O, C, H, A), treating each pair of origin and plan as one origin."""
        network, each = self.twin.network, np.arange(len(plans)).repeat(plans.shape[1])
        repeated = Origins(each, origins.twin_state.map(itemgetter(each)), origins.doses[each])
        doses = torch.from_numpy(plans).flatten(0, 1).transpose(0, 1).to(origins.doses)
        return run_paths(network, repeated, network.scaling.scale_plan(doses), draws)

    def _score(self, paths: Paths) -> Tensor:
        """Return each path's score (O, P), for which lower is better.

        It is the mean over steps of the risk, or of the distance from the target range in spreads.
        """
        if self.target is None:
            return self.twin.calibrated(paths.logits).sigmoid().mean(0)
        values = self.twin.network.scaling.in_units(paths.values)[..., self.target.variable]
        outside = values - values.clamp(self.target.low, self.target.high)
        return outside.abs().mean(0) / self._unit

    @property
    def _unit(self) -> float:
        """The factor that converts a score to the target variable's own units."""
        return float(self.twin.network.scaling.unit[self.target.variable]) if self.target else 1.0

    def _in_units(self, doses: Tensor) -> np.ndarray:
        return self.twin.network.scaling.doses_in_units(doses).cpu().double().numpy()

    def _rank(self, origins: Origins, found: np.ndarray, draws: PathNoise) -> Ranked:
        """Score the plans that were found, together with no treatment and usual care."""
        none = np.zeros_like(found[:, :1])
        plans = np.concatenate([found, none, none + np.nan], axis=1)
        scores, rare = [], []
        for plan in plans.transpose(1, 0, 2, 3):
            paths = self._paths(origins, plan[:, None], draws)
            scores.append(self._score(paths) * self._unit)
            rare.append((paths.chance < RARE).any(2).any(0))
        plans[:, -1] = self._in_units(paths.doses).mean(2).transpose(1, 0, 2)
        score = torch.stack(scores, dim=-1)
        own, difference = (
            around_mean(over_paths(s)).permute(1, 2, 0).cpu().numpy()
            for s in (score, score - score[..., -1:])
        )
        return Ranked(plans, own, difference, torch.stack(rare, dim=1).cpu().numpy())


def _levels(treatment: Variable, most: float) -> np.ndarray:
    """Return the doses to try: 0, and others within both the range of training and `most`."""
    sizes = [float(f"{level * treatment.spread:.4g}") for level in DOSE_MULTIPLES]
    doses = np.outer([1, -1], sizes).clip(-most, most).clip(treatment.low, treatment.high)
    return np.unique([0, *doses[np.abs(doses) <= most]])


def _single_changes(plans: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """Return every plan (O, C, H, A) that differs from its origin's plan in one dose."""
    changed = []
    for at, doses in enumerate(levels):
        for step in range(plans.shape[1]):
            place = np.searchsorted(doses, plans[:, step, at])
            for shift in range(1, len(doses)):
                changed.append(plans.copy())
                changed[-1][:, step, at] = doses[(place + shift) % len(doses)]
    return np.stack(changed, axis=1)


def _best_distinct(plans: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Return the FOUND best different plans. If there are fewer, the last is repeated."""
    distinct = np.unique(plans.reshape(len(plans), -1), axis=0, return_index=True)[1]
    best = distinct[np.argsort(losses[distinct], kind="stable")]
    return plans[best[np.arange(PLANS_KEPT).clip(max=len(best) - 1)]]

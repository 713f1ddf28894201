"""Search the doses of the next steps for a patient, and rank what is found."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from secondsite.data.stays.stays import Stays
from secondsite.models.twin.draws import PathNoise, shared_draws
from secondsite.models.twin.inputs.limits import Limits, TargetRange
from secondsite.models.twin.model import Twin
from secondsite.models.twin.origins import CPU_PATHS, Origins, each_chunk
from secondsite.models.twin.paths import RARE, Paths, around_mean, over_paths, run_paths
from secondsite.models.variables import Variable

FOUND = 3  # plans that are ranked beside no treatment and usual care
ROUNDS = 4
SEARCH_PATHS = 8
CAUTION = 1.25  # the search keeps so far above RARE, since it sees few paths
RARITY_WEIGHT = 100.0  # against a risk or a distance in spreads: more than any gain
WORTH = 1e-4  # the least gain for which a plan is changed
LEVELS = (0.5, 1.0, 2.0)  # the doses that are tried, in usual doses


@dataclass(frozen=True)
class Ranked:
    """For O origins, K plans: the FOUND ones, no treatment, and usual care."""

    doses: np.ndarray  # (O, K, H, A) in own units; for usual care, their mean
    score: np.ndarray  # (O, K, 3) the mean over steps, with its interval; lower is better
    difference: np.ndarray  # (O, K, 3) from usual care
    rare: np.ndarray  # (O, K)


@dataclass(frozen=True)
class Planner:
    twin: Twin
    steps: int
    limits: Limits
    target: TargetRange | None  # without one, the aim is a low risk
    allow_rare: bool

    def run(self, stays: Stays, rows: np.ndarray, paths: int, seed: int) -> Iterator[Ranked]:
        """Other draws judge the plans than chose them, so that luck in the search earns nothing."""
        network = self.twin.network
        searching = shared_draws(network, self.steps, SEARCH_PATHS, seed + 1)
        judging = shared_draws(network, self.steps, paths, seed)

        def work(origins: Origins) -> Ranked:
            return self._rank(origins, self._search(origins, searching), judging)

        return each_chunk(work, network, stays, rows, paths, "Planning")

    def _search(self, origins: Origins, draws: PathNoise) -> np.ndarray:
        """(O, FOUND, H, A). Each round tries every change of one dose in the best plan so far, and
        then plans that join the changes which gained."""
        given = [variable for variable in self.twin.network.variables if variable.treatment]
        levels = [_levels(*pair) for pair in zip(given, self.limits.dose, strict=True)]
        tried = self._starts(origins, draws, levels)
        losses, each = self._loss(origins, tried, draws), np.arange(len(tried))
        for _ in range(ROUNDS if any(len(doses) > 1 for doses in levels) else 0):
            best, lowest = tried[each, losses.argmin(1)], losses.min(1)
            moves = _single_changes(best, levels)
            gains = lowest[:, None] - self._loss(origins, moves, draws)
            joined = np.stack([self._joined(*one) for one in zip(best, moves, gains, strict=True)])
            tried = np.concatenate([tried, joined], axis=1)
            losses = np.concatenate([losses, self._loss(origins, joined, draws)], axis=1)
            if (losses.min(1) >= lowest).all():
                break
        return np.stack([_best_distinct(*one) for one in zip(tried, losses, strict=True)])

    def _starts(self, origins: Origins, draws: PathNoise, levels: list[np.ndarray]) -> np.ndarray:
        """(O, 2, H, A): no treatment, and what usual care mostly gives if the limits allow it."""
        shape = len(origins.index), 1, self.steps, len(levels)
        scaled = self._paths(origins, np.full(shape, np.nan), draws).doses.sort(2).values
        usual = self._in_units(scaled[:, :, SEARCH_PATHS // 2]).transpose(1, 0, 2)
        for at, doses in enumerate(levels):
            usual[..., at] = doses[np.abs(usual[..., at, None] - doses).argmin(-1)]
        return np.stack([0 * usual, usual * self.limits.allow(usual)[:, None, None]], axis=1)

    def _joined(self, plan: np.ndarray, moves: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Take the gains as additive. Make the best 1, 2, 4, ... changes to the plan; and, since
        the limits may be spent already, build it anew by gain and by gain for its cost."""
        cells = (moves != plan).reshape(len(moves), -1).argmax(1)
        doses, dropping = (
            moves.reshape(len(moves), -1)[np.arange(len(moves)), cells],
            0 * plan.ravel(),
        )
        changed = self._changed(plan, cells, doses, gains)
        counts = 2 ** np.arange(int(np.ceil(np.log2(plan.size))) + 1)
        found = [changed[min(count, len(changed) - 1)] for count in counts.tolist()]

        dropping[cells[doses == 0]] = gains[doses == 0]
        cells, doses = np.r_[cells, np.arange(plan.size)], np.r_[doses, plan.ravel()]
        gains = np.r_[gains, np.zeros(plan.size)] - dropping[cells]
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
        """The plan after each change that the limits allow, in the order of gain for weight."""
        made, reached = [plan], np.full(plan.size, WORTH)
        for at in np.argsort(-gains / weights, kind="stable"):
            if gains[at] > reached[cells[at]]:
                changed = made[-1].copy()
                changed.flat[cells[at]] = doses[at]
                if self.limits.allow(changed):
                    made.append(changed)
                    reached[cells[at]] = gains[at]
        return made

    def _loss(self, origins: Origins, plans: np.ndarray, draws: PathNoise) -> np.ndarray:
        """(O, C) of plans (O, C, H, A)."""
        losses, together = [], max(1, CPU_PATHS // (SEARCH_PATHS * len(plans)))
        for start in range(0, plans.shape[1], together):
            paths = self._paths(origins, plans[:, start : start + together], draws)
            rarity = (CAUTION * RARE / paths.chance.clamp(min=1e-6)).log().relu().sum((0, 2))
            loss = self._score(paths).mean(1).cpu().double()
            loss += RARITY_WEIGHT * (not self.allow_rare) * rarity.cpu()
            losses.append(loss.view(len(plans), -1).numpy())
        return np.concatenate(losses, axis=1)

    def _paths(self, origins: Origins, plans: np.ndarray, draws: PathNoise) -> Paths:
        """From O · C origins."""
        network, each = self.twin.network, np.arange(len(plans)).repeat(plans.shape[1])
        repeated = Origins(each, origins.moment.map(itemgetter(each)), origins.doses[each])
        doses = torch.from_numpy(plans).flatten(0, 1).transpose(0, 1).to(origins.doses)
        return run_paths(network, repeated, network.scaling.scale_plan(doses), draws)

    def _score(self, paths: Paths) -> Tensor:
        """(O, P) the mean over steps of the risk, or of the spreads outside the target range."""
        if self.target is None:
            return self.twin.calibrated(paths.logits).sigmoid().mean(0)
        values = self.twin.network.scaling.in_units(paths.values)[..., self.target.variable]
        outside = values - values.clamp(self.target.low, self.target.high)
        return outside.abs().mean(0) / self._unit

    @property
    def _unit(self) -> float:
        return float(self.twin.network.scaling.unit[self.target.variable]) if self.target else 1.0

    def _in_units(self, doses: Tensor) -> np.ndarray:
        return self.twin.network.scaling.doses_in_units(doses).cpu().double().numpy()

    def _rank(self, origins: Origins, found: np.ndarray, draws: PathNoise) -> Ranked:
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
    """0, and doses within both the range of training and the limit."""
    sizes = [float(f"{level * treatment.spread:.4g}") for level in LEVELS]
    doses = np.outer([1, -1], sizes).clip(-most, most).clip(treatment.low, treatment.high)
    return np.unique([0, *doses[np.abs(doses) <= most]])


def _single_changes(plans: np.ndarray, levels: list[np.ndarray]) -> np.ndarray:
    """(O, C, H, A): each plan (O, H, A) with any one dose changed."""
    changed = []
    for at, doses in enumerate(levels):
        for step in range(plans.shape[1]):
            place = np.searchsorted(doses, plans[:, step, at])
            for shift in range(1, len(doses)):
                changed.append(plans.copy())
                changed[-1][:, step, at] = doses[(place + shift) % len(doses)]
    return np.stack(changed, axis=1)


def _best_distinct(plans: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """The FOUND best. If there are fewer, the last is repeated."""
    distinct = np.unique(plans.reshape(len(plans), -1), axis=0, return_index=True)[1]
    best = distinct[np.argsort(losses[distinct], kind="stable")]
    return plans[best[np.arange(FOUND).clip(max=len(best) - 1)]]

"""Search for the best doses over a patient's next steps, and rank the plans that are found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isnan
from operator import itemgetter
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secondsite.arguments import Amounts, Sources
from secondsite.disclosure import shown
from secondsite.errors import InputError, require_range, suggestion
from secondsite.forecasting.inputs import (
    USUAL_CELL,
    ForecastOptions,
    origin_rows,
    read_stays,
    require_treatments,
)
from secondsite.learners.twin.batches import fitting
from secondsite.learners.twin.effects import ERROR_DRAWS, errors
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.paths import (
    CPU_PATHS,
    RARE,
    Origins,
    PathNoise,
    Paths,
    around_mean,
    each_chunk,
    over_paths,
    run_paths,
    shared_draws,
)
from secondsite.learners.twin.routes import Route, routes_to
from secondsite.learners.twin.settings import ASSUMES
from secondsite.learners.variables import Variable
from secondsite.metrics.bootstrap import Z
from secondsite.notices import notice
from secondsite.sites.records.levels import Level
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.tables.durations import bare_number, duration_words

NO_TREATMENT, USUAL_CARE = "no treatment", "usual care"
ROUNDING_TOLERANCE = 1e-6  # a sum may exceed its limit by this share
PLANS_KEPT = 3  # the number of plans that are ranked beside no treatment and usual care
SEARCH_ROUNDS = 4
SEARCH_PATHS = 8
RARE_MARGIN = 1.25  # the search stays this factor above RARE, because it sees few paths
RARITY_WEIGHT = 100.0  # the penalty on rare choices, which is meant to outweigh any gain
MIN_GAIN = 1e-4  # the least gain for which a plan is changed
DOSE_MULTIPLES = (0.5, 1.0, 2.0)  # the doses that are tried, as multiples of the usual dose


@dataclass(frozen=True)
class DoseLimits:
    """The limits on A treatments, in their units."""

    dose: np.ndarray  # (A,) the largest dose at one step
    total: np.ndarray  # (A,) the largest total over all steps
    price: np.ndarray  # (A,) the cost of one unit
    budget: float  # the most that a whole plan may cost

    @classmethod
    def of(
        cls,
        usual: Mapping[str, float],
        dose: Amounts,
        total: Amounts,
        cost: Amounts,
        budget: float | None,
    ) -> Self:
        """Read the limits from the user's arguments.

        `usual` gives each treatment's usual dose, which costs 1 unless `cost` sets a price.
        """
        require_treatments(usual, "A search for plans")
        if words := [name.variable for name in usual if isinstance(name, Level)]:
            raise InputError(
                f"Only doses can be searched, and the treatment {words[0]} is recorded as words. "
                "Compare its choices as plans of a forecast, or train with it as a number."
            )
        require_range("budget", budget, 0)
        unlimited = dict.fromkeys(usual, inf)
        prices = {name: 1 / (amount or 1) for name, amount in usual.items()}
        return cls(
            _amounts("`max_dose`", dose, unlimited),
            _amounts("`max_total`", total, unlimited),
            _amounts("`cost`", cost, prices),
            inf if budget is None else budget,
        )

    def cost(self, plans: np.ndarray) -> np.ndarray:
        """Return the cost of each of the plans (..., H, A)."""
        return np.abs(plans).sum(-2) @ self.price

    def allow(self, plans: np.ndarray) -> np.ndarray:
        """Tell whether each plan (..., H, A) keeps to the limits on totals and cost."""
        within = (np.abs(plans).sum(-2) <= self.total * (1 + ROUNDING_TOLERANCE)).all(-1)
        return within & (self.cost(plans) <= self.budget * (1 + ROUNDING_TOLERANCE))


@dataclass(frozen=True)
class TargetRange:
    """The range in which a plan should keep one variable."""

    name: str
    variable: int  # its position among the measured variables
    low: float
    high: float

    @classmethod
    def of(cls, text: str, positions: Mapping[str, int]) -> Self:
        """Read a range such as "MAP=65:90", in which either end may be left out.

        `positions` gives the position of each variable that the model forecasts.
        """
        name, _, ends = text.rpartition("=")
        low, mark, high = (part.strip() for part in ends.partition(":"))
        if not (name and mark and (low or high)):
            raise InputError(f"`target='{text}'` is no range. Write it as MAP=65:90 or Lactate=:2.")
        name = _known("`target`", name, positions, "a variable that the model forecasts")
        least, most = _number("`target`", low or -inf), _number("`target`", high or inf)
        if least > most or inf in (least, -most):
            raise InputError(f"`target='{text}'` holds no value. Put its lower end first.")
        return cls(name, positions[name], least, most)


def _amounts(argument: str, given: Amounts, defaults: Mapping[str, float]) -> np.ndarray:
    """Return an amount (A,) for each treatment: the one that was given, or else its default."""
    texts = [given] if isinstance(given, str) else given or ()
    pairs = texts.items() if isinstance(texts, Mapping) else [str(t).rsplit("=", 1) for t in texts]
    found: dict[str, float] = {}
    for name, *amount in pairs:
        if not amount:
            raise InputError(f"{argument}: {name!r} has no amount. Write it as TREATMENT=AMOUNT.")
        known = _known(argument, str(name), defaults, "one of the model's treatments")
        if known in found:
            raise InputError(f"{argument} names {known} twice. Give it once.")
        found[known] = _number(argument, amount[0])
        if not 0 <= found[known] < inf:
            raise InputError(f"{argument} of {known} must be a number from 0 up, not {amount[0]}.")
    return np.array(list({**defaults, **found}.values()), float)


def _known(argument: str, name: str, known: Mapping[str, float], what: str) -> str:
    """Return the model's spelling of a name, or raise an error that says it is not `what`."""
    for candidate in known:
        if str(candidate).casefold() == name.strip().casefold():
            return candidate
    raise InputError(f"{argument}: {name!r} is not {what}. {suggestion(name, known)}")


def _number(argument: str, text: object) -> float:
    try:
        if not isnan(number := float(str(text))):
            return number
    except ValueError:
        pass
    raise InputError(f"{argument}: {text!r} is not a number. Write it with a decimal point.")


@dataclass(frozen=True)
class FoundPlans:
    """What a search found at one site, and what a report says of the search."""

    best: pl.DataFrame  # the content of plan.csv
    ranking: pl.DataFrame  # the content of ranking.csv
    target: TargetRange | None
    settings: dict[str, object]
    simulated: bool
    unit: str  # "stay" or "record"
    min_cell_count: int


def search_plans(
    twin: TwinModel,
    site: Sources,
    options: ForecastOptions,
    limits: DoseLimits,
    target: str | None,
    allow_rare: bool,
) -> FoundPlans:
    """Search each stay's doses for the lowest risk, or to keep a measurement within `target`."""
    treatments = list(twin.treatments)
    options.hours_ahead(twin.network.settings)  # for its notice of too long a plan
    measured = twin.network.measurements
    positions = {variable.name: at for at, variable in enumerate(measured) if variable.dynamic}
    aim = None if target is None else TargetRange.of(target, positions)
    read = read_stays(twin, site, causal=True)
    stays, least = read.data, read.data.limits.min_cell_count
    rows = origin_rows(stays, options.at, read.name)
    keys = stays.keys().select("id", "time")[rows]
    if keys["id"].is_duplicated().any():
        raise InputError("A plan starts from one time in each stay. Give `at` one time.")

    twin.note_uncorrected(np.full(len(treatments), True))
    planner = Planner(twin, options.steps, limits, aim, allow_rare)
    chunks = [
        vars(chunk).values() for chunk in planner.run(stays, rows, options.paths, options.seed)
    ]
    ranked = Ranked(*map(np.concatenate, zip(*chunks, strict=True)))
    chosen = _choose(ranked, limits, allow_rare)
    forced = (chosen <= PLANS_KEPT) & (ranked.difference[np.arange(len(chosen)), chosen, 2] >= 0)
    for which, what in (
        (
            chosen > PLANS_KEPT,
            "are left to usual care, since every plan within the limits is rare, or has no gain "
            "beyond the model's own error",
        ),
        (forced, "have a plan with no clear gain over usual care, which would exceed the limits"),
    ):
        if which.any():
            count = shown(int(which.sum()), least, len(chosen))
            notice(f"{'Some' if isinstance(count, str) else f'{count:,}'} {stays.unit}(s) {what}.")
    best = _best_plans(keys["id"], ranked, chosen, treatments)
    ranking = _ranking(keys, ranked, chosen, limits, treatments)

    start = f"each {stays.unit}'s last step" if options.at is None else str(options.at)
    if bare_number(start) is not None:
        start = f"{start} hours" if stays.clock.dated else stays.clock.moment(start)
    settings: dict[str, object] = {"steps": options.steps, "at": start}
    if gap := twin.network.settings.usual_gap:
        settings["a step"] = duration_words(gap, rough=True)
    elif stays.clock.step != VISIT:
        settings["a step"] = duration_words(stays.clock.step)
    settings |= {"budget": limits.budget, "allow rare": allow_rare}
    settings |= {"paths": options.paths, "seed": options.seed}
    for name, *amounts in zip(treatments, limits.dose, limits.total, limits.price, strict=True):
        settings[name] = "at most {:g} a step and {:g} in all; a unit costs {:g}".format(*amounts)
    simulated = read.simulated or twin.card.simulated
    return FoundPlans(best, ranking, aim, settings, simulated, stays.unit, least)


@dataclass(frozen=True)
class Ranked:
    """The scores of K plans at each of O origins.

    The plans are the PLANS_KEPT best ones, then no treatment, and then usual care.
    """

    doses: np.ndarray  # (O, K, H, A) in the treatments' units; for usual care, their mean
    score: np.ndarray  # (O, K, 3) the mean over steps, with its interval; lower is better
    difference: np.ndarray  # (O, K, 3) the mean score minus usual care's, with its 95% interval
    rare: np.ndarray  # (O, K) whether usual care seldom makes one of the plan's choices


@dataclass(frozen=True)
class Planner:
    """A search for the plan of `steps` steps that scores best within the limits."""

    twin: TwinModel
    steps: int
    limits: DoseLimits
    target: TargetRange | None  # without one, the aim is a low risk
    allow_rare: bool

    def run(self, stays: Stays, rows: np.ndarray, paths: int, seed: int) -> Iterator[Ranked]:
        """Yield the scored plans for these rows of the stays, in chunks.

        The final scores use other random draws than the search did, so a plan gets no credit for
        having suited the search's draws by chance.
        """
        network, correction = self.twin.network, self.twin.correction_in_use
        steps = len(self._route.hours) if self._route else self.steps
        searching, scoring = (
            correction.applied(network, shared_draws(network, steps, count, seed + later))
            for count, later in ((SEARCH_PATHS, 1), (paths, 0))
        )
        varied = correction.varied(network, scoring)

        def work(origins: Origins) -> Ranked:
            found = self._without_doubtful(origins, self._search(origins, searching), varied)
            return self._rank(origins, found, scoring, varied)

        return each_chunk(work, network, stays, rows, paths, "Planning")

    @cached_property
    def _route(self) -> Route | None:
        """The visits that a twin of visits simulates, with one at the end of each step."""
        usual, every = self.twin.network.settings.usual_gap, np.full(len(self.limits.dose), True)
        steps, gaps = np.arange(self.steps) + 1.0, self.twin.correction_in_use.gaps(every)
        return routes_to(usual * steps, [steps[:, None, None]], usual, gaps)[-1] if usual else None

    def _without_doubtful(
        self, origins: Origins, plans: np.ndarray, varied: PathNoise
    ) -> np.ndarray:
        """Take out of the plans (O, K, H, A) each treatment whose own gain is within the error."""
        for plan in plans.swapaxes(0, 1):
            scores = self._score(self._paths(origins, plan[:, None], varied))
            for at in np.flatnonzero(plan.any((0, 1))):
                without = np.where(np.arange(plan.shape[-1]) == at, 0, plan)
                other = self._score(self._paths(origins, without[:, None], varied))
                gains = other - scores
                doubtful = gains[:, :ERROR_DRAWS].mean(1) < Z * errors(gains[..., None])[1][:, 0]
                plan[doubtful.cpu().numpy(), :, at] = 0
                scores = torch.where(doubtful[:, None], other, scores)
        return plans

    def _search(self, origins: Origins, draws: PathNoise) -> np.ndarray:
        """Return the best plans (O, PLANS_KEPT, H, A) that a local search finds.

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
        doses, route = network.scaling.scale_plan(doses), self._route
        if route is None:
            return run_paths(network, repeated, doses, draws)
        hours = torch.from_numpy(route.hours[:, None]).to(doses)
        paths = run_paths(network, repeated, doses[route.plan_step], draws, hours)
        ends = np.flatnonzero(np.diff(route.plan_step, append=self.steps)).tolist()
        return replace(
            paths, values=paths.values[ends], logits=paths.logits[ends], doses=paths.doses[ends]
        )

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
        """The factor that converts a score to the target variable's units."""
        return float(self.twin.network.scaling.unit[self.target.variable]) if self.target else 1.0

    def _in_units(self, doses: Tensor) -> np.ndarray:
        return self.twin.network.scaling.doses_in_units(doses).cpu().double().numpy()

    def _rank(
        self, origins: Origins, found: np.ndarray, draws: PathNoise, varied: PathNoise
    ) -> Ranked:
        """Score the plans that were found, together with no treatment and usual care."""
        none = np.zeros_like(found[:, :1])
        plans = np.concatenate([found, none, none + np.nan], axis=1)
        scores, with_errors, rare = [], [], []
        for plan in plans.transpose(1, 0, 2, 3):
            paths = self._paths(origins, plan[:, None], draws)
            scores.append(self._score(paths))
            with_errors.append(self._score(self._paths(origins, plan[:, None], varied)))
            rare.append((paths.chance < RARE).any(2).any(0))
        plans[:, -1] = self._in_units(paths.doses).mean(2).transpose(1, 0, 2)
        score, other = (torch.stack(each, dim=-1) * self._unit for each in (scores, with_errors))
        each, error = score - score[..., -1:], errors(other - other[..., -1:])[1]
        mean, sampling = each.mean(1), each.var(1, correction=0) / each.shape[1]
        margin = Z * (error.square() + sampling).sqrt()
        summary, difference = (
            triple.permute(1, 2, 0).cpu().numpy()
            for triple in (
                around_mean(over_paths(score)),
                torch.stack([mean, mean - margin, mean + margin]),
            )
        )
        return Ranked(plans, summary, difference, torch.stack(rare, dim=1).cpu().numpy())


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
    """Return the PLANS_KEPT best different plans. If there are fewer, the last is repeated."""
    distinct = np.unique(plans.reshape(len(plans), -1), axis=0, return_index=True)[1]
    best = distinct[np.argsort(losses[distinct], kind="stable")]
    return plans[best[np.arange(PLANS_KEPT).clip(max=len(best) - 1)]]


def _choose(ranked: Ranked, limits: DoseLimits, allow_rare: bool) -> np.ndarray:
    """Return the place (O,) of the best found plan or of no treatment, or else that of usual care.

    A plan must not be rare. If usual care keeps to the limits on average, a plan must also gain
    more over it than the error of that gain.
    """
    usual = ranked.doses[:, -1]
    allowed = limits.allow(usual) & (np.abs(usual) <= limits.dose).all((1, 2))
    doubtful = allowed[:, None] & (ranked.difference[..., 2] >= 0)
    scores = np.where(doubtful | (ranked.rare & (not allow_rare)), np.inf, ranked.score[..., 0])
    scores[:, -1] = np.finfo(scores.dtype).max
    none_as_good = scores[:, PLANS_KEPT] <= scores.min(1)
    return np.where(none_as_good, PLANS_KEPT, scores.argmin(1))


def _ranking(
    keys: pl.DataFrame,
    ranked: Ranked,
    chosen: np.ndarray,
    limits: DoseLimits,
    treatments: list[str],
) -> pl.DataFrame:
    """List each stay's plans from the best down. One that was found twice, or that gives no
    treatment, stands once."""
    doses = ranked.doses
    listed = np.full(ranked.rare.shape, True)
    for at in range(PLANS_KEPT):
        twice = (doses[:, :at] == doses[:, at, None]).all((2, 3)).any(1)
        listed[:, at] = (doses[:, at].any((1, 2)) & ~twice) | (chosen == at)
    stay, k = np.nonzero(listed)
    figures = np.concatenate([ranked.score, ranked.difference], axis=-1)[stay, k].T
    headings = "score", "lower", "upper", "difference", "difference_lower", "difference_upper"
    frame = keys[stay].with_columns(
        plan=pl.Series(["found"] * PLANS_KEPT + [NO_TREATMENT, USUAL_CARE]).gather(k),
        chosen=(chosen[stay] == k).astype(np.int8),
        **dict(zip(headings, figures, strict=True)),
        cost=limits.cost(doses[stay, k]).round(6),
        rare=ranked.rare[stay, k].astype(np.int8),
        **{
            f"doses_{name}": pl.Series([" ".join(f"{d:.4g}" for d in row) for row in given])
            for name, given in zip(treatments, doses[stay, k].transpose(2, 0, 1), strict=True)
        },
        assumes=pl.lit(ASSUMES),
    )
    frame = frame[np.lexsort([figures[0], stay])]
    return frame.insert_column(2, pl.int_range(1, pl.len() + 1).over("id").alias("rank"))


def _best_plans(
    ids: pl.Series, ranked: Ranked, chosen: np.ndarray, treatments: list[str]
) -> pl.DataFrame:
    """Return each stay's chosen doses, as a plan that `forecast` can read."""
    steps, each = ranked.doses.shape[2], np.arange(len(ids))
    stay, doses = each.repeat(steps), ranked.doses[each, chosen].reshape(-1, len(treatments))
    frame = pl.DataFrame({"id": ids.gather(stay), "step": np.tile(np.arange(steps) + 1, len(ids))})
    columns = [pl.Series(name, doses[:, at], pl.Float32) for at, name in enumerate(treatments)]
    if (left := chosen[stay] > PLANS_KEPT).any():
        columns = [column.cast(pl.String).set(pl.Series(left), USUAL_CELL) for column in columns]
    rare = ranked.rare[each, chosen][stay].astype(np.int8)
    return frame.with_columns(*columns, rare=rare, assumes=pl.lit(ASSUMES))

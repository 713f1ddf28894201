"""Keep a regression's coefficients and sums from resting on too few patients.

If some combination a of the columns is 0 for all but one patient, then XᵀWXa is a multiple of that
patient's row, and the coefficients tell their outcome. Counts of the indicators and of their pairs
find the usual cases, before any sum holds a value. Partial leverages find the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secondsite.disclosure import is_small
from secondsite.errors import TooFewPatients
from secondsite.learners.regression.design import Design
from secondsite.learners.regression.likelihood import CUTS, Hazards, symmetric
from secondsite.learners.regression.rows import SiteSums
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT
from secondsite.metrics.sums import Totals, totals_of
from secondsite.notices import notice

PATIENTS_PER_COEFFICIENT = 3  # with fewer, the sums could be solved for their rows
FEWEST_FOR_SUMS = 20
MOST_LEFT_OUT = 0.1  # of a site's patients, to keep them from being singled out
LAST_PERIOD = 6  # times the limit must reach it, so that a single site usually has enough there
ALIKE = 0.3  # two columns whose residuals correlate more than this may share one fault


@dataclass(frozen=True)
class Patients:
    """The total of `SiteSums.patients`."""

    all: int
    with_event: int  # by the horizon
    endings: tuple[int, ...]  # with the label 0 or censored, the event, and a competing event

    @classmethod
    def of(cls, totals: Totals, later: bool = False) -> "Patients":
        everyone, with_event, *endings = totals(SiteSums.patients, later).astype(int).tolist()
        return cls(everyone, with_event, tuple(endings))

    def has_few(self, endings: Sequence[int], limit: int) -> bool:
        """Tell whether few end in any of these ways. The score is a sum of such patients' rows."""
        return any(is_small(self.endings[ending], limit) for ending in endings)


def spans_of(hazards: Hazards | None) -> list[bool]:
    """Return the values of `later` that have coefficients of their own."""
    return [False, True] if hazards and hazards.has_later else [False]


def fewest_patients(design: Design) -> int:
    """Return how many training patients it takes to hide their rows in the sums."""
    return max(PATIENTS_PER_COEFFICIENT * len(design.owners), FEWEST_FOR_SUMS)


def joined_periods(endings: np.ndarray, first: int, last: int, limit: int, tail: int) -> list[int]:
    """Return the periods from `first` to before `last` that start a run of them, so that `limit`
    patients' follow-up ends in each run. The last run takes in all later endings, and has `tail`.

    The sums of two successive periods differ by just the rows that end in them.
    """
    starts = [first]
    for cut in range(first + 1, last):
        if endings[starts[-1], cut] >= limit and endings[cut, -1] >= tail:
            starts.append(cut)
    return starts


def period_starts(
    totals: Totals, horizon: float, timed: bool, limit: int, ties: Sequence[float] = ()
) -> tuple[float, ...]:
    """Choose a new model's periods, which may also end at these `ties`. Stays and visits get none
    beyond the horizon unless enough patients are followed there, and enough of them have each kind
    of event."""
    cuts = np.union1d(CUTS, ties)
    endings, within = totals(SiteSums.endings, horizon * cuts), int(np.searchsorted(cuts, 1))
    tail = LAST_PERIOD * limit
    starts = joined_periods(endings, 0, within if timed else len(cuts) - 1, limit, tail)
    if timed and _can_go_later(Patients.of(totals, later=True), limit):
        starts += joined_periods(endings, within, len(cuts) - 1, limit, tail)
    return tuple(cuts[starts].tolist())


def _can_go_later(patients: Patients, limit: int) -> bool:
    few_events = patients.has_few((EVENT, COMPETING), limit)
    return patients.all >= max(limit, FEWEST_FOR_SUMS) and not few_events


def pair_counts(totals: Totals, later: bool) -> np.ndarray:
    upper = totals(SiteSums.pairs, later)
    return symmetric(upper, int(np.sqrt(2 * len(upper))))


def small_cells(design: Design, counts: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Mark the (G, G) pairs of groups that few patients share, and those of them over which a sum
    of values is taken. The sums over the others hold only the patients' weights."""
    small, valued = (counts > 0) & (counts < limit), design.groups_with_values()
    valued = np.pad(valued, (0, len(counts) - len(valued)))
    return small, small & (valued | valued[:, None])


def rare_indicators(design: Design, counts: np.ndarray, limit: int) -> list[int]:
    """Return the indicators that few patients have or lack, and those that differ in only a few
    from one that is kept, or from its opposite. Their counts decide which of two is kept."""
    size = len(design.indicators)
    (both, first), (second, neither) = (
        counts[: 2 * size, : 2 * size].reshape(2, size, 2, size).swapaxes(1, 2)
    )
    differing = np.array([first + second, both + neither])
    alike = np.logical_or(*((differing > 0) & (differing < limit)))
    kept = np.minimum(both.diagonal(), neither.diagonal()) >= limit
    order = np.lexsort((-(counts[:size] ** 2).sum(1), -both.diagonal()))
    for place, at in enumerate(order):
        kept[at] &= not (alike[at] & kept)[order[:place]].any()
    return design.indicators[~kept].tolist()


@dataclass(frozen=True)
class Leverages:
    """How evenly the patients bear on each of some columns, beside the others."""

    directions: np.ndarray  # X times these are the columns' residuals on the others, of length 1
    lengths: np.ndarray  # by which the directions were divided
    correlations: np.ndarray  # of those residuals
    patients: np.ndarray  # the effective number behind each column: 1 / Σ (partial leverage)²
    lone: int  # the patients with a leverage near 1

    @classmethod
    def of(
        cls, totals: Totals, later: bool, columns: list[int], products: np.ndarray
    ) -> "Leverages":
        """A little is added to XᵀX, which is singular if two columns are the same."""
        values, vectors = np.linalg.eigh(products)
        inverse = 1 / ((values := values.clip(0)) + 1e-9 * values.mean() + 1e-12)
        overlaps = vectors * values * inverse**2 @ vectors.T
        lengths = np.sqrt(overlaps.diagonal()).clip(1e-6)
        directions = vectors * inverse @ vectors.T / lengths
        lone, *sums = totals(SiteSums.leverages, later, columns, directions, lengths)
        total, squares = np.reshape(sums, (2, -1))
        patients = np.where(total > 1e-6, total**2 / squares.clip(1e-30), np.inf)
        return cls(
            directions, lengths, overlaps / np.outer(lengths, lengths), patients, round(lone)
        )

    def few(self, limit: int) -> np.ndarray:
        """Mark the columns that too few patients decide. `limit` patients give nearly `limit`."""
        return self.patients < limit - 0.5


def products_of(totals: Totals, later: bool, columns: list[int]) -> np.ndarray:
    return symmetric(totals(SiteSums.products, later, columns), len(columns))


def decided_by_few(
    totals: Totals, design: Design, later: bool, dropped: list[int], limit: int
) -> tuple[list[int], int]:
    """Add to the columns that are `dropped` until enough patients bear on each of the others.
    Return them, and the patients who still have a leverage near 1.

    The indicators go first, so that no value is summed over a group that they single out.
    """
    owners, lone = design.owners, 0
    for wanted in ([0, *design.indicators.tolist()], range(len(owners))):
        asked = [column for column in wanted if column not in dropped]
        products = products_of(totals, later, asked)
        # Of inputs that share a fault, the values decide which gives way, and not the names.
        sizes = np.bincount(owners[asked] + 1, (products**2).sum(1)).astype(np.float32)
        while True:
            at = np.flatnonzero(~np.isin(asked, dropped))
            columns = np.array(asked)[at].tolist()
            found = Leverages.of(totals, later, columns, products[np.ix_(at, at)])
            chosen, lone = list[int](), found.lone
            few = np.flatnonzero(found.few(limit))[::-1].tolist()
            for one in sorted(few, key=lambda one: sizes[owners[columns[one]] + 1]):
                others = {owners[columns[other]] for other in chosen} | {-1}
                alike = (np.abs(found.correlations[one, chosen]) > ALIKE).any()
                chosen += [] if alike or owners[columns[one]] in others else [one]
            if not chosen:
                break
            for one in chosen:
                dropped = dropped + _to_drop(design, columns[one], dropped)
    return dropped, lone


def _to_drop(design: Design, column: int, dropped: list[int]) -> list[int]:
    """Return the column or, if it is a value's, any terms that the value's spline still has."""
    first = int(np.searchsorted(design.owners, owner := design.owners[column]))
    values = range(first, first + len(design.inputs[owner].scales))
    curved = [at for at in values[1:] if at not in dropped]
    return curved if curved and column in values else [column]


def hide_alone(site: SiteSums, name: str) -> bool:
    """Make a site's own sums keep the rule for a design that it cannot change, or refuse the site.

    The patients whom the columns single out are left out, and so is follow-up that only a few
    reach. Return whether anything was left out.
    """
    totals, design, hazards, limit = totals_of([site]), site.design, site.hazards, site.limit
    before, needed = Patients.of(totals), max(fewest_patients(design), limit)
    advice = "List fewer predictors, or train with `federate` at three hospitals or more."
    if before.all < needed:
        raise TooFewPatients(
            f"{name} is too small: it has {before.all:,} training patient(s), too few to hide "
            f"their rows in a regression with {len(design.owners):,} coefficients, which needs "
            f"{needed:,}. {advice}"
        )
    shortened = False
    while True:
        shortened |= bool(hazards) and _shorten_follow_up(site)
        parts = [later for later in spans_of(hazards) if site.chosen(later).any()]
        if not len(singled := np.concatenate([_singled_out(site, later) for later in parts])):
            break
        site.labelled = site.labelled & ~np.isin(site.patient, singled)
        site.forget()
        if site.patients_among(site.labelled) < (1 - MOST_LEFT_OUT) * before.all:
            raise TooFewPatients(
                f"The model's terms single out too many of the patients of {name}. {advice}"
            )
    after = Patients.of(totals)
    others = [COMPETING] * hazards.competing if hazards else [CENSORED]
    if after.has_few([EVENT, *others], limit):
        raise TooFewPatients(
            f"{name} has under {limit} training patients with one of the outcomes, so its sums "
            "would give their rows away. Train with `federate` at three hospitals or more."
        )
    site.rounds = any(small_cells(design, pair_counts(totals, p), limit)[0].any() for p in parts)
    if after.all < before.all:
        notice(
            f"{name}: a few training patients are left out, because the model's terms single them "
            "out there, as a lone missing value does.",
            name,
        )
    if shortened:
        notice(f"{name}: the longest follow-up is cut short, since few patients reach it.", name)
    return shortened or after.all < before.all


def _singled_out(site: SiteSums, later: bool) -> np.ndarray:
    """Return the patients who decide some column, or whose values some sum holds nearly alone."""
    totals, design, limit = totals_of([site]), site.design, site.limit
    unused = site.hazards.unused_later if site.hazards and later else ()
    columns = [at for at in range(len(design.owners)) if at not in unused]
    found = Leverages.of(totals, later, columns, products_of(totals, later, columns))
    counts = pair_counts(totals, later)
    few = found.few(limit) | np.isin(columns, rare_indicators(design, counts, limit))
    # An indicator that nobody has, or everybody, sets nobody apart.
    size = len(design.indicators)
    constant = design.indicators[~counts.diagonal()[: 2 * size].reshape(2, size).all(0)]
    few &= ~np.isin(columns, constant)
    each = site.residuals(later, columns, found.directions, found.lengths)
    deciding = [who[lone | (shares[:, few] > 1 / (2 * limit)).any(1)] for who, shares, lone in each]
    return np.concatenate(
        [*deciding, site.patients_in(later, small_cells(design, counts, limit)[1])]
    )


def _shorten_follow_up(site: SiteSums) -> bool:
    """Censor everyone where few would be left, and return whether that changed anything.

    In H, those in a run of periods with few endings get the mean of their times.
    """
    assert site.hazards is not None
    totals, hazards, limit = totals_of([site]), site.hazards, site.limit
    cuts = hazards.horizon * np.array([*hazards.starts, np.inf])
    reached = site.endings(cuts)[:, -1] >= limit
    end = cuts[reached.sum()]
    if hazards.timed and not (
        hazards.has_later and _can_go_later(Patients.of(totals, True), limit)
    ):
        end = min(end, hazards.horizon)
    site.last_period = cuts[reached.sum() - 1]
    beyond = site.labelled & (site.labels[:, 0] > end)
    site.labels[beyond] = end, CENSORED, end
    starts = joined_periods(site.endings(cuts), 0, reached.sum(), limit, limit)
    for start, stop in zip(starts, [*starts[1:], reached.sum()], strict=True):
        time = site.labels[:, 0]
        inside = site.labelled & ((time > cuts[start]) | (start == 0)) & (time <= cuts[stop])
        site.labels[inside, 2] = time[inside].mean() if stop > start + 1 else time[inside]
        if stop > start + 1:
            site.blur_entries(cuts[start], cuts[stop], time[inside].mean())
    site.forget()
    return bool(beyond.any()) and (hazards.has_later or not hazards.timed or end < hazards.horizon)

"""Test whether one column's values tell a label, or a time, better than an honest predictor can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.errors import listed

FEWEST = 10  # patients with the event, and without it; of fewer, nothing is said
FEW_VALUES, MOST_LEVELS = 10, 30  # a number with no more values than the latter may be a code

# Youden's index, which is sensitivity + specificity − 1, of the best split of the values.
SUSPICIOUS, COPY, COPY_OF_MANY_VALUES = 0.88, 0.92, 0.96
CERTAIN, LARGE_SHARE = 0.99, 0.2  # the risk in some levels, and their share of the events
NEARLY_CERTAIN = 0.9  # as a leak with errors is, but also an honest test that is very specific
SAME_ORDER, SAME_TIMES = 0.97, 0.15  # a rank correlation with the times, and a share equal to them

# A sign is firm if the data is e⁶, or 400, times as likely under its own figure as under that of a
# very strong honest predictor. Such a predictor has these odds ratios: at a split with no error,
# at one with errors, at the best cut-off among many values, and between the riskiest levels and
# the next, in a category and in a score.
EVIDENCE, HONEST_RISK, HONEST_CORRELATION = 6, 0.85, 0.85
FLAWLESS_RATIO, SPLIT_RATIO, CUT_OFF_RATIO, LEVEL_RATIO, GRADE_RATIO = 50, 100, 250, 20, 50
NEIGHBOURS = 32  # a column is subtracted from so many of those whose medians come next


@dataclass(frozen=True)
class Sign:
    """What a column does that an honest predictor would not."""

    evidence: str
    firm: bool  # whether chance is ruled out


def label_signs(
    values: np.ndarray,
    levels: Sequence[str],
    truth: np.ndarray,
    patient: np.ndarray,
    words: tuple[str, str, str],
    endpoint: bool = False,
) -> Iterator[Sign]:
    """Yield the signs that the filled `values` give away a 0/1 `truth`.

    Args:
        values: Numbers, or the places of `levels`.
        levels: The names of a category's levels.
        truth: Each row's outcome, or NaN.
        patient: Each row's patient. The rows of one patient are evidence only once.
        words: What to call the values, the rows and the event.
        endpoint: Whether the truth is the ending of follow-up, which another endpoint may include.
    """
    masks = [~np.isnan(values) & (truth == y) for y in (1, 0)]
    patients = np.array([np.count_nonzero(np.bincount(patient[mask])) for mask in masks])
    if patients.min() < FEWEST:
        return
    each = [np.unique(values[mask], return_counts=True) for mask in masks]
    if len(distinct := np.union1d(each[0][0], each[1][0])) < 2:
        return
    counts = np.zeros((len(distinct), 2))  # with the event and without it, at each value
    for side, (found, sizes) in enumerate(each):
        counts[np.searchsorted(distinct, found), side] = sizes
    totals = counts.sum(0)
    weights, (view, rows, event) = patients / totals, words

    def sign(chosen: np.ndarray, firm: bool) -> Sign:
        if is_code or by_values:
            names = (levels[int(v)] if levels else f"{v:g}" for v in distinct[chosen])
            which = listed(names) if chosen.sum() == 1 else f"one of {listed(names)}"
        else:
            which = "above a cut-off" if chosen[-1] else "below a cut-off"
        with_, without = counts[chosen].sum(0)
        return Sign(
            f"{view} is {which} in {with_:,.0f} of {totals[0]:,.0f} {rows} with {event}, and in "
            f"{without:,.0f} of {totals[1]:,.0f} without it",
            firm,
        )

    gains, by_values = counts @ ([1, -1] / totals), False
    if is_code := bool(levels) or len(distinct) <= min(MOST_LEVELS, totals.sum() / 5):
        chosen = gains > 0
    else:
        below = gains.cumsum()
        cut = int(np.abs(below).argmax())
        chosen = (np.arange(len(gains)) <= cut) == (below[cut] > 0)
        # Among many values, a few may be codes for the event.
        fatal = (counts[:, 0] * weights[0] >= FEWEST) & (
            counts[:, 0] >= NEARLY_CERTAIN * counts.sum(1)
        )
        if by_values := bool(gains[fatal].sum() > gains[chosen].sum()):
            chosen = fatal
    if (youden := gains[chosen].sum()) >= SUSPICIOUS:
        table = np.array([counts[chosen].sum(0), counts[~chosen].sum(0)]) * weights
        least, ratio = COPY_OF_MANY_VALUES, CUT_OFF_RATIO
        if levels or len(distinct) <= FEW_VALUES:
            least, ratio = COPY, SPLIT_RATIO if table[0, 1] + table[1, 0] else FLAWLESS_RATIO
        yield sign(chosen, youden >= least and _evidence(table, ratio) >= EVIDENCE)
    for side in (0, 1) if is_code else ():
        ordered, ratio = [side, 1 - side], LEVEL_RATIO if levels else GRADE_RATIO
        if found_certain := _certain(counts[:, ordered], weights[ordered], ratio):
            chosen, firm = found_certain
            # Honest predictors often rule an event out. That is a sign only if the label is
            # probably 1 for survival, or if the other levels are mostly the event itself.
            others = counts[~chosen].sum(0)
            if side == 0 or totals[1] < totals[0] / 2:
                yield sign(chosen, firm)
            elif firm and others[0] >= others[1] / 2 and (endpoint or others[0] == totals[0]):
                yield sign(~chosen, endpoint)


def _certain(
    counts: np.ndarray, weights: np.ndarray, ratio: float
) -> tuple[np.ndarray, bool] | None:
    """Find levels in which the first outcome is certain, and that hold a large share of it.

    They must stand apart from the next riskiest, as the top grades of an honest score do not.
    """
    sizes = counts.sum(1)
    risks = counts[:, 0] / sizes
    order, found = np.argsort(-risks, kind="stable"), None
    for least in (NEARLY_CERTAIN, (NEARLY_CERTAIN + CERTAIN) / 2, CERTAIN):
        inside = counts[chosen := risks >= least].sum(0)
        if chosen.all() or inside[0] < max(LARGE_SHARE * counts[:, 0].sum(), FEWEST / weights[0]):
            continue
        others = order[chosen.sum() :]
        nearest = others[: np.searchsorted(sizes[others].cumsum(), inside.sum()) + 1]
        table = np.array([inside, counts[nearest].sum(0)]) * weights
        is_certain = inside[0] >= CERTAIN * inside.sum()
        apart = _evidence(table, ratio if is_certain else SPLIT_RATIO)
        honest = inside.sum() * np.array([HONEST_RISK, 1 - HONEST_RISK])
        if is_certain and min(apart, _log_ratio(inside, honest) * weights[0]) >= EVIDENCE:
            return chosen, True
        if apart >= EVIDENCE / 2:
            found = chosen, False
    return found


def _evidence(table: np.ndarray, ratio: float) -> float:
    """Return the log likelihood ratio by which a 2 × 2 table's odds ratio is over this one."""
    (a, b), (c, d) = table
    if (excess := a * d - ratio * b * c) <= 0:
        return 0
    # The table with the same margins and that ratio has (a − x)(d − x) = ratio · (b + x)(c + x).
    slope = a + d + ratio * (b + c)
    x = 2 * excess / (slope + np.sqrt(slope**2 + 4 * (ratio - 1) * excess))
    return _log_ratio(table, table + x * np.array([[-1, 1], [1, -1]]))


def _log_ratio(observed: np.ndarray, expected: np.ndarray) -> float:
    seen = observed > 0
    return float(observed[seen] @ np.log(observed[seen] / expected[seen]))


def time_signs(
    values: np.ndarray, is_category: bool, entry: np.ndarray, end: np.ndarray, event: np.ndarray
) -> Iterator[Sign]:
    """Yield the signs that `values` give away when follow-up ends.

    Those with the event decide. For the others, the date of entry may honestly tell the end.
    """
    known = ~np.isnan(values) & (end > entry)
    values, entry, end, event = values[known], entry[known], end[known], event[known]
    if event.sum() < FEWEST:
        return
    seen, spans = values[event], end - entry
    for times in (spans, end) if np.ptp(entry) else (spans,):
        if is_category:
            places = seen.astype(int)
            scores = (np.bincount(places, times[event]) / np.bincount(places).clip(1))[places]
        else:
            scores = seen
        found, count = _same_order(scores, times[event])
        count -= len(np.unique(seen)) * is_category
        if found >= SAME_ORDER and (times is spans or found > _same_order(scores, entry[event])[0]):
            yield Sign(
                f"among {len(seen):,} with the event, its order is that of their times (rank "
                f"correlation {found:.2f})",
                _beyond_correlation(found, count, HONEST_CORRELATION),
            )
    if not is_category:
        yield from _equal_times(values, spans, event)


def _same_order(one: np.ndarray, other: np.ndarray) -> tuple[float, int]:
    """Return the size of the rank correlation, as a share of the most that the ties allow, and the
    number of rows that it rests on."""
    varied = min(len(x) - np.unique(x, return_counts=True)[1].max() for x in (one, other))
    if varied < FEWEST - 1:
        return 0, 0
    first, second = (pl.Series(x).rank().to_numpy() - (len(x) + 1) / 2 for x in (one, other))
    product = first @ second
    most = np.sort(first if product > 0 else -first) @ np.sort(second)
    return abs(product) / most, min(len(one), 2 * varied)


def _beyond_correlation(found: float, count: int, honest: float) -> bool:
    """Test by Fisher's z whether a correlation is over an honest one."""
    excess = np.arctanh(min(found, 0.995)) - np.arctanh(honest)
    return bool(excess > 0 and excess**2 * (count - 3) / 2 >= EVIDENCE)


def _equal_times(values: np.ndarray, times: np.ndarray, event: np.ndarray) -> Iterator[Sign]:
    """Find the time of another endpoint, which is the follow-up for some, in whatever unit."""
    positive = values > 0
    if positive.sum() < FEWEST:
        return
    logs, log_times, event = np.log(values[positive]), np.log(times[positive]), event[positive]
    ratios, width = logs - log_times, 0.01
    ordered = np.sort(ratios)
    within = np.searchsorted(ordered, ordered + width) - np.arange(len(ordered))
    unit = ordered[within.argmax() + within.max() // 2]
    equal = abs(ratios - unit) <= width
    by_chance = abs(logs - np.random.default_rng(0).permutation(log_times) - unit) <= width
    never_later = (ratios > unit + width).mean() <= 1 - CERTAIN
    for among, who in ((event, "with the event"), (event | never_later, "in all")):
        count = int(equal[among].sum())
        if count >= max(SAME_TIMES * among.sum(), 2 * FEWEST + 5 * by_chance[among].sum()):
            yield Sign(f"it is the time of follow-up for {count:,} of {among.sum():,} {who}", True)


def ends_of_spans(
    columns: np.ndarray, times: np.ndarray, years: Sequence[float]
) -> Iterator[tuple[int, int]]:
    """Yield the places of two of the (V, N) columns whose difference is the time to the event, such
    as the ages at death and at entry. `years` are the lengths that a year may have in the times."""
    filled = np.flatnonzero((~np.isnan(columns)).sum(1) >= 2 * FEWEST)
    order = filled[np.argsort(np.nanmedian(columns[filled], axis=1))] if len(filled) else filled
    columns = columns[order]
    for lag in range(1, min(len(order), NEIGHBOURS + 1)):
        gaps = columns[lag:] - columns[:-lag]
        for at in np.flatnonzero((gaps < -1).sum(1) <= (1 - CERTAIN) * len(times)):
            known = ~np.isnan(gaps[at])
            gap, time = gaps[at, known], times[known]
            if len(gap) < 2 * FEWEST or not (np.ptp(gap) and np.ptp(time)):
                continue
            found = np.corrcoef(gap, time)[0, 1]
            rounded = np.nanstd(columns[at]) > 2 and any(_in_years(gap, time / y) for y in years)
            if _beyond_correlation(found, len(gap), 0.3 if rounded else SAME_ORDER):
                yield int(order[at + lag]), int(order[at])


def _in_years(gaps: np.ndarray, years: np.ndarray) -> bool:
    """Return whether the gaps between two ages or years may be these times. Whole years hide much
    of a short follow-up, but are right on average and never more than one out."""
    slope = np.cov(gaps, years)[0, 1] / years.var(ddof=1)
    return bool(abs(slope - 1) < 0.4 and (abs(gaps - years) <= 1.01).mean() >= CERTAIN)

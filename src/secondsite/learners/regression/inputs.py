"""Choose how each variable enters a regression by default, and learn to impute it."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR
from itertools import groupby
from statistics import NormalDist

import numpy as np

from secondsite.disclosure import rounded_down
from secondsite.learners.regression.design import INDICATOR_SCALE, Design, Input, spline_terms
from secondsite.learners.regression.disclosure import pair_counts, products_of, small_cells
from secondsite.learners.regression.imputation import Imputer, usable_correlations
from secondsite.learners.regression.rows import SiteSums
from secondsite.learners.regression.survey import Distribution, SurveySums
from secondsite.learners.variables import Variable, rounded_mean, two_digits
from secondsite.metrics.sums import Totals
from secondsite.notices import notice
from secondsite.sites.records.levels import Level, category

OUTER_KNOT = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}  # Harrell's quantile, by their number
FEWEST_FOR_SPLINE = 7  # different values
# Of over `MANY_SPLINES`, none is made unless each coefficient has so many of the rarer outcome.
MANY_SPLINES, EVENTS_PER_COEFFICIENT = 100, 5
MOSTLY = 0.7  # of the rows, for a variable to have one usual value
FEW_PATIENTS = 50  # who have a variable, or another value of it than the usual one
PATIENTS_IN_BIN = 7  # about so many are in an outer bin of the survey


def design_of(
    found: Sequence[Distribution], totals: Totals, events: int, references: Collection[str] = ()
) -> Design:
    """Choose each feature's centre, limits, knots and scales from its distribution. `references`
    are the levels, in lower case, that a formula has chosen as such. `events` are the patients
    with the rarer outcome."""
    splines = sum(map(_can_bend, found))
    curved = splines <= MANY_SPLINES or events >= EVENTS_PER_COEFFICIENT * (
        len(found) + 2 * splines
    )
    if not curved:
        notice(
            f"There are too few patients for {splines:,} splines, so each number enters as a "
            "straight line. Name any splines that you want in `formula`."
        )

    def kind(one: Distribution) -> str:
        return category(one.feature.variable)

    inputs: list[Input] = []
    for _, group in groupby(sorted(found, key=lambda one: (kind(one), one.feature.key)), kind):
        each = list(group)
        levels = [
            o for o in each if isinstance(o.feature.variable, Level) and o.feature.summary == "last"
        ]
        inputs += _levels(levels, totals, references) if levels else []
        inputs += filter(None, (number_input(one, curved) for one in each if one not in levels))
    return Design(tuple(inputs))


def _means(found: Sequence[Distribution], design: Design, limit: int) -> dict[str, float]:
    """Return the rounded mean of each level and of each binary, by its name."""
    inputs, patients = {one.feature: one for one in design.inputs}, Counter[str]()
    last = [one for one in found if one.feature.summary == "last"]
    for one in last:
        patients[category(one.feature.variable)] += one.variable.stays
    return {
        one.feature.variable: rounded_mean(
            (predictor.limits or (0,))[0],
            one.weights @ one.points,
            patients[category(one.feature.variable)],
            limit,
        )
        for one in last
        if (predictor := inputs.get(one.feature)) and (predictor.is_level or predictor.is_binary)
    }


def with_imputer(
    design: Design, checked: Design, found: Sequence[Distribution], totals: Totals, limit: int
) -> Design:
    """Learn to impute a cohort's features, and return the design with that model.

    The correlations come from XᵀX for the design that the sites have adopted, which is this one as
    it was `checked` for rare terms. A missing value is 0 there, so each entry is a sum over the
    patients who have both values. So nothing is summed that the fit does not sum too. The
    sites must adopt a design afresh afterwards.
    """
    names, size = [one.variable for one in design.features], len(design.inputs)
    by_feature = {one.feature: one for one in found}
    each = [by_feature[feature] for feature in design.features]
    incomplete, lacking = np.flatnonzero([one.incomplete for one in each]), np.zeros((size, size))
    imputed = np.zeros(size, bool)
    if len(incomplete):
        counts = totals(SiteSums.lacking, [design.features[at] for at in incomplete])
        imputed[incomplete], lacking[np.ix_(incomplete, incomplete)] = (
            counts[0] >= limit,
            counts[1:],
        )
    lacking *= np.outer(imputed, imputed)

    lines = [at for at, one in enumerate(checked.inputs) if one.scales]
    columns = [0, *np.searchsorted(checked.owners, lines).tolist()]
    gram = products_of(totals, False, columns) * np.outer(*[checked.scales[columns]] * 2)
    place = np.array([design.place_of[one.variable.casefold()] for one in checked.features], int)
    # A reference level is 1 less the others of its variable.
    mixing, variable = np.eye(size)[:, place[lines]], design.variable_of_input
    for at in (at for at, one in enumerate(design.inputs) if one.is_level and not one.scales):
        mixing[at] -= variable[place[lines]] == variable[at]
    rows = gram[0, 0] - lacking.diagonal() - lacking.diagonal()[:, None] + lacking
    offsets = mixing @ gram[0, 1:] / rows.diagonal()
    covariance = mixing @ gram[1:, 1:] @ mixing.T / rows.clip(1) - np.outer(offsets, offsets)
    spreads = covariance.diagonal().clip(0) ** 0.5

    rows[
        _share_few_values(design, each, totals, limit)
        | (rows < limit)
        | (np.outer(spreads, spreads) == 0)
    ] = 0
    correlations = (rows > 0) * covariance / np.outer(spreads, spreads).clip(1e-300)

    means, described = _means(found, design, limit), []
    for one, predictor, offset, spread in zip(each, design.inputs, offsets, spreads, strict=True):
        spread = two_digits(spread or one.sd_of(one.points) or 1.0)
        mean = float(round(predictor.centre + offset, decimals_for(spread)))
        ends = two_digits(one.points[0], ROUND_FLOOR), two_digits(one.points[-1], ROUND_CEILING)
        low, high = (0.0, 1.0) if predictor.is_level else np.clip(ends, *(predictor.limits or ends))
        described.append((means.get(one.feature.variable, mean), spread, float(low), float(high)))
    centres, scales, lows, highs = zip(*described, strict=True)
    matrix = usable_correlations(correlations, rows, names)
    return Design(
        tuple(
            replace(i, imputed=True) if b else i
            for i, b in zip(design.inputs, imputed, strict=True)
        ),
        Imputer(tuple(names), centres, scales, matrix, lows, highs),
    )


def _share_few_values(
    design: Design, found: Sequence[Distribution], totals: Totals, limit: int
) -> np.ndarray:
    """Mark the (L, L) pairs of features in which few patients of some group have a value. Their
    correlation would give that value away."""
    each, variable = zip(design.inputs, found, strict=True), design.variable_of_input
    flagged = Design(
        tuple(
            replace(i, flags_missing=True) if one.incomplete and not i.is_level else i
            for i, one in each
        )
    )
    few = np.zeros((len(variable),) * 2, bool)
    if flagged.groups_with_values().any():
        totals(SiteSums.adopt, flagged, None)
        pairs = np.nonzero(small_cells(flagged, pair_counts(totals, False), limit)[1])
        few[tuple(variable[flagged.input_of_group[side]] for side in pairs)] = True
    return few[np.ix_(variable, variable)]


def variables_of(
    found: Sequence[Distribution], design: Design, timed: bool, limit: int
) -> tuple[Variable, ...]:
    """Describe the variables that the design reads, so that a site can be checked against them."""
    inputs = [design.inputs[at] for at in design.read]
    read = {one.feature.variable: one for one in inputs if one.feature.summary == "last"}
    read = {one.feature.variable: one for one in inputs} | read
    means = _means(found, design, limit)
    dynamic = {one.feature.variable for one in found if one.feature.summary == "change"}
    variables = []
    for one in found:
        if one.feature.summary == "last" and (name := one.feature.variable) in read:
            low, centre, high = one.smooth_quantiles(0.16, 0.5, 0.84).tolist()
            ranged = timed and one.variable.dynamic == (name in dynamic)  # a clock runs on and on
            variables.append(
                Variable(
                    name,
                    one.feature.treatment,
                    float(f"{centre:.3g}"),
                    two_digits((high - low) / 2 or one.sd_of(one.points)),
                    rounded_down(one.variable.stays, limit),
                    float(f"{one.variable.frequency:.1g}"),
                    dynamic=name in dynamic,
                    low=two_digits(one.points[0], ROUND_FLOOR) * ranged,
                    high=two_digits(one.points[-1], ROUND_CEILING) * ranged,
                    open_below=ranged and not one.feature.treatment,
                    open_above=ranged and not one.feature.treatment,
                    mean=means.get(name),
                )
            )
    return tuple(variables)


def _levels(levels: Sequence[Distribution], totals: Totals, chosen: Collection[str]) -> list[Input]:
    """Give each level an indicator, except the reference: a `chosen` one, or the commonest.

    The levels of a treatment have no reference, since there a missing value means none of them.
    """
    most = max(one.variable.stays for one in levels)
    commonest = [one for one in levels if one.feature.variable.casefold() in chosen]
    commonest = commonest or [one for one in levels if one.variable.stays == most]
    reference = None if commonest[0].feature.treatment else commonest[0]
    if reference and len(commonest) > 1:
        draws = totals(SurveySums.lots, [one.feature.variable for one in commonest])
        reference = commonest[int(draws.argmax())]
    inputs = (
        [Input(reference.feature, 1.0, flags_missing=reference.incomplete)] if reference else []
    )
    others = (one.feature for one in levels if one is not reference)
    return inputs + [Input(feature, scales=(INDICATOR_SCALE,), sparse=True) for feature in others]


def _can_bend(found: Distribution) -> bool:
    return found.feature.summary == "last" and found.different >= FEWEST_FOR_SPLINE


def number_input(found: Distribution, curved: bool = False) -> Input | None:
    """Return the input for a number, or None if it is the same for all but a few patients."""
    feature, points, patients = found.feature, found.points, found.variable.stays
    flags = found.incomplete and feature.summary == "last"
    if len(points) == 1:
        return Input(feature, flags_missing=True) if flags else None
    low, median, high = found.quantiles(0.025, 0.5, 0.975).tolist()
    mode = found.weights.max()
    centre, least, most = (float(str(np.float32(x))) for x in (median, points[0], points[-1]))
    if len(points) == 2 and least.is_integer() and most == least + 1:
        return Input(feature, centre, (INDICATOR_SCALE,), (least, most), (), flags, sparse=True)
    few_differ = mode > MOSTLY and (1 - mode) * patients < FEW_PATIENTS
    if few_differ or (found.different <= 2 and (mode > MOSTLY or patients >= FEW_PATIENTS)):
        if few_differ and len(points) > 2:  # an outer bin's largest values would decide the term
            least = points[1] if points[1] < centre else least
            most = points[-2] if points[-2] > centre else most
        held = points.clip(least, most)
        sd, offset = found.sd_of(held), abs(found.weights @ held - median)
        usual_gap = min((sd**2 + offset**2) / (offset or 1e-300), 20 * sd)
        ends = two_digits(least, ROUND_FLOOR), two_digits(most, ROUND_CEILING)
        limits = (ends[0] if least < centre else centre), (ends[1] if most > centre else centre)
        scales: tuple[float, ...] = (two_digits(max(sd, usual_gap / 2)),)
        return Input(feature, centre, scales, limits, (), flags, sparse=True)
    spread = found.spread
    decimals = decimals_for(spread)
    # Among few patients, the outer bins lie well inside the middle 95% of the values.
    outer = min(max(PATIENTS_IN_BIN / patients, 0.025), 0.25)
    margin = (high - low) * (1.5 * NormalDist().inv_cdf(0.025) / NormalDist().inv_cdf(outer) - 0.5)
    limits = round(low - margin, decimals), round(high + margin, decimals)
    knots: tuple[float, ...] = ()
    if curved and _can_bend(found):
        knots = knots_of(found, 4) or knots_of(found, 3)
    scales = (two_digits(spread), *spline_scales(found, knots))
    lower, upper = found.smooth_quantiles(0.25, 0.75).round(decimals).tolist()
    centre = round(median, decimals)
    return Input(feature, centre, scales, limits, knots, flags, quartiles=(lower, upper))


def decimals_for(spread: float) -> int:
    """Return the decimals that give two digits of a spread."""
    return 1 - math.floor(math.log10(spread))


def knots_of(found: Distribution, count: int) -> tuple[float, ...]:
    """Return knots at evenly spaced quantiles, or none if two would lie close together."""
    if not (spread := found.spread):
        return ()
    shares = np.linspace(OUTER_KNOT[count], 1 - OUTER_KNOT[count], count)
    knots = found.smooth_quantiles(*shares).round(decimals_for(spread))
    return tuple(knots.tolist()) if np.diff(knots).min() > spread / 10 else ()


def spline_scales(found: Distribution, knots: Sequence[float]) -> tuple[float, ...]:
    """Return the standard deviation of each of a spline's further terms."""
    spreads = spline_terms(found.usual, knots).std(0) if knots else ()
    return tuple(two_digits(spread or knots[-1] - knots[0]) for spread in spreads)

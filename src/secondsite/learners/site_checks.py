"""Compare a site's variables with a model's, by name, and report what does not match."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.learners.base import Predictor
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.variables import Variable, is_rare_name
from secondsite.notices import hint, keep_notices, notice
from secondsite.progress import hide_progress
from secondsite.sites.predictions.table import BLANK, INPUT_FLAG_COLUMN, UNKNOWN_LEVEL
from secondsite.sites.records.levels import Level, category, variable_of
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.records.units import likely_conversion
from secondsite.sites.site import Site

# Stays must have the variables behind this share of the measurements that the model learned from.
MIN_SHARED = 1 / 3
MOST_LACKING = 0.5  # of the variance of a model's logit, in the variables that a site lacks
BY_CHANCE = 0.01  # a site does not lack a variable if its few rows are all blank this often
FEWEST_UNKNOWN = 10  # rows, for a variable whose levels are all unknown to count as lacking
DRAWN_ROWS, DRAWN_STEPS = 2400, 12


def shares_enough(variables: Sequence[Variable], stays: Stays) -> bool:
    """Tell whether a site measures enough of the model's variables for its risks to be useful.

    Each variable counts by how often it was measured in training. Only those that change within a
    stay count, unless the model has none.
    """
    used = [variable for variable in variables if variable.stays]
    lacking = stays.lacking([variable.name for variable in used])
    weighed = [variable for variable in used if variable.dynamic] or used
    shared = sum(variable.frequency for variable in weighed if variable.name not in lacking)
    return shared >= MIN_SHARED * sum(variable.frequency for variable in weighed)


def require_shared(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Refuse stays that measure too few of the model's variables, and a cohort that has none.
    This needs no trained model."""
    used = [variable for variable in variables if variable.stays]
    used.sort(key=lambda variable: (not variable.dynamic, -variable.frequency, variable.name))
    names = [variable.name for variable in used]
    every, lacking = _stems(names), _stems(stays.lacking(names))
    if used and (not shares_enough(used, stays) if stays.target.timed else lacking == every):
        raise InputError(
            f"{site} measures only {len(every) - len(lacking)} of the model's {len(every)} "
            f"variables, which is too few. It lacks {listed(lacking)}. If it has them under "
            "other names, give them the model's names under [rename] in site.toml."
            f"{_rename_hint(lacking, used, stays)}"
        )


def check_stays(model: Predictor, variables: Sequence[Variable], site: Site[Stays]) -> None:
    """Refuse a site that lacks too much of the model, and give notice of any other difference."""
    used = [variable for variable in variables if variable.stays]
    site.require_no_codes({variable.name.casefold() for variable in used})
    require_shared(used, site.data, site.name)
    _require_most(model, used, site.data, site.name)
    note_differences(used, site.data, site.name)
    note_unlearned(used, site.data, site.name)
    learned, here = model.card.target, site.data.target
    if (
        learned
        and (learned.kind, learned.words) != (here.kind, here.words)
        and not np.isnan(site.data.labels).all()
    ):
        notice(f"The model learned {learned.words}, but {site.name} gives {here.words}.", site.name)


def _require_most(model: Predictor, used: Sequence[Variable], stays: Stays, site: str) -> None:
    """Refuse a site that lacks the variables which carry most of the model."""
    rows, absent = len(stays.time), set(stays.lacking([variable.name for variable in used]))
    gone = [v.name for v in used if v.name in absent and (1 - v.frequency) ** rows < BY_CHANCE]
    for levels in by_category(used):
        if isinstance(name := levels[0].name, Level):
            unknown = np.count_nonzero(_unknown_levels(levels, stays))
            if unknown >= FEWEST_UNKNOWN and unknown == stays.recorded(name).sum():
                gone.append(name)
    if gone and (share := carried_share(model, used, gone, stays)) > MOST_LACKING:
        raise InputError(
            f"{site} lacks {listed(lacking := _stems(gone))}, or has other categories there than "
            f"the model knows. That carries about {share:.0%} of the model, so its risks would "
            "mislead. Give the model's names under [rename] in site.toml, or train a model without "
            f"what the site lacks.{_rename_hint(lacking, used, stays)}"
        )


def carried_share(
    model: Predictor, used: Sequence[Variable], names: Collection[str], like: Stays
) -> float:
    """Return the share of the variance of the model's logit that these variables carry.

    A model keeps no patients, so some are made up from the scales of its variables. The named ones
    are then drawn anew. The share is Jansen's estimate of their total Sobol index.
    """
    rng, steps = np.random.default_rng(0), DRAWN_STEPS if like.target.timed else 1
    groups, kinds = by_category(used), set(map(category, names))
    first = [_drawn(group, steps, rng) for group in groups]
    second = [
        _drawn(group, steps, rng) if category(group[0].name) in kinds else values
        for group, values in zip(groups, first, strict=True)
    ]
    gap = like.clock.step
    if gap == VISIT:
        gaps = np.diff(like.time)[like.step_of_row[1:] > 0]
        gap = float(np.median(gaps)) if len(gaps) else like.clock.duration_unit
    ids = pl.Series(np.arange(DRAWN_ROWS // steps)).cast(pl.String)
    made_up = type(like)(
        ids,
        ids,
        np.arange(0, DRAWN_ROWS + 1, steps),
        np.arange(DRAWN_ROWS) % steps * gap,
        np.full(DRAWN_ROWS, np.nan),
        np.hstack(first),
        tuple(variable.name for group in groups for variable in group),
        target=like.target,
        clock=like.clock,
    )
    with keep_notices(quietly=True), hide_progress():
        one, other = model.logits(made_up), model.logits(replace(made_up, values=np.hstack(second)))
    total = one.var() + other.var()
    return min(1.0, float(np.mean((one - other) ** 2) / total)) if total > 1e-12 else 0.0


def _drawn(group: Sequence[Variable], steps: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (DRAWN_ROWS, V) values of one number, or of the V levels of one categorical variable."""
    variable, shape = group[0], (DRAWN_ROWS // steps, steps)
    each = shape if variable.dynamic or variable.treatment else (shape[0], 1)
    if isinstance(variable.name, Level):
        shares = np.array([1.0 if v.mean is None else v.mean + 1e-3 for v in group])
        values = rng.multinomial(1, shares / shares.sum(), each).astype(float)
    elif variable.mean is not None:
        values = np.floor(variable.mean + rng.random((*each, 1)))
    elif variable.treatment:
        values = np.full((*each, 1), variable.spread)
    else:  # most of a variable's spread is between patients
        normal = 0.8 * rng.normal(size=(shape[0], 1, 1)) + 0.6 * rng.normal(size=(*each, 1))
        values = variable.centre + variable.spread * normal
    values[rng.random(each) >= variable.frequency] = np.nan
    return np.broadcast_to(values, (*shape, len(group))).reshape(DRAWN_ROWS, -1).astype(np.float32)


def unlearned(variables: Sequence[Variable], stays: Stays) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yield each variable that some rows have in a form that the model has not learned from, with
    the flag for that form and the (R,) mask of those rows."""
    for group in by_category(variable for variable in variables if variable.stays):
        name = group[0].name
        if isinstance(name, Level) and (rows := _unknown_levels(group, stays)).any():
            yield name, UNKNOWN_LEVEL, rows
        if all(variable.complete for variable in group) and (rows := stays.blanks(name)).any():
            yield name, BLANK, rows


def row_flags(variables: Sequence[Variable], stays: Stays) -> np.ndarray | None:
    """Return the (R,) flag of each row, or None if no row has one. A blank comes first."""
    flags = np.zeros(len(stays.time), np.uint8)
    for _, flag, rows in unlearned(variables, stays):
        flags[rows & (flags != BLANK)] = flag
    return flags if flags.any() else None


def counts_in_words(found: Iterable[tuple[str, int, np.ndarray]]) -> str:
    """Say how many rows have what `unlearned` found, the commonest first."""
    what = {BLANK: "a blank", UNKNOWN_LEVEL: "an unknown category"}
    counts = sorted((-int(rows.sum()), variable_of(name), flag) for name, flag, rows in found)
    each = (f"{-count:,} row(s) with {what[flag]} in {name}" for count, name, flag in counts)
    return listed(each, 12, 100)


def note_unlearned(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Count the flagged rows, unless the site lacks their variable, which has its own notice."""
    if not (
        found := [one for one in unlearned(variables, stays) if one[1] != BLANK or not one[2].all()]
    ):
        return
    notice(
        f"{site} has {counts_in_words(found)}, which the model has not learned from. Their risks "
        f"are less sure, and the column {INPUT_FLAG_COLUMN} of the predictions marks them.",
        site,
        kind="unlearned values",
    )
    if kinds := {category(name) for name, flag, _ in found if flag == UNKNOWN_LEVEL}:
        levels = sorted(variable.name for variable in variables if category(variable.name) in kinds)
        hint(  # a rare one's name is not for the report
            f"The model's categories are {listed(levels, 20)}. "
            "To map other categories to these, use [rename] in site.toml."
        )


def note_differences(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Give notice of variables that the site lacks, or whose values are unlike the model's."""
    far = {}
    used = sorted((v for v in variables if v.stays), key=lambda v: v.name.casefold())
    if lacking := _stems(stays.lacking([variable.name for variable in used])):
        notice(
            f"{site} lacks {listed(lacking, 20)}, which count as never measured there."
            f"{_rename_hint(lacking, used, stays)}",
            site,
            kind="lacking variables",
        )
    stay = stays.stay_of_row
    for variable, column in zip(used, stays.columns([v.name for v in used]), strict=True):
        if column < 0 or variable.treatment or isinstance(variable.name, Level):
            continue
        values = stays.column(column)
        if len(rows := np.flatnonzero(~np.isnan(values))):
            count, values = 1 + np.count_nonzero(stay[rows[1:]] != stay[rows[:-1]]), values[rows]
            known, fewest = (variable.centre, variable.spread), min(int(count), variable.stays)
            if guess := likely_conversion(variable.name, values, known, fewest):
                notice(guess.advice(variable.name, site), site)
            elif count := np.count_nonzero(variable.is_far(values)):
                far[variable] = count
    if far:
        ordered = sorted(far, key=far.__getitem__, reverse=True)
        counts = (f"{far[variable]:,} value(s) of {variable.name}" for variable in ordered)
        notice(
            f"{site} has {listed(counts, 20)} far outside the range that the model learned from, "
            f"which for {ordered[0].name} is {ordered[0].low:g} to {ordered[0].high:g}. They are "
            "used as they are. If they are codes or errors, set missing or [ranges] in site.toml.",
            site,
            kind="far values",
        )


def _stems(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(variable_of, names)))


def by_category(variables: Iterable[Variable]) -> list[list[Variable]]:
    """Put the levels of each categorical variable together, and each number by itself."""
    groups = defaultdict[str, list[Variable]](list)
    for variable in variables:
        groups[category(variable.name)].append(variable)
    return list(groups.values())


def _unknown_levels(levels: Sequence[Variable], stays: Stays) -> np.ndarray:
    """Mark the (R,) rows that have another level of this variable than these."""
    unknown = stays.recorded(levels[0].name)
    for at in stays.columns([level.name for level in levels]):
        unknown &= at < 0 or stays.column(at) != 1
    return unknown


def _rename_hint(lacking: list[str], used: Sequence[Variable], stays: Stays) -> str:
    """Return a sentence that pairs unknown names with similar missing ones, if there are any."""
    known, wanted = {category(v.name) for v in used}, {name.casefold(): name for name in lacking}
    unknown = [name for name in stays.measured_variables if category(name) not in known][:200]
    if stays.long:  # such a name comes from a cell, so a rare one might identify a patient
        patient = patient_numbers(stays)[stays.stay_of_row]
        limit = max(stays.limits.min_patients, stays.limits.min_cell_count)
        columns = zip(unknown, map(stays.column, stays.columns(unknown)), strict=True)
        unknown = [n for n, column in columns if not is_rare_name(stays, n, column, patient, limit)]
    near = {name: get_close_matches(name.casefold(), wanted, n=1) for name in _stems(unknown)}
    pairs = [f"{name} for {wanted[match[0]]}" for name, match in near.items() if match]
    return f" Might it write {listed(pairs)}?" if pairs else ""

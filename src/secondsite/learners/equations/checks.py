"""Refuse a site that an equation would misread, and count the rows that it gives no risk."""

from collections.abc import Mapping

import numpy as np

from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.equations.equation import Equation, Predictor
from secondsite.notices import hint, notice
from secondsite.sites.predictions.table import BLANK, UNKNOWN_LEVEL
from secondsite.sites.records.column_types import KNOWN_AS_NUMBER
from secondsite.sites.records.dictionary import NOT_IN_EQUATION, Entry
from secondsite.sites.records.layouts.roles import is_survival_time
from secondsite.sites.records.levels import Level, category, level_of, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.units import CONVERSIONS, mixed_units, plain_unit
from secondsite.sites.site import Site
from secondsite.tables.durations import bare_number
from secondsite.tables.names import toml_key

FEWEST = 20  # patients, for it to be no chance that none of them has something
MOSTLY = 0.8


def check_site(equation: Equation, site: Site[Stays]) -> None:
    """Refuse what is surely a misreading, and give notice of what may be one."""
    stays, name = site.data, site.name
    rows = stays.aligned(equation.inputs, np.arange(len(stays.time)))
    entries = {entry.variable.casefold(): entry for entry in site.dictionary if entry.variable}
    blank, unlisted = (
        _by_variable(equation, m) for m in (np.isnan(rows), equation.is_unlisted(rows))
    )
    _require_variables(equation, site, entries, blank)
    for variable, one in equation.variables.items():
        if not blank[variable].all():
            _require_levels(equation, variable, site, unlisted[variable])
            if not one.is_category:
                values = stays.column(stays.columns([variable])[0])[~blank[variable]]
                _check_numbers(variable, one, values, entries.get(variable.casefold()), name)
    columns = equation.columns(rows)
    if replaced := {v: mask for v, mask in blank.items() if equation.fills(v) and mask.any()}:
        text = f"{name}: these missing values are filled in as the equation says: "
        notice(f"{text}{_counted(replaced)}.", name, kind="filled in")
    if (without := np.isnan(columns).any(1)).any():
        causes = _causes(equation, blank, unlisted, columns)
        if without.sum() == len(without) >= FEWEST:
            raise InputError(f"{name}: the equation gives no patient a risk: {causes}")
        notice(f"{name}: {without.sum():,} row(s) get no risk: {causes}", name, kind="no risk")
    scored = columns[~without, 1:].T
    each = zip(equation.terms, equation.expressions, scored, strict=True)
    constant = [t for t, tree, x in each if tree.is_condition and x.std() == 0]
    if constant and scored.shape[1] >= FEWEST:
        notice(
            f"{name}: these terms are the same for every patient, so check their spelling and "
            f"their units: {listed(constant, 12)}.",
            name,
            kind="constant terms",
        )
    if equation.hours and not stays.followed() and not np.isnan(stays.labels).all():
        unused = (entry.column for entry in site.dictionary if entry.reason == NOT_IN_EQUATION)
        if times := [n for n in unused if n.casefold() == "time" or is_survival_time(n)]:
            raise InputError(
                f"{name} has {times[0]} beside its label. If that says how long each patient was "
                "followed, name it as follow_up under [columns] in site.toml. If not, list it "
                "under ignore."
            )
        notice(
            f"{name} has no follow_up, so each label is taken as the outcome by the equation's "
            "horizon. If not everybody was followed for just that long, name their time as "
            "follow_up under [columns] in site.toml.",
            name,
        )


def row_flags(equation: Equation, rows: np.ndarray) -> np.ndarray | None:
    """Flag the rows that have a level which is not listed, or a blank that has no rule."""
    flags = np.zeros(len(rows), np.uint8)
    for name, mask in _by_variable(equation, equation.is_unlisted(rows)).items():
        one = equation.variables[name]
        if not one.other_levels or (one.is_category and _lists_levels(equation, name)):
            flags[mask] = UNKNOWN_LEVEL
    if (blank := np.isnan(equation.filled(rows)).any(1)).any():
        flags[blank & np.isnan(equation.columns(rows)).any(1)] = BLANK
    return flags if flags.any() else None


def _lists_levels(equation: Equation, name: str) -> bool:
    return bool(equation.predictors.get(name, Predictor()).levels)


def _by_variable(equation: Equation, marks: np.ndarray) -> dict[str, np.ndarray]:
    """Keep one column of (N, L) marks for each variable, since its levels are marked alike."""
    return dict(zip(map(variable_of, equation.inputs), marks.T, strict=True))


def _counted(masks: Mapping[str, np.ndarray], word: str = "of") -> str:
    return listed((f"{mask.sum():,} {word} {name}" for name, mask in masks.items()), 12, 100)


def _causes(
    equation: Equation,
    blank: Mapping[str, np.ndarray],
    unlisted: Mapping[str, np.ndarray],
    columns: np.ndarray,
) -> str:
    """Say in sentences why some rows have a term with no value."""
    without = np.isnan(columns).any(1)
    lacking = {
        v: m & without for v, m in blank.items() if (m & without).any() and not equation.fills(v)
    }
    odd = {v: m for v, m in unlisted.items() if m.any() and not equation.variables[v].other_levels}
    explained = np.any([np.zeros(len(columns), bool), *lacking.values(), *odd.values()], axis=0)
    each = zip(equation.terms, np.isnan(columns[:, 1:].T) & ~explained, strict=True)
    undefined = {term: mask for term, mask in each if mask.any()}
    parts = [
        lacking and _counted(lacking, "lack"),
        odd and _counted(odd, "have an unlisted level of"),
        undefined and _counted(undefined, "have no value of"),
    ]
    fix = ""
    if lacking:
        heading = f"[predictors.{toml_key(next(iter(lacking)))}]"
        fix = f" The equation's file can say what a blank counts as, as missing under {heading}."
    return f"{'; '.join(part for part in parts if part)}.{fix}"


def _require_variables(
    equation: Equation,
    site: Site[Stays],
    entries: Mapping[str, Entry],
    blank: Mapping[str, np.ndarray],
) -> None:
    """Refuse a column of words where numbers are needed, and a lacking one that has no rule."""
    for name in (name for name, mask in blank.items() if mask.all()):
        if (entry := entries.get(name.casefold())) and entry.reason == KNOWN_AS_NUMBER:
            raise InputError(
                f"{site.name}: {name} holds words, but the equation uses it as a number, or as yes "
                f"and no. Write its terms with the site's words, as in \"{name} == 'WORD'\", or "
                "list its levels in the equation."
            )
    kinds = {variable_of(name).casefold(): name for name in site.data.variables}
    for name, one in equation.variables.items():
        if isinstance(kinds.get(name.casefold()), Level) and not one.is_category:
            raise InputError(
                f"{site.name}: {name} is read as a category, but the equation uses it as a number. "
                "Take it out of categorical in site.toml, or write its levels in quotes."
            )
    columns = {entry.column.casefold(): entry for entry in site.dictionary}
    absent = [n for n in blank if blank[n].all() and n.casefold() not in entries]
    if not (needed := [name for name in absent if not equation.fills(name)] or absent):
        return
    unused = [e.column for e in site.dictionary if not (e.has_role or e.long or e.variable)]
    why = f"{suggestion(needed[0], unused)} " * bool(unused)
    if entry := columns.get(needed[0].casefold()):
        why = f"Its column {entry.column} is not read as a variable, since {entry.reason}. "
    fix = "To give a column the equation's name, use [rename] in site.toml."
    if not equation.fills(needed[0]) or 2 * len(absent) > len(blank):
        raise InputError(
            f"{site.name} lacks {listed(needed)}, which the equation needs. {why}{fix}"
        )
    notice(f"{site.name} lacks {listed(absent, 20)}. {fix}", site.name, kind="lacking variables")


def _require_levels(equation: Equation, name: str, site: Site[Stays], unlisted: np.ndarray) -> None:
    """Refuse a site whose levels seem to be spelled or coded in another way.

    An equation that lists no levels has one that no term names, which is its reference.
    """
    stays, one = site.data, equation.variables[name]
    if not unlisted.any() or (one.other_levels and not one.is_category):
        return
    ours = {str(level).removesuffix(".0").casefold() for level in one.levels}
    is_implied = one.other_levels and not _lists_levels(equation, name)
    enough = unlisted.sum() >= FEWEST
    if one.is_category:  # a site that is cut from an export has all the export's levels
        found = {
            level_of(n).casefold()
            for n in stays.variables
            if category(n) == category(Level(name, ""))
        }
        coded = all(bare_number(x) is not None for x in found) and not any(map(bare_number, ours))
    else:
        values = stays.column(stays.columns([name])[0])
        found = {str(x).removesuffix(".0") for x in np.unique(values[~np.isnan(values)])}
        coded = (ours, found) == ({"0", "1"}, {"1", "2"})
    others = found - ours
    if one.other_levels:
        wrong = not found & ours and (
            (coded and is_implied) or (enough and len(others) > is_implied)
        )
    else:
        wrong = coded or (enough and bool(ours - found))
    heading = f"[predictors.{toml_key(name)}]"
    both = f"{listed(sorted(found), 8, 20)}, and the equation has {listed(sorted(ours), 8, 20)}"
    if wrong:
        raise InputError(
            f"{site.name}: {name} has the values {both}. If they are spelled or coded otherwise, "
            f'change the terms, or map them under [rename] in site.toml, as in "{name}=OLD" = '
            f'"{name}=NEW". If not, list them all as levels under {heading} in the equation.'
        )
    if one.other_levels and len(others) > is_implied:
        notice(
            f"{site.name}: {name} has levels that the equation does not name, and so treats alike.",
            site.name,
            kind=f"levels of {name}",
        )
    if others and not is_implied:  # a site's rare level is not for the report
        hint(f"The equation's levels of {name} are {listed(sorted(ours), 20)}.")


def _check_numbers(
    name: str, one: Predictor, values: np.ndarray, entry: Entry | None, site: str
) -> None:
    """Refuse values in another unit than the equation's, and count those outside its range."""
    low, high = np.array(one.range or (-np.inf, np.inf)).clip(-1e38, 1e38).astype(np.float32)

    def inside(numbers: np.ndarray) -> np.ndarray:
        return (numbers >= low) & (numbers <= high)

    given, outside = plain_unit(entry.unit) if entry else "", ~inside(values)
    for change in (c for c in CONVERSIONS if c.suits(name)):
        if plain_unit(change.new) == plain_unit(one.unit) and (
            given == plain_unit(change.old)
            or (not given and outside.mean() > MOSTLY and inside(change(values)).mean() > MOSTLY)
        ):
            raise InputError(
                f"{change.advice(name, site)} If not, declare it there as {change.new!r}."
            )
    if outside.any():
        notice(
            f"{site}: {outside.sum():,} value(s) of {name} lie outside {low:g} to {high:g}"
            f"{one.unit and ' '}{one.unit}, for which the equation was made. Their risks are less "
            "sure. If they are codes or in another unit, set missing or [units] in site.toml.",
            site,
            kind=f"range of {name}",
        )
    elif one.unit and not given and (mixed := mixed_units(name, values, one.unit)):
        notice(f"{site}: {mixed}, which is the equation's unit. See [units] in site.toml.", site)

"""A twin meets a site by the names of its variables, and says what does not fit."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from secondsite.data.stays.stays import LEVEL_MARK, Stays
from secondsite.data.stays.units import likely_conversion
from secondsite.errors import InputError, listed
from secondsite.models.variables import Variable
from secondsite.notices import notice

MIN_SHARED = 1 / 3  # of the changing measurements that the twin learned from, by their number


def shares_enough(variables: Sequence[Variable], stays: Stays) -> bool:
    """Whether a site measures enough of the twin's variables for its risks to mean much."""
    used = [variable for variable in variables if variable.stays]
    lacking = stays.lacking([variable.name for variable in used])
    weighed = [variable for variable in used if variable.dynamic] or used
    shared = sum(variable.frequency for variable in weighed if variable.name not in lacking)
    return shared >= MIN_SHARED * sum(variable.frequency for variable in weighed)


def require_shared(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    if not shares_enough(variables, stays):
        used = [variable for variable in variables if variable.stays]
        lacking = stays.lacking([variable.name for variable in used])
        by_weight = sorted(used, key=lambda variable: (not variable.dynamic, -variable.frequency))
        raise InputError(
            f"{site} measures only {len(used) - len(lacking)} of the model's {len(used)} "
            "variables, which is too little; it lacks "
            f"{listed(v.name for v in by_weight if v.name in lacking)}. Give them the model's "
            f"names, under [rename] in site.toml.{_renames(lacking, _extra(used, stays))}"
        )


def check_variables(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    require_shared(variables, stays, site)
    note_differences(variables, stays, site)
    if extra := _extra([variable for variable in variables if variable.stays], stays):
        notice(f"{site} measures {listed(extra, 20)}, which the model never saw and ignores.")
        if any(LEVEL_MARK in name for name in extra):
            levels = [variable.name for variable in variables if LEVEL_MARK in variable.name]
            notice(
                f"The model's categories are {listed(levels, 20) or 'none'}; "
                "[rename] can map others."
            )


def note_differences(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Tell of variables that the site lacks, or seems to give in another unit."""
    used = [variable for variable in variables if variable.stays]
    if lacking := stays.lacking([variable.name for variable in used]):
        hint = _renames(lacking, _extra(used, stays))
        notice(f"{site} lacks {listed(lacking, 20)}, which count as never measured there.{hint}")
    for variable, column in zip(used, stays.columns([v.name for v in used]), strict=True):
        if column < 0 or variable.treatment:
            continue
        values = stays.column(column)
        if len(values := values[~np.isnan(values)]):
            known = variable.centre, variable.spread
            if guess := likely_conversion(variable.name, values, known):
                notice(guess.advice(variable.name, site))


def _extra(used: Sequence[Variable], stays: Stays) -> list[str]:
    known = {variable.name.casefold() for variable in used}
    return [name for name in stays.measured_variables if name.casefold() not in known]


def _renames(lacking: list[str], extra: list[str]) -> str:
    """A sentence on the site's unknown names that resemble those that it lacks."""
    known = {name.casefold(): name for name in lacking}
    near = {name: get_close_matches(name.casefold(), known, n=1) for name in extra[:200]}
    pairs = [f"{name} for {known[match[0]]}" for name, match in near.items() if match]
    return f" Might it write {listed(pairs)}?" if pairs else ""

"""Compare a site's variables with a model's, by name, and report what does not match."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.learners.card import Card
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.variables import Variable, is_rare_name
from secondsite.notices import notice, status
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.units import likely_conversion
from secondsite.sites.site import Site

# A site must have the variables behind this share of the measurements that the model learned from.
MIN_SHARED = 1 / 3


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
    """Refuse a site that measures too few of the model's variables."""
    if not shares_enough(variables, stays):
        used = [variable for variable in variables if variable.stays]
        lacking = stays.lacking([variable.name for variable in used])
        by_weight = sorted(used, key=lambda variable: (not variable.dynamic, -variable.frequency))
        raise InputError(
            f"{site} measures only {len(used) - len(lacking)} of the model's {len(used)} "
            "variables, which is too few. It lacks "
            f"{listed(v.name for v in by_weight if v.name in lacking)}. If it has them under "
            "other names, give them the model's names under [rename] in site.toml."
            f"{_rename_hint(lacking, _unknown_variables(used, stays))}"
        )


def check_stays(variables: Sequence[Variable], card: Card, site: Site[Stays]) -> None:
    """Refuse a site that shares too few variables, and give notice of any other difference."""
    require_shared(variables, site.data, site.name)
    note_differences(variables, site.data, site.name)
    note_unknown(variables, site.data, site.name)
    learned, here = card.target, site.data.target
    if (
        learned
        and (learned.kind, learned.words) != (here.kind, here.words)
        and not np.isnan(site.data.labels).all()
    ):
        notice(f"The model learned {learned.words}, but {site.name} gives {here.words}.", site.name)


def note_unknown(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Give notice of a site's variables and categories that the model does not know."""
    used = [variable for variable in variables if variable.stays]
    unknown, rare = _unknown_variables(used, stays), _unknown_variables(used, stays, rare=True)
    if unknown:
        notice(
            f"{site} measures {listed(unknown, 20)}, which the model never saw and ignores.", site
        )
    if levels := [name for name in rare if isinstance(name, Level) and not stays.long]:
        stems = listed(dict.fromkeys(variable_of(name) for name in levels))
        notice(
            f"{site} has rare categories of {stems}, which the model never saw and ignores.", site
        )
    elif rare:
        notice(f"{site} has rare variables, which the model never saw and ignores.", site)
    if any(isinstance(name, Level) for name in unknown + rare):
        levels = [variable.name for variable in variables if isinstance(variable.name, Level)]
        status(  # a rare one's name is not for the report
            f"The model's categories are {listed(levels, 20) or 'none'}. "
            "To map other categories to these, use [rename] in site.toml."
        )


def note_differences(variables: Sequence[Variable], stays: Stays, site: str) -> None:
    """Give notice of variables that the site lacks, or whose values are unlike the model's."""
    far = {}
    used = [variable for variable in variables if variable.stays]
    if lacking := stays.lacking([variable.name for variable in used]):
        hint = _rename_hint(lacking, _unknown_variables(used, stays))
        notice(
            f"{site} lacks {listed(lacking, 20)}, which count as never measured there.{hint}",
            site,
            kind="lacking variables",
        )
    for variable, column in zip(used, stays.columns([v.name for v in used]), strict=True):
        if column < 0 or variable.treatment or isinstance(variable.name, Level):
            continue
        values = stays.column(column)
        if len(values := values[~np.isnan(values)]):
            known = variable.centre, variable.spread
            if guess := likely_conversion(variable.name, values, known):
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
        )


def _unknown_variables(used: Sequence[Variable], stays: Stays, *, rare: bool = False) -> list[str]:
    """Return the site's variables that the model lacks or, if `rare`, those among them that so few
    patients have that a notice must not name them."""
    known, found = {variable.name.casefold() for variable in used}, []
    unknown = [name for name in stays.measured_variables if name.casefold() not in known]
    patient = patient_numbers(stays)[stays.stay_of_row] if unknown else np.empty(0, np.int64)
    limit = max(stays.limits.min_patients, stays.limits.min_cell_count)
    for name in unknown:
        column = stays.column(stays.variables.index(name))
        present = not isinstance(name, Level) or (column > 0).any()
        if present and is_rare_name(stays, name, column, patient, limit) == rare:
            found.append(name)
    return found


def _rename_hint(lacking: list[str], unknown: list[str]) -> str:
    """Return a sentence that pairs unknown names with similar missing ones, if there are any."""
    known = {name.casefold(): name for name in lacking}
    near = {name: get_close_matches(name.casefold(), known, n=1) for name in unknown[:200]}
    pairs = [f"{name} for {known[match[0]]}" for name, match in near.items() if match]
    return f" Might it write {listed(pairs)}?" if pairs else ""

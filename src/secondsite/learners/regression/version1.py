"""Read a regression's file of format version 1, whose sums and terms may be one patient's."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from secondsite.disclosure import MIN_CELL_COUNT, MIN_PATIENTS, is_small, rounded_down
from secondsite.errors import InputError
from secondsite.learners.regression.design import INDICATOR_SCALE, Design, Input
from secondsite.learners.regression.equation import FittedRegression
from secondsite.learners.regression.hazards import STEP_RIDGE, Hazards
from secondsite.learners.regression.likelihood import Term
from secondsite.metrics.censoring import EVENT
from secondsite.notices import notice
from secondsite.sites.site import nominal_digest
from secondsite.storage.model_file import ModelFile


def upgraded_details(file: ModelFile) -> dict[str, Any]:
    """Return its JSON in today's form, in which only the totals of the sites' counts are kept."""
    details, hazards = file.details, None
    sites, target = details["stops"], details["card"].get("target") or {}
    if target.get("horizon"):
        terms = (len(one["scales"]) + one["flags_missing"] for one in details["inputs"])
        hazards = {"horizon": target["horizon"], "columns": 1 + sum(terms)}
        hazards |= {"competing": bool(target["competing"]), "timed": target["kind"] != "patient"}
    tiny = (site for site in sites if site["patients"] < MIN_PATIENTS)
    keys = {site["name"]: {"key": nominal_digest(site["name"])} for site in tiny}
    return details | {
        "hazards": hazards,
        "stops": [site | keys.get(site["name"], {}) | {"joint": True} for site in sites],
        "patients": sum(site["patients"] for site in sites),
        "events": sum(site["events"] for site in sites),
        "followed": max((site.get("followed", 0.0) for site in sites), default=0.0),
        "clustered": not np.array_equal(file.tensors["precision"], file.tensors["variability"]),
        "withheld": [],
    }


def without_rare_terms(model: FittedRegression) -> None:
    """Drop the sums, and the terms that they show to rest on too few patients.

    The other coefficients move as the sums say that they would have without those terms.
    """
    total, model.total = model.total, None
    if total is None:
        return
    _require_enough_events(model, total)
    design, variables = model.design, {variable.name: variable for variable in model.known}
    patients = _patients_behind(model, total)
    dropped = {column for column, count in patients.items() if count < MIN_PATIENTS - 0.5}
    for at, feature in enumerate(design.features):
        if 0 < variables[feature.variable].stays < MIN_PATIENTS:
            dropped |= set(np.flatnonzero(design.owners == at).tolist())
    smaller = design.without(dropped)
    kept = np.isin(design.terms, smaller.terms)
    rare = [column for column, count in patients.items() if count < MIN_CELL_COUNT - 0.5]
    model.withheld = tuple(np.flatnonzero(np.isin(np.flatnonzero(kept), rare)).tolist())
    read = {feature.variable for feature in smaller.features}
    model.known = tuple(
        replace(
            one,
            stays=rounded_down(one.stays, MIN_PATIENTS),
            frequency=float(f"{one.frequency:.1g}"),
            low=0.0,
            high=0.0,
        )
        for one in model.known
        if one.name in read
    )
    places = kept
    if hazards := model.hazards:
        places, starts = _with_thin_periods_joined(hazards, total, hazards.spread(kept, True))
        model.hazards = replace(hazards, columns=len(smaller.owners), starts=starts)
        model.followed = min(model.followed, hazards.horizon * max(1, starts[-1]))
    if not kept.all():
        notice(
            f"The model's file is of an earlier format, and {(~kept).sum():,} of its terms rest on "
            f"under {MIN_PATIENTS} patients. They are left out, which changes some of its risks."
        )
    if not places.all():
        square, model.design = np.ix_(places, places), smaller
        rest = Term(total.precision[square], total.information[places], total.variability[square])
        model.set_fit(rest.mean(), rest.covariance())


def _require_enough_events(model: FittedRegression, total: Term) -> None:
    """A hazard's summed weight is its number of events."""
    counts = [model.events] if model.clustered else [model.events, model.patients - model.events]
    if model.hazards:
        counts = [round(total.precision[(b.columns.start,) * 2]) for b in model.hazards.blocks]
    if any(is_small(count, MIN_PATIENTS) for count in counts):
        raise InputError(
            f"This model is of an earlier format, and under {MIN_PATIENTS} of its patients have "
            "one of its outcomes, so its coefficients describe them. It can still predict, but "
            "nothing can be written from it. Train it afresh."
        )


def _with_thin_periods_joined(
    hazards: Hazards, total: Term, kept: np.ndarray
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Unmark the steps that few events follow. Return the mask, and the periods that remain."""
    events, thin = total.precision.diagonal() - STEP_RIDGE, set[float]()
    for block in (block for block in hazards.blocks if block.cause == EVENT):
        thin |= set(block.cuts[1:-1][events[block.steps] < MIN_PATIENTS - 0.5].tolist())
    for block in hazards.blocks:
        kept[block.steps] = ~np.isin(block.cuts[1:-1], list(thin))
    return kept, tuple(start for start in hazards.starts if start not in thin)


def _patients_behind(model: FittedRegression, total: Term) -> dict[int, float]:
    """Estimate, for each indicator, the fewest patients who have it, lack it, or set it apart from
    an earlier one. Their summed weight is divided by the weight of their mean row."""

    def is_sparse(one: Input) -> bool:
        """A category has no limits, nor has a nearly constant number. A binary's are its values."""
        return one.limits is None or one.centre in one.limits

    design = Design(tuple(replace(one, sparse=is_sparse(one)) for one in model.design.inputs))
    size, indicators = len(design.owners), design.indicators.tolist()
    sums = (total.precision - model.ridge * np.diag(np.arange(len(total.information)) > 0))[
        :size, :size
    ]
    beta, rows = total.mean()[:size], max(model.patients, *(one.stays for one in model.known), 1)
    usual, unit = sums[0] / sums[0, 0], INDICATOR_SCALE * np.eye(size)
    unit[0, 0] = 1

    def weight(row: np.ndarray) -> float:
        logit = (row @ beta).clip(-20, 20)
        return np.exp(logit) if model.hazards else expit(logit) * expit(-logit)

    def patients(combination: np.ndarray) -> float:
        along = sums @ combination
        if (squares := along @ combination) < 1e-6:
            return np.inf
        mean = along / along[0] if abs(along[0]) > squares / 2 else usual
        each = weight(mean) * (sums[0, 0] / rows / weight(usual) if model.hazards else 1)
        return squares / each

    found: dict[int, float] = {}
    for column in indicators:
        others = [unit[at] for at in (0, *found) if not at or found[at] >= MIN_PATIENTS - 0.5]
        sign = np.sign(sums[0, column]) or 1  # a binary whose centre is 1 has the values 0 and −1
        signs = [1, *(np.sign(sums[0] @ other) for other in others[1:])]
        apart = (sign * unit[column] - s * other for s, other in zip(signs, others, strict=True))
        found[column] = min(patients(unit[column]), *map(patients, apart))
    return found

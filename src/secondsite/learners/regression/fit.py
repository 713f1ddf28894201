"""Fit a regression to totals over its sites: a new one, or one to which sites are added."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING
from itertools import compress
from typing import Literal

import numpy as np

from secondsite.disclosure import is_small
from secondsite.errors import InputError, TooFewPatients, listed
from secondsite.learners.regression.design import Design, design_of, variables_of
from secondsite.learners.regression.disclosure import (
    Patients,
    decided_by_few,
    fewest_patients,
    hide_alone,
    pair_counts,
    rare_indicators,
    small_cells,
    spans_of,
)
from secondsite.learners.regression.equation import Contributor, FittedRegression
from secondsite.learners.regression.likelihood import STEP_RIDGE, Hazards, Term
from secondsite.learners.regression.rows import SiteSums, weighing_only
from secondsite.learners.regression.survey import MOST_CELLS, common_names, survey
from secondsite.learners.regression.ties import with_periods
from secondsite.learners.tabular.summaries import SUMMARIES
from secondsite.learners.variables import two_digits
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.censoring import COMPETING, EVENT
from secondsite.metrics.newton import newton
from secondsite.metrics.sums import Totals, summed, summed_values, totals_of
from secondsite.notices import notice
from secondsite.sites.records.levels import variable_of
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.site import SiteFragment

# The weight of the penalty, by the kind of outcome. A time series has hundreds of features, and
# where each step has a label, the rows of a stay largely repeat each other.
RIDGE = {"patient": 1.0, "stay": 300.0, "step": 5000.0, "event": 5000.0}
MOST_RIDGE_OF_VISITS = 1000.0  # a record has far fewer rows than a stay
INTERCEPT_RIDGE = 0.01
MAX_COEFFICIENTS = 2000
TOLERANCE, MOST_PASSES = 1e-8, 200  # of Newton's method, for scaled coefficients

# What anybody outside this process sees of the sums while a regression is fitted.
Seen = Literal["nothing", "totals", "each site"]


class FragmentSums(SiteSums):
    """The sums of a fragment that may have been in the model before."""

    def __init__(self, model: FittedRegression, fragment: SiteFragment[Stays]) -> None:
        super().__init__(fragment.train, model.card.min_patients)
        self.name, self.earlier = fragment.name, model.earlier_contributor(fragment)
        self.left_at = (
            model.left_at[model.contributors.index(self.earlier)] if self.earlier else None
        )

    @summed
    def hide(self) -> np.ndarray:
        """Make this site's own sums keep the rule. Return its patients and events, if it is new."""
        changed = hide_alone(self, self.name)
        if changed and self.earlier and self.earlier.joint:
            raise TooFewPatients(
                f"The sums of {self.name} were hidden among those of the other sites, and "
                "replacing them would single out some of its patients. "
                "Train at all the sites afresh."
            )
        patients, events = self.patients(False)[:2] * (not self.earlier)
        return np.array([patients, 0 if is_small(events, self.limit) else events])

    @summed_values
    def earlier_term(self, size: int, clustered: bool) -> np.ndarray:
        """Make again the term that the site left in the model. A new site has none."""
        if self.left_at is None:
            return Term.prior(np.zeros(size)).flat(with_variability=True)
        return self.final_term(self.left_at, clustered)


def fit_here(
    model: FittedRegression, fragments: Sequence[SiteFragment[Stays]], *, kept: bool
) -> None:
    """Fit to fragments that are all in this process. A model that is not `kept` needs no sums.

    If all the sites of a model return, and none has a term of its own in it, it is trained afresh.
    """
    returning = [model.earlier_contributor(fragment) for fragment in fragments]
    in_one_total = model.total is None or all(
        contributor and contributor.joint for contributor in returning
    )
    if in_one_total and set(model.contributors) <= set(returning):
        model.contributors = ()
    keys = {fragment.name: fragment.public_digest for fragment in fragments} if kept else {}
    if model.contributors:
        add_sites(model, totals_of([FragmentSums(model, one) for one in fragments]), keys)
        return
    parts = [fragment.train for fragment in fragments]
    cells = sum(len(part.time) for part in parts) * len({n for p in parts for n in p.variables})
    if cells * (len(SUMMARIES) if parts[0].target.timed else 1) < MOST_CELLS and len(parts) > 1:
        parts = [parts[0].pool(parts)]  # which has the same totals, and is quicker
    sites = [SiteSums(part, model.card.min_patients) for part in parts]
    fit_new(model, totals_of(sites), keys, "nothing")


def fit_new(
    model: FittedRegression,
    totals: Totals,
    keys: Mapping[str, str],
    seen: Seen,
    names: Sequence[str] | None = None,
) -> None:
    """Choose the terms and fit them. `names` are any variables that the sites agreed on."""
    limit, target, alone = model.card.min_patients, model.card.target, seen == "each site"
    assert target is not None
    (stays, steps, rows, events), patients = totals(SiteSums.sizes), Patients.of(totals)
    model.ridge = RIDGE["patient" if stays == steps else target.kind]
    if model.card.step == VISIT:
        model.ridge = min(model.ridge, MOST_RIDGE_OF_VISITS)
    model.patients, model.clustered = patients.all, bool(rows > patients.all)
    # With follow-up, few of the events may come by the horizon.
    model.events = 0 if is_small(patients.with_event, limit) else patients.with_event
    model.contributors = tuple(
        Contributor(name, key, joint=not alone) for name, key in keys.items()
    )
    if patients.endings[EVENT] < limit or (patients.endings[0] < limit and not target.horizon):
        _set_placeholder(model, patients)
        return

    names = common_names(totals, limit) if names is None else names
    found, followed = survey(totals, names, int(steps), int(rows), target.timed, limit)
    model.design, model.hazards = design_of(found, totals), None
    if target.horizon:
        _choose_hazards(model, totals, patients, followed)
    if (size := len(model.scales)) > MAX_COEFFICIENTS:
        raise InputError(
            f"The regression would have {size:,} coefficients; the limit is "
            f"{MAX_COEFFICIENTS:,}. List fewer predictors in site.toml."
        )
    lone = _choose_terms(model, totals, seen)
    model.known = variables_of(found, model.design, target.timed, limit)
    if alone:
        model.patients, model.events = totals(FragmentSums.hide).astype(int).tolist()

    ridge = np.r_[INTERCEPT_RIDGE, np.full(len(model.design.owners) - 1, model.ridge)]
    prior = Term.prior(model.hazards.spread(ridge, STEP_RIDGE) if model.hazards else ridge)
    start = np.zeros(len(prior.information))
    start[0] = np.log((events + 0.5) / (rows - events + 0.5))
    beta, term = _solve(model, totals, prior, start)
    model.left_at, covariance = np.tile(beta, (len(keys), 1)), prior.plus(term).covariance()
    hidden = model.patients >= fewest_patients(model.design) and not lone
    for later in spans_of(model.hazards) if keys and not alone else ():
        small, with_values = small_cells(model.design, pair_counts(totals, later), limit)
        hidden &= not with_values.any()
        if small.any():
            term = term.rounded(weighing_only(model.design, model.hazards), beta)
            # With all its digits, the covariance would undo that rounding.
            covariance = np.char.mod("%.6g", covariance).astype(float)
    model.set_fit(beta, covariance)
    model.total = prior.plus(term) if hidden else None


def _choose_hazards(
    model: FittedRegression, totals: Totals, patients: Patients, followed: float
) -> None:
    limit, target = model.card.min_patients, model.card.target
    assert target is not None
    assert target.horizon is not None
    if few := is_small(patients.endings[COMPETING], limit):
        notice(f"Under {limit} training patients have a competing event, so they are censored.")
    columns, competing = len(model.design.owners), bool(target.competing) and not few
    hazards = Hazards(target.horizon, columns, competing, target.timed, scaled=True)
    model.hazards = with_periods(hazards, model.design, totals, limit)
    ends_at_horizon = target.timed and not model.hazards.has_later
    model.followed = target.horizon if ends_at_horizon else two_digits(followed, ROUND_CEILING)


def _set_placeholder(model: FittedRegression, patients: Patients) -> None:
    """Give everyone one risk, which says only that the event, or its absence, is rare."""
    limit, target = model.card.min_patients, model.card.target
    assert target is not None
    rare = limit / 2 / max(patients.all, limit)
    risk = rare if patients.endings[EVENT] < limit else 1 - rare
    notice(
        f"Under {limit} training patients have the event, or lack it. A fit would describe them, "
        "so the regression has no terms, and every risk is a placeholder."
    )
    model.design, model.known, model.total, model.hazards = Design(()), (), None, None
    if target.horizon:
        model.hazards = Hazards(target.horizon, 1, False, target.timed, (0.0,))
        model.followed = target.horizon
    model.patients, model.events = model.patients * (model.patients >= limit), 0
    intercept = np.log(-np.log1p(-risk) if target.horizon else risk / (1 - risk))
    model.set_fit(np.array([intercept]), np.zeros((1, 1)))
    model.withheld = ()


def _choose_terms(model: FittedRegression, totals: Totals, seen: Seen) -> int:
    """Leave out the terms that too few patients decide. Return how many patients still have a
    leverage near 1. A site whose part is seen goes on to hide the rest by itself."""
    limit, first, alone = model.card.min_patients, model.design, seen == "each site"

    def adopt(design: Design) -> np.ndarray:
        model.design = design
        model.hazards = model.hazards and replace(model.hazards, columns=len(design.owners))
        totals(SiteSums.adopt, design, model.hazards)
        return pair_counts(totals, False)

    counts, lone = adopt(model.design), 0
    if dropped := rare_indicators(model.design, counts, limit):
        counts = adopt(model.design.without(dropped))
    if seen == "totals" and model.patients < (needed := fewest_patients(model.design)):
        raise TooFewPatients(
            f"The hospitals together have {model.patients:,} training patients, too few to hide "
            f"their rows in a regression with {len(model.design.owners):,} coefficients, which "
            f"needs {needed:,}. List fewer predictors, or add hospitals."
        )
    if not alone:
        dropped, lone = decided_by_few(totals, model.design, False, [], limit)
        counts = adopt(model.design.without(dropped)) if dropped else counts
    if model.hazards and model.hazards.has_later:
        unused = rare_indicators(model.design, pair_counts(totals, True), limit)
        if not alone:
            unused, later = decided_by_few(totals, model.design, True, unused, limit)
            lone += later
        model.hazards = replace(model.hazards, unused_later=tuple(sorted(unused)))
        totals(SiteSums.adopt, model.design, model.hazards)
    model.withheld = _too_rare_to_report(model, counts)
    if gone := list(compress(first.terms, ~first.kept_in(model.design))):
        names = dict.fromkeys(map(variable_of, gone))  # a level might identify the few who have it
        notice(
            f"Under {limit} training patients would decide some terms, which are left out: "
            f"{listed(names, 12)}. A missing value then counts as the median or the mean, a "
            "category as the reference, and a spline becomes a straight line."
        )
    return lone


def _too_rare_to_report(model: FittedRegression, counts: np.ndarray) -> tuple[int, ...]:
    """Return the indicators that fewer patients have, or lack, than a report may show."""
    indicators = model.design.indicators
    fewer = counts.diagonal()[: 2 * len(indicators)].reshape(2, -1).min(0)
    return tuple(indicators[fewer < model.card.min_cell_count].tolist())


def add_sites(model: FittedRegression, totals: Totals, keys: Mapping[str, str]) -> None:
    """Put these sites' terms into the model, in place of any that they left there before.

    Whoever has the file from before and after can subtract the two, so each site hides its rows.
    """
    model.require_sums()
    assert model.total is not None
    size = len(model.scales)
    totals(SiteSums.adopt, model.design, model.hazards)
    patients, events = totals(FragmentSums.hide).astype(int).tolist()
    earlier = Term.from_flat(totals(FragmentSums.earlier_term, size, model.clustered), size)
    rest = model.total.plus(earlier, -1)
    beta, term = _solve(model, totals, rest, model.total.mean())
    model.total = rest.plus(term)
    model.set_fit(beta, model.total.covariance())
    replaced = [model.contributor_of(name, key) for name, key in keys.items()]
    staying = [
        at for at, contributor in enumerate(model.contributors) if contributor not in replaced
    ]
    model.contributors = (
        *(model.contributors[at] for at in staying),
        *(Contributor(*pair) for pair in keys.items()),
    )
    model.left_at = np.r_[model.left_at[staying], np.tile(beta, (len(keys), 1))]
    model.patients, model.events = model.patients + patients, model.events + events


def _solve(
    model: FittedRegression, totals: Totals, rest: Term, start: np.ndarray
) -> tuple[np.ndarray, Term]:
    """Minimise the sites' loss plus the quadratic term `rest`. Return β, and their term there."""

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        found = totals(SiteSums.term, beta)
        loss = found[0] + beta @ (rest.precision @ beta / 2 - rest.information)
        return loss, rest.plus(Term.from_flat(found[1:], len(beta))).mean() - beta

    beta, converged = newton(derivatives, start, TOLERANCE, MOST_PASSES)
    if not converged:
        notice(f"The fit was still moving after {MOST_PASSES} passes, so it is not exact.")
    if not model.fits_calibration:
        model.card.calibration = (Calibration(),)  # an earlier recalibration no longer fits
    return beta, Term.from_flat(totals(SiteSums.final_term, beta, model.clustered), len(beta))

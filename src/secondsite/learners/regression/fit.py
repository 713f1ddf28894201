"""Fit a regression to totals over its sites: a new one, or one to which sites are added."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING
from functools import lru_cache, partial
from typing import Literal

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

from secondsite.disclosure import is_small
from secondsite.errors import InputError, TooFewPatients, listed
from secondsite.learners.regression.design import Design
from secondsite.learners.regression.disclosure import (
    Patients,
    decided_by_few,
    fewest_patients,
    hide_alone,
    pair_counts,
    products_of,
    rare_indicators,
    small_cells,
    spans_of,
)
from secondsite.learners.regression.equation import Contributor, FittedRegression
from secondsite.learners.regression.formula import (
    MAX_COEFFICIENTS,
    formula_design,
    parse_formula,
    plain_design,
)
from secondsite.learners.regression.imputation import MOST_IMPUTED
from secondsite.learners.regression.inference import Inference, estimates_of, within_variables
from secondsite.learners.regression.inputs import design_of, variables_of, with_imputer
from secondsite.learners.regression.likelihood import Hazards, Term
from secondsite.learners.regression.multiple_imputation import completed_copies
from secondsite.learners.regression.penalty import Penalty, by_kind, chosen_penalty
from secondsite.learners.regression.rows import MOST_KEPT_CELLS, SiteSums, weighing_only
from secondsite.learners.regression.survey import MOST_CELLS, Distribution, common_names, survey
from secondsite.learners.regression.ties import with_periods
from secondsite.learners.tabular.summaries import SUMMARIES
from secondsite.learners.variables import two_digits
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.censoring import COMPETING, EVENT
from secondsite.metrics.newton import newton
from secondsite.metrics.sums import Totals, summed, summed_values, totals_of
from secondsite.notices import notice
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.site import SiteFragment

# The weight of the penalty for stays, by the kind of outcome. Their rows largely repeat each other,
# which a marginal likelihood would take for evidence. A cohort's choice starts from its entry.
RIDGE = {"patient": 20.0, "stay": 300.0, "step": 5000.0, "event": 5000.0}
MOST_RIDGE_OF_VISITS = 1000.0  # a record has far fewer rows than a stay
# Of many steps, those without the event are sampled, but stay so many times the others.
MOST_THINNING, FEWEST_PER_EVENT = 12, 3
TOLERANCE, MOST_PASSES = 1e-7, 200  # of Newton's method, for scaled coefficients
ROUGH, MOST_CHOICES = 0.05, 20  # the tolerance while the penalty is chosen, and how often it is
PASSES_TO_SEPARATE = 30  # a fit with no penalty that needs more has no maximum

_THREADS = ThreadpoolController()  # of NumPy and SciPy, which take longer to find than a small fit

# What anybody outside this process sees of the sums while a regression is fitted.
Seen = Literal["nothing", "totals", "each site"]


class FragmentSums(SiteSums):
    """The sums of a fragment that may have been in the model before."""

    def __init__(self, model: FittedRegression, fragment: SiteFragment[Stays]) -> None:
        super().__init__(fragment.train, model.card.min_patients)
        self.name, self.earlier = fragment.name, model.earlier_contributor(fragment)
        self.sample(model.every)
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
            return Term.prior(np.zeros((size, size))).flat(with_variability=True)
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
    parts = each = [fragment.train for fragment in fragments]
    cells = sum(len(part.time) for part in parts) * len({n for p in parts for n in p.variables})
    if cells * (len(SUMMARIES) if parts[0].target.timed else 1) < MOST_CELLS and len(parts) > 1:
        parts = [parts[0].pool(parts)]  # which has the same totals, and is quicker
    sites = [SiteSums(part, model.card.min_patients) for part in parts]
    with _THREADS.limit(limits=1 if cells < MOST_CELLS else None):  # more would mostly wait
        fit_new(model, totals_of(sites), keys, "nothing", to_impute=each)


def fit_new(
    model: FittedRegression,
    totals: Totals,
    keys: Mapping[str, str],
    seen: Seen,
    names: Sequence[str] | None = None,
    to_impute: Sequence[Stays] = (),
) -> None:
    """Choose the terms and fit them. `names` are any variables that the sites agreed on, and
    `to_impute` the sites' rows, which multiple imputation needs. With no `keys`, the model only
    gives risks."""
    limit, target, alone = model.card.min_patients, model.card.target, seen == "each site"
    assert target is not None
    (stays, steps, rows, events), patients = totals(SiteSums.sizes), Patients.of(totals)
    model.ridge = RIDGE["patient" if stays == steps else target.kind]
    if model.card.step == VISIT:
        model.ridge = min(model.ridge, MOST_RIDGE_OF_VISITS)
    model.ridge = model.ridge if isinstance(model.penalty, str) else model.penalty
    model.patients, model.clustered = patients.all, bool(rows > patients.all)
    # With follow-up, few of the events may come by the horizon.
    model.events = 0 if is_small(patients.with_event, limit) else patients.with_event
    model.contributors = tuple(
        Contributor(name, key, joint=not alone) for name, key in keys.items()
    )
    model.hazards, model.total, model.prior, model.every, model.chosen = None, None, None, 1, {}
    if patients.endings[EVENT] < limit or (patients.endings[0] < limit and not target.horizon):
        _set_placeholder(model, patients)
        return

    names = common_names(totals, limit) if names is None else names
    found, followed = survey(totals, names, int(steps), int(rows), target.timed, limit)
    _choose_design(model, found, totals, patients, seen)
    if target.horizon:
        _choose_hazards(model, totals, patients, followed)
    elif target.timed and rows * len(model.scales) > MOST_KEPT_CELLS:
        model.every = int(np.clip((rows - events) // (FEWEST_PER_EVENT * events), 1, MOST_THINNING))
        totals(SiteSums.sample, model.every)
    _require_size(len(model.scales))
    lone = _choose_terms(model, totals, seen)
    if alone:
        model.patients, model.events = totals(FragmentSums.hide).astype(int).tolist()
    if not model.formula and _imputes(model):
        design = with_imputer(model.design, model.design, found, totals, limit)
        flags = np.flatnonzero(design.is_flag).tolist() if model.imputations else []
        _adopt(model, totals, design.without(flags) if flags else design)
    model.known = variables_of(found, model.design, target.timed, limit)
    model.withheld = _too_rare_to_report(model, pair_counts(totals, False)) if keys else ()

    start = np.zeros(len(model.scales))
    start[0] = np.log((events + 0.5) / (rows - events + 0.5))
    hidden = bool(keys) and model.patients >= fewest_patients(model.design) and not lone
    rounds = False
    for later in spans_of(model.hazards) if keys and not alone else ():
        small, with_values = small_cells(model.design, pair_counts(totals, later), limit)
        hidden, rounds = hidden and not with_values.any(), rounds or bool(small.any())
    imputes = model.imputations and any(one.incomplete for one in found)
    each = _imputations(model, to_impute) if imputes else [totals]
    chooses = model.penalty == "auto" and stays == steps
    _fit_terms(model, each, start, chooses=chooses, hidden=hidden, rounds=rounds)


def _fit_terms(
    model: FittedRegression,
    each: Iterable[Totals],
    start: np.ndarray,
    *,
    chooses: bool,
    hidden: bool,
    rounds: bool,
) -> None:
    """Fit the chosen terms to each imputation, with the penalty that the first `chooses`.

    The model keeps its sums only if they leave every patient `hidden`. With `rounds`, the sums of
    weights are rounded first. A model with no contributors only gives risks.
    """
    nothing, kept = Term.prior(np.zeros((len(start),) * 2)), bool(model.contributors)
    exact, safe, penalty = [], [], None
    for one in each:
        start, term, penalty = _solve(
            model, one, nothing, start, chooses and not penalty, penalty, kept=kept
        )
        exact.append(penalty.term.plus(term))
        if rounds:
            term = term.rounded(weighing_only(model.design, model.hazards), start)
        safe.append(penalty.term.plus(term) if rounds else exact[-1])
    assert penalty
    if not kept:
        model.set_fit(np.mean([fit.mean() for fit in exact], 0))
        return
    model.left_at = np.tile(start, (len(model.contributors), 1))
    if hidden and not model.imputations:
        model.total, model.prior = safe[0], penalty.term.precision if model.chosen else None
    set_estimates(model, exact, penalty, safe if hidden else ())


def _require_size(size: int) -> None:
    if size > MAX_COEFFICIENTS:
        raise InputError(
            f"The regression would have {size:,} coefficients; the limit is "
            f"{MAX_COEFFICIENTS:,}. List fewer predictors in site.toml."
        )


def _imputes(model: FittedRegression) -> bool:
    is_cohort = model.card.target is not None and not model.card.target.timed
    return is_cohort and 0 < len(model.design.features) <= MOST_IMPUTED


def _choose_design(
    model: FittedRegression,
    found: Sequence[Distribution],
    totals: Totals,
    patients: Patients,
    seen: Seen,
) -> None:
    """Give the model the default terms, or its formula's.

    A formula's terms are made of imputed values, so its imputer comes first. Sites whose parts can
    be told apart get none: each hides other patients from the two, and the difference would show.
    """
    formula, limit = model.formula and parse_formula(model.formula), model.card.min_patients
    events = min(patients.endings[EVENT], patients.all - patients.with_event)
    design = (
        plain_design(formula, found, totals, events, model.card.min_cell_count)
        if formula
        else design_of(found, totals, events)
    )
    model.design = others = design
    if not formula:
        return
    if _imputes(model) and seen != "each site":
        _without_rare_terms(model, totals, seen)
        named, checked = {name.casefold() for name in formula.variables}, model.design
        lost = _lost(design, checked)
        _note_rare([t for t in lost if t.casefold().removesuffix(" missing") not in named], limit)
        design = with_imputer(design, checked, found, totals, limit)
        gone = ~design.kept_in(checked) | (design.is_flag & bool(model.imputations))
        others = design.without(np.flatnonzero(gone).tolist())
    model.design = formula_design(formula, design, others, totals, patients.all, limit)


def _imputations(model: FittedRegression, sites: Sequence[Stays]) -> Iterator[Totals]:
    assert model.imputations
    for copy in completed_copies(sites, model.imputations, model.card.split_seed):
        totals = totals_of([SiteSums(copy, model.card.min_patients)])
        totals(SiteSums.adopt, model.design, model.hazards)
        yield totals


def set_estimates(
    model: FittedRegression, fits: Sequence[Term], penalty: Penalty, safe: Sequence[Term] = ()
) -> None:
    """A covariance gives sums away, so it comes from `safe` ones, or else is only approximate."""
    design, hazards = model.design, model.hazards
    beta, covariance, inference = estimates_of(design, hazards, fits, penalty)
    if not safe:
        covariance = within_variables(design, hazards, covariance, fits[0].precision)
    elif safe[0] is not fits[0]:
        covariance = estimates_of(design, hazards, safe, penalty)[1]
    model.inference = replace(inference, approximate=not safe)
    model.set_fit(beta, covariance)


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
    model.design, model.known = Design(()), ()
    if target.horizon:
        model.hazards = Hazards(target.horizon, 1, False, target.timed, (0.0,))
        model.followed = target.horizon
    model.patients, model.events = model.patients * (model.patients >= limit), 0
    intercept = np.log(-np.log1p(-risk) if target.horizon else risk / (1 - risk))
    model.set_fit(np.array([intercept]))
    model.withheld, model.inference = (), Inference()


def _adopt(model: FittedRegression, totals: Totals, design: Design) -> None:
    model.design = design
    model.hazards = model.hazards and replace(model.hazards, columns=len(design.owners))
    totals(SiteSums.adopt, design, model.hazards)


def _without_rare_terms(model: FittedRegression, totals: Totals, seen: Seen) -> int:
    """Leave out the terms that too few patients decide. Return how many patients still have a
    leverage near 1. A site whose part is seen goes on to hide the rest by itself."""
    limit = model.card.min_patients
    _adopt(model, totals, model.design)
    if dropped := rare_indicators(model.design, pair_counts(totals, False), limit):
        _adopt(model, totals, model.design.without(dropped))
    if seen == "totals":
        _require_enough(model)
    if seen == "each site":
        return 0
    dropped, lone = decided_by_few(totals, model.design, False, [], limit)
    if dropped:
        _adopt(model, totals, model.design.without(dropped))
    return lone


def _require_enough(model: FittedRegression) -> None:
    if model.patients < (needed := fewest_patients(model.design)):
        raise TooFewPatients(
            f"The hospitals together have {model.patients:,} training patients, too few to hide "
            f"their rows in a regression with {len(model.design.owners):,} coefficients, which "
            f"needs {needed:,}. List fewer predictors, or add hospitals."
        )


def _choose_terms(model: FittedRegression, totals: Totals, seen: Seen) -> int:
    """Settle the design, with any hazards beyond the horizon, and tell what it has lost. Return how
    many patients have a leverage near 1."""
    limit, first, alone = model.card.min_patients, model.design, seen == "each site"
    lone = _without_rare_terms(model, totals, seen)
    _note_rare(_lost(first, model.design), limit)
    if not model.ridge and not alone:
        _without_aliased(model, totals)
    if model.hazards and model.hazards.has_later:
        unused = rare_indicators(model.design, pair_counts(totals, True), limit)
        if not alone:
            unused, later = decided_by_few(totals, model.design, True, unused, limit)
            lone += later
        model.hazards = replace(model.hazards, unused_later=tuple(sorted(unused)))
        totals(SiteSums.adopt, model.design, model.hazards)
    return lone


def _lost(design: Design, smaller: Design) -> list[str]:
    """Name the columns that a design has lost, without a level, which might identify patients."""
    gone = np.flatnonzero(~design.kept_in(smaller))
    return [
        design.inputs[design.owners[at]].term + " missing" * bool(design.is_flag[at]) for at in gone
    ]


def _note_rare(terms: Sequence[str], limit: int) -> None:
    if terms:
        notice(
            f"Under {limit} training patients would decide some terms, which are left out: "
            f"{listed(dict.fromkeys(terms), 12)}. A missing value then counts as the median or is "
            "imputed, a category counts as the reference, and a spline becomes a straight line. "
            "If extreme values are the cause, transform the number in `formula`, as with log."
        )


def _without_aliased(model: FittedRegression, totals: Totals) -> None:
    """Leave out each column that the earlier ones add up to, as R does. No data could tell their
    coefficients apart."""
    design = model.design
    gram = products_of(totals, False, list(range(len(design.owners))))
    sizes = gram.diagonal().clip(1e-12) ** 0.5
    left = np.linalg.cholesky(gram / np.outer(sizes, sizes) + 1e-12 * np.eye(len(gram))).diagonal()
    if aliased := np.flatnonzero(left < 1e-4).tolist():
        _adopt(model, totals, design.without(aliased))
        notice(
            "Some columns follow from the ones before them, and are left out of a fit with no "
            f"penalty: those of {listed(dict.fromkeys(_lost(design, model.design)), 12)}."
        )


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
    rest, chooses = model.total.plus(earlier, -1), model.prior is not None
    before = Penalty.fixed(model.ridge, model.design, model.hazards)
    rest = rest.plus(before.term if model.prior is None else Term.prior(model.prior), -1)
    beta, term, penalty = _solve(model, totals, rest, model.total.mean(), chooses)
    model.total = rest.plus(term).plus(penalty.term)
    model.prior = penalty.term.precision if model.chosen else None
    set_estimates(model, [model.total], penalty, [model.total])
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
    model: FittedRegression,
    totals: Totals,
    rest: Term,
    start: np.ndarray,
    chooses: bool,
    penalty: Penalty | None = None,
    *,
    kept: bool = True,
) -> tuple[np.ndarray, Term, Penalty]:
    """Minimise the sites' loss plus the penalty and `rest`, which stands for any earlier sites.

    Return β, these sites' term there, and the penalty. One that the model `chooses` is chosen anew
    from the quadratic term at each rough fit, until it stays. A model that is not `kept` only
    gives risks, which it has even if a term separates the outcomes.
    """
    design, hazards = model.design, model.hazards
    penalty = penalty or Penalty.fixed(model.ridge, design, hazards)

    @lru_cache(maxsize=2)
    def term_at(beta: bytes) -> tuple[float, Term]:
        found = totals(SiteSums.term, np.frombuffer(beta))
        return found[0], Term.from_flat(found[1:], len(start))

    def derivatives(known: Term, beta: np.ndarray) -> tuple[float, np.ndarray]:
        loss, term = term_at(beta.tobytes())
        loss += beta @ (known.precision @ beta / 2 - known.information)
        factor, singular = lapack.dpotrf(known.precision + term.precision, clean=0, overwrite_a=1)
        step = lapack.dpotrs(factor, known.information + term.information)[0] - beta
        step *= np.nan if singular else 1
        return loss, step

    beta = start
    for choice in range(MOST_CHOICES if chooses else 0):
        chosen = chosen_penalty(rest.plus(term_at(beta.tobytes())[1]), design, hazards, penalty)
        model.chosen = by_kind(penalty := chosen or penalty, design)
        if choice and not chosen:
            break
        beta, _ = newton(partial(derivatives, rest.plus(penalty.term)), beta, ROUGH, MOST_PASSES)
    passes = MOST_PASSES if model.ridge else PASSES_TO_SEPARATE
    beta, converged = newton(partial(derivatives, rest.plus(penalty.term)), beta, TOLERANCE, passes)
    if kept and not (converged or model.ridge):
        sizes = hazards.spread(np.arange(len(design.owners)), 0) if hazards else range(len(beta))
        owner = design.owners[max(zip(np.abs(beta) * np.sign(sizes), sizes, strict=True))[1]]
        raise InputError(
            f"With `penalty=0` the fit has no finite coefficients. Probably "
            f"{design.inputs[owner].term} separates the outcomes, as a category does in which "
            "nobody has the event. Merge such a category, or leave `penalty` out."
        )
    if not converged:
        notice(f"The fit was still moving after {MOST_PASSES} passes, so it is not exact.")
    if not model.fits_calibration:
        model.card.calibration = (Calibration(),)  # an earlier recalibration no longer fits
    if not kept:
        return beta, term_at(beta.tobytes())[1], penalty
    term = Term.from_flat(totals(SiteSums.final_term, beta, model.clustered), len(beta))
    return beta, term, penalty

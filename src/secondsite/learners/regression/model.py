"""The regression as a kind of model: which sites it takes, and how it is fitted and stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, TypeAdapter
from scipy.special import expit

from secondsite.disclosure import MIN_CELL_COUNT, MIN_PATIENTS, is_small, rounded_down
from secondsite.errors import InputError, listed
from secondsite.learners.base import PlannedVisit
from secondsite.learners.card import Card, Count, StoredCard
from secondsite.learners.options import MOST_IMPUTATIONS, RegressionOptions
from secondsite.learners.regression.design import INDICATOR_SCALE, LARGEST, Design, Input
from secondsite.learners.regression.equation import Contributor, FittedRegression
from secondsite.learners.regression.fit import (
    MOST_THINNING,
    FragmentSums,
    add_sites,
    fit_here,
    fit_new,
    set_estimates,
)
from secondsite.learners.regression.formula import parse_formula
from secondsite.learners.regression.imputation import Imputer
from secondsite.learners.regression.inference import Inference
from secondsite.learners.regression.likelihood import STEP_RIDGE, Hazards, Term
from secondsite.learners.regression.multiple_imputation import validation_logits
from secondsite.learners.regression.penalty import Penalty
from secondsite.learners.regression.survey import SurveySums, common_names
from secondsite.learners.site_checks import (
    counts_in_words,
    note_differences,
    require_shared,
    unlearned,
)
from secondsite.learners.tabular.summaries import feature_chunks
from secondsite.learners.variables import Variable
from secondsite.metrics.censoring import EVENT
from secondsite.metrics.sums import Totals
from secondsite.notices import notice
from secondsite.sites.records.dictionary import Declared
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site, SiteFragment, nominal_digest
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile


@dataclass(frozen=True)
class _Details:
    """The JSON of a regression's model file. `FittedRegression` has the same fields."""

    card: StoredCard
    ridge: float
    inputs: tuple[Input, ...]
    variables: tuple[Variable, ...]
    stops: tuple[Contributor, ...]  # its contributors
    patients: Count
    events: Count
    followed: float
    clustered: bool
    withheld: tuple[Count, ...]
    hazards: Hazards | None = None
    imputer: Imputer | None = None
    formula: str | None = None
    penalty: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    imputations: Annotated[int, Field(ge=2, le=MOST_IMPUTATIONS)] | None = None
    chosen: dict[str, float] = field(default_factory=dict)
    inference: Inference = Inference()  # noqa: RUF009
    every: Annotated[int, Field(ge=1, le=MOST_THINNING)] = 1


@dataclass
class RegressionModel(FittedRegression):
    """A regression that can be fitted, stored and given further sites."""

    kind = "regression"
    description = "a regression"
    title = "Regression validation report"

    _names: list[str] | None = None  # that a consortium has agreed on; never stored

    @classmethod
    def check_options(cls, options: RegressionOptions) -> None:
        cls.declared(options)

    @classmethod
    def declared(cls, options: RegressionOptions) -> Declared:
        if options.formula is None:
            return Declared()
        formula = parse_formula(options.formula)
        if options.imputations and formula.reads_blanks:
            raise InputError(
                "`formula` has missing(...), but no value is missing once `imputations` have "
                "filled them in. Leave one of the two out."
            )
        # A column named site divides the table, unless site.toml lists it as a predictor.
        used, categories = (
            frozenset(map(str.casefold, n)) - {"site"} for n in (formula.used, formula.categories)
        )
        return Declared(used, categories, not formula.others)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: RegressionOptions, device: str
    ) -> Self:
        for name in ("formula", "imputations"):
            if card.step and getattr(options, name):
                raise InputError(
                    f"`{name}` is for a cohort with a row for each patient, but {first.name} "
                    "follows patients over time. Leave it out."
                )
        labels = [entry.column for entry in card.dictionary if entry.type == "label"]
        outcome = options.formula and parse_formula(options.formula).outcome
        if outcome and labels and outcome.casefold() not in map(str.casefold, labels):
            raise InputError(
                f'`formula` has {outcome} before "~", but the label is in the column {labels[0]}. '
                "Name the label and any follow-up in site.toml, and give only the terms."
            )
        return cls(card, options.formula, options.penalty, options.imputations)

    def learner_settings(self) -> dict[str, Any]:
        return {"formula": self.formula, "penalty": self.penalty, "imputations": self.imputations}

    def configure(self, options: RegressionOptions) -> None:
        for name, own in self.learner_settings().items():
            if getattr(options, name) not in (None, "auto", own):
                raise InputError(
                    f"The model in `from_model` brings its own `{name}`, which cannot change on "
                    "the way. Leave that out."
                )

    @classmethod
    def needs_tune_part(cls, card: Card) -> bool:
        return card.step is not None

    def refitted_to(self, sites: Sequence[SiteFragment[Stays]]) -> Self:
        fit_here(
            model := type(self)(replace(self.card), **self.learner_settings()), sites, kept=False
        )
        return model

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        super().check_sites(training, external)
        for fragment in training:
            self.earlier_contributor(fragment)
            self.require_defined(fragment.train, fragment.name)
        for site in external:
            require_shared(self.known, site.data, site.name)

    def check_site(self, site: Site[Stays]) -> None:
        super().check_site(site)
        self.require_defined(site.data, site.name)
        self._note_limits(site.data, site.name)

    def _note_limits(self, stays: Stays, site: str) -> None:
        """Give a notice of a cohort's values that the limits change, such as a 9 among 0 and 1."""
        limited = [one for one in self.design.inputs if one.limits and not one.factors]
        if stays.target.timed or not limited:
            return
        low, high = np.array([one.limits for one in limited], np.float32).T
        each = feature_chunks(stays, [one.feature for one in limited])
        counts = sum(
            (((rows < low) | (rows > high)).sum(0) for rows in each), np.zeros(len(low), int)
        )
        for named, what in (
            (False, "count as the nearer of the two"),
            (True, "are used as they are"),
        ):
            if outside := [
                f"{counts[at]:,} value(s) of {limited[at].feature.variable} lie outside "
                f"{low[at]:g} to {high[at]:g}"
                for at in np.flatnonzero(counts)
                if limited[at].named == named
            ]:
                notice(
                    f"{site}: {listed(outside, 12, 120)}, and {what}. If they are codes, list "
                    "them under missing in site.toml.",
                    site,
                    kind="beyond limits" + " in a formula" * named,
                )

    def imputed_logits(self, data: Stays) -> np.ndarray | None:
        if not self.imputations:
            return None
        names = [feature.variable for feature in self.features]
        return validation_logits(self.logits, names, data, self.imputations)

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        fragments, adding = [visit.fragment, *visit.others], bool(self.contributors)
        fit_here(self, fragments, kept=True)
        for fragment in fragments:
            note_differences(self.known, fragment.train, fragment.name)
            self._note_limits(fragment.train, fragment.name)
            if adding and not self.formula:
                self._note_without_terms(fragment.train, fragment.name)

    def _note_without_terms(self, stays: Stays, site: str) -> None:
        """Give a notice of what a site that is added has, and the first sites gave no term."""
        known = {variable_of(variable.name).casefold() for variable in self.known}
        names = [] if stays.long else map(variable_of, stays.measured_variables)
        found = [*dict.fromkeys(name for name in names if name.casefold() not in known)]
        if counts := counts_in_words(unlearned(self.variables, stays)):
            found.append(counts)
        if found:
            notice(
                f"{site} has {listed(found, 20, 1000)}, for which the model has no term. A "
                "variable is then ignored, and a blank or a category is fitted as the median or "
                "the reference. To give them terms, train at all the sites afresh.",
                site,
                kind="no terms",
            )

    def contributor(self, fragment: SiteFragment[Stays]) -> object:
        return FragmentSums(self, fragment)

    def agree_on_variables(self, totals: Totals) -> bool:
        """A variable that has only numbers at one hospital may be a category at the others."""
        if self.imputations:
            raise InputError(
                "`imputations` needs all the rows on one machine. Leave it out, and each missing "
                "value is imputed once, by a model that is learned from the hospitals' sums."
            )
        if self.contributors:
            return True
        names = common_names(totals, self.card.min_patients)
        if totals(SurveySums.read_as_numbers, names).any():
            self.known = tuple(Variable(name) for name in names if isinstance(name, Level))
            return False
        self._names = names
        return True

    def fit_totals(self, totals: Totals, fragments: Mapping[str, str], *, alone: bool) -> None:
        if self.contributors:
            add_sites(self, totals, fragments)
        else:
            fit_new(self, totals, fragments, "each site" if alone else "totals", self._names)

    def keep_the_rule(self) -> None:
        without_rare_terms(self)

    def settings(self) -> dict[str, object]:
        kind = "hazard" if self.hazards else "logistic"
        splines = any(one.knots for one in self.design.inputs)
        chosen = ", ".join(f"{weight:g} for {of}" for of, weight in self.chosen.items())
        return {
            "model": "ridge " * bool(self.ridge)
            + f"{kind} regression"
            + " with restricted cubic splines" * splines,
            **{name: value for name, value in self.learner_settings().items() if value is not None},
            **self.input_settings(),
            "coefficients": len(self.design.owners),
            "ridge": chosen or self.ridge,
            "training_patients": self.released_counts()[0],
        }

    def to_file(self) -> ModelFile:
        stored: dict[str, Any] = vars(self) | {
            "inputs": self.design.inputs,
            "imputer": self.imputer,
            "variables": self.known,
            "stops": self.contributors,
        }
        stored["patients"], stored["events"] = self.released_counts()
        details = _Details(*(stored[key.name] for key in fields(_Details)))
        tensors = {"parameters": self.parameters, "covariance": self.parameter_covariance}
        if self.total:
            tensors |= vars(self.total) | {"left_at": self.left_at}
            tensors |= {} if self.prior is None else {"prior": self.prior}
        unset = {key for key, value in vars(details).items() if value is None}
        plain = _DETAILS.dump_python(details, mode="json", exclude=unset)
        return ModelFile(self.kind, tensors, plain)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        is_old = "summaries" in file.details
        details = _DETAILS.validate_python(upgraded_details(file) if is_old else file.details)
        stored = dict(vars(details))
        stored["contributors"] = stored.pop("stops")
        if "penalty" not in file.details:
            stored["penalty"] = details.ridge
        design = Design(stored.pop("inputs"), stored.pop("imputer"))
        model = cls(design=design, known=stored.pop("variables"), **stored)
        hazards, target, columns = model.hazards, model.card.target, len(model.design.owners)
        if len({feature.key for feature in model.features}) < len(model.features):
            raise ValueError("it has a predictor twice")
        if max(model.withheld, default=0) >= columns or (hazards and hazards.columns != columns):
            raise ValueError("its columns do not fit its predictors")
        if model.contributors and bool(hazards) != bool(target and target.horizon):
            raise ValueError("its hazards do not fit its outcome")
        with np.errstate(all="ignore"):
            model._take_tensors(file.tensors, is_old=is_old)
            if not np.abs(model.parameters).max() < LARGEST:
                raise ValueError("its coefficients are too large")
        return model

    def _take_tensors(self, tensors: dict[str, np.ndarray], *, is_old: bool) -> None:
        """A file of format version 1 has only the sums, from which its parameters follow."""
        count, has_sums = len(self.scales), is_old or "precision" in tensors
        square, shapes = (count, count), dict[str, tuple[int, ...]]()
        if has_sums:
            shapes |= {"precision": square, "information": (count,), "variability": square}
            shapes |= {"left_at": (len(self.contributors), count)}
        if has_sums and self.chosen:
            shapes |= {"prior": square}
        of_each = self.inference.errors, self.inference.degrees, self.inference.missing_information
        if {*map(len, of_each)} - {0, count}:
            raise ValueError("its errors do not fit its predictors")
        if not is_old:
            shapes |= {"parameters": (count,), "covariance": square}
        found = {name: array.shape for name, array in tensors.items() if array.dtype == np.float64}
        if found != shapes:
            raise ValueError("its sums do not fit its predictors")
        if has_sums:
            self.total = Term(*(tensors[key.name] for key in fields(Term)))
            self.left_at, self.prior = tensors["left_at"], tensors.get("prior")
            np.linalg.cholesky(self.total.precision)  # a ValueError if no fit could have made it
        if is_old and self.total:
            self.set_fit(self.total.mean(), self.total.covariance())
        else:
            self.parameters = tensors["parameters"]
            self.parameter_covariance = tensors["covariance"]


_DETAILS = TypeAdapter(_Details)


# The rest reads a file of format version 1, whose sums and terms may be one patient's.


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
    kept = design.kept_in(smaller)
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
    square, model.design = np.ix_(places, places), smaller
    rest = Term(total.precision[square], total.information[places], total.variability[square])
    ridge = Penalty.fixed(model.ridge, smaller, model.hazards)
    set_estimates(model, [rest], ridge)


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

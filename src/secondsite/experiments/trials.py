"""A study's single fits: which of them make up each variant, and how each is run and measured."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations, product

from secondsite.errors import InputError, listed
from secondsite.experiments.jobs import Results, on_one_core
from secondsite.experiments.settings import CalibrationKind, Scenario, Variant
from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Fittable
from secondsite.learners.calibration import TuneRows, calibrate_by_temperature
from secondsite.learners.card import Card
from secondsite.learners.development import RunSites
from secondsite.learners.fingerprint import hashed, settings_hash, site_hash
from secondsite.learners.fit import Schedule, fit, with_tests
from secondsite.learners.options import NetworkOptions, TrainOptions
from secondsite.learners.predictions import sample_at
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.measures import MAIN, measure
from secondsite.notices import given_notices
from secondsite.sites.predictions.table import UNFAMILIAR, note_flags
from secondsite.sites.site import Site
from secondsite.storage.model_file import ModelFile
from secondsite.version import __version__

KEPT = (*MAIN, "utility")
MAX_ORDERS = 120

Order = tuple[str, ...]  # the names of the sites that are trained on
Measures = dict[str, dict[str, Draws]]  # by site, and then by measure


@dataclass(frozen=True)
class Trial:
    """One fit of a study. Variants that have the same settings share it."""

    scenario: str
    settings: str  # the hash of its options
    order: Order
    left_out: str | None
    seed: int
    alone: int | None  # the index of the only fragment that it trains on, if it has only one
    options: TrainOptions = field(compare=False)
    first_visit: str = field(compare=False)  # the same hash but for the anchor, which that lacks

    @property
    def start(self) -> "Trial":
        """What trials have in common whose first visit is the same."""
        return replace(self, settings=self.first_visit)


@dataclass(frozen=True)
class Entry:
    """One trial's part in a variant."""

    variant: str
    trial: Trial
    calibration: CalibrationKind
    key: str  # the name of its result, which is a hash of all that the result depends on


def entries(
    name: str, scenario: Scenario, variants: Sequence[Variant], sites: RunSites
) -> Iterator[Entry]:
    """Yield a scenario's entries seed by seed, so that an unfinished study has whole seeds."""
    data = [sorted(map(site_hash, group)) for group in (sites.development, sites.external)]
    hashes = {
        variant.name: (settings_hash(variant.options), settings_hash(_unanchored(variant.options)))
        for variant in variants
    }
    arrangements = _arrangements(scenario, sites)
    for seed, (given, left_out), variant in product(scenario.seeds, arrangements, variants):
        options, (settings, first_visit) = variant.options, hashes[variant.name]
        order = tuple(sorted(given)) if variant.alone or options.pooled else given
        for alone in range(len(order) * options.fragments) if variant.alone else [None]:
            fitted = settings, order, left_out, seed, alone
            key = hashed(__version__, data, fitted, scenario.resamples, variant.calibration)[:24]
            trial = Trial(name, *fitted, replace(options, seed=seed), first_visit)
            yield Entry(variant.name, trial, variant.calibration, key)


def _arrangements(scenario: Scenario, cohort: RunSites) -> list[tuple[Order, str | None]]:
    """Return each order of the sites that are trained on, with the site that is left out if any."""
    names = tuple(site.name for site in cohort.development)
    if scenario.leave_one_out and len(names) < 2:
        raise InputError(f"leave_one_out needs two sites or more, and there is only {names[0]}.")
    if scenario.orders == "all" and math.factorial(len(names)) > MAX_ORDERS:
        raise InputError(
            f"{len(names)} sites have over {MAX_ORDERS} orders, which is the limit. "
            'List some, or use orders = "reversed".'
        )
    if isinstance(scenario.orders, str):
        known = {"given": [names], "reversed": [names, names[::-1]], "all": permutations(names)}
        orders = list(known[scenario.orders])
    elif not (orders := list(scenario.orders)) or any(sorted(o) != sorted(names) for o in orders):
        raise InputError(f"Each of the orders must name every site once: {listed(names, 20)}.")
    found = [
        (tuple(name for name in order if name != left_out), left_out)
        for left_out in (cohort.held_out if scenario.leave_one_out else [None])
        for order in orders
    ]
    return list(dict.fromkeys(found))


def _unanchored(options: TrainOptions) -> TrainOptions:
    anchored = isinstance(options, NetworkOptions) and options.fisher
    return replace(options, fisher=0.0) if anchored else options  # type: ignore[call-arg]


def run_trials(
    trials: Mapping[Trial, Mapping[CalibrationKind, str]], sites: RunSites, resamples: int
) -> Iterator[Results]:
    """Run trials that share their first visit, and yield each one's results.

    A trial has a result for each kind of calibration, under the name that is given for it.
    """
    shared: list[tuple[Fittable, dict[str, Draws]]] | None = [] if len(trials) > 1 else None
    for trial, names in trials.items():
        with on_one_core(trial.options):
            try:
                each = _measured(trial, list(names), sites, resamples, shared)
            except InputError as error:
                where = f"{trial.options.name} on {', '.join(trial.order)}, seed {trial.seed}"
                raise InputError(f"{where}: {error}") from None
            results = {name: _packed(one) for name, one in zip(names.values(), each, strict=True)}
        yield results


def _measured(
    trial: Trial,
    calibrations: Sequence[CalibrationKind],
    sites: RunSites,
    resamples: int,
    shared: list[tuple[Fittable, dict[str, Draws]]] | None,
) -> list[Measures]:
    """Train one model, and measure it at every site in the same resamples of patients.

    `shared` receives a copy of the model after its first visit, or has one from an earlier trial.
    """
    options, named = trial.options, {site.name: site for site in sites.development}
    unseen = [*sites.external, *([sites.held_out[trial.left_out]] if trial.left_out else [])]
    schedule = with_tests(options, [named[n] for n in trial.order], trial.seed).require_training()
    if trial.alone is not None:
        if trial.alone >= len(schedule.fragments):
            raise InputError("A site has nothing to train on alone. Leave it out.")
        only, tests = [schedule.fragments[trial.alone]], [schedule.tests[trial.alone]]
        schedule = replace(schedule, sites=only, fragments=only, tests=tests)
    visits = schedule.scoring_visits(anchored=bool(getattr(options, "fisher", 0)))
    tested = [tests[0] for tests in schedule.tests] * schedule.rounds
    last_visit = {test.name: index for index, test in enumerate(tested)}
    # The AUROC of each internal test as the model leaves its site for good, unless that is last.
    start, on_leaving = copy.deepcopy(shared[0]) if shared else (None, {})
    if start and isinstance(options, NetworkOptions):
        start.configure(type(options)(fisher=options.fisher))

    def after_visit(model: Fittable, index: int) -> None:
        if model.forgets and last_visit[(test := tested[index]).name] == index < len(visits) - 1:
            sample = sample_at(test, model.card, model.accepted_logits(test.data))
            on_leaving[test.name] = measure(sample, resamples)["auroc"]
        if shared == []:
            shared.append(copy.deepcopy((model, on_leaving)))

    model = fit(
        options,
        schedule,
        sites.card,
        start=start,
        done=int(bool(start)),
        visits=visits,
        external=unseen,
        after_visit=after_visit,
    )
    for site in unseen:
        model.check_site(site)
    cards = [_card(model, schedule, calibration) for calibration in calibrations]
    results: list[Measures] = [{} for _ in cards]
    for site in (*(part.test for part in schedule.splits), *unseen):
        logits = model.accepted_logits(site.data)
        note_flags(site.name, UNFAMILIAR * model.rejected(site.data))
        samples = [sample_at(site, card, logits) for card in cards]
        forecasts = _forecast_measures(model, site, resamples, samples[0].seed)
        for result, sample in zip(results, samples, strict=True):
            draws = measure(sample, resamples, full=True)
            result[site.name] = {key: draws[key] for key in KEPT if key in draws} | forecasts
            if site.name in on_leaving:
                result[site.name]["forgetting"] = on_leaving[site.name] - draws["auroc"]
    return results


def _forecast_measures(model: Fittable, site: Site, resamples: int, seed: int) -> dict[str, Draws]:
    if not (isinstance(model, Forecaster) and model.forecasts):
        return {}
    from secondsite.forecasting.scoring import next_step_draws  # it imports torch

    return next_step_draws(model, site.data, resamples, seed)  # type: ignore[arg-type]


def _card(model: Fittable, schedule: Schedule, calibration: CalibrationKind) -> Card:
    """Return the model's own card, or a copy with a temperature or with no calibration. The copy's
    threshold, like its temperature, comes from the last site's tune part."""
    if calibration == "preset":
        return model.card
    card, last = replace(model.card), schedule.fragments[-1]
    rows = TuneRows.of(last.tune, model.accepted_logits(last.tune))
    calibrate_by_temperature(card, rows, last.name, fit=calibration == "temperature")
    return card


def _packed(measures: Measures) -> ModelFile:
    """Return a trial's result: its measures in each resample, its notices, and no patient's row."""
    each = [(site, key, draws) for site in measures for key, draws in measures[site].items()]
    rest = [[site, key, d.reason, bool(d.unreliable), d.limits] for site, key, d in each]
    values = {str(at): draws.values for at, (*_, draws) in enumerate(each)}
    return ModelFile("trial", values, {"measures": rest, "notices": given_notices()})


def unpacked(result: ModelFile) -> Measures:
    """Return the measures in a trial's result."""
    measures: Measures = {}
    for at, (site, key, reason, unreliable, limits) in enumerate(result.details["measures"]):
        draws = Draws(result.tensors[str(at)], reason, unreliable, limits and tuple(limits))
        measures.setdefault(site, {})[key] = draws
    return measures

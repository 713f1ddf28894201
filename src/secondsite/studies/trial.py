"""Run trials: train each, and measure it at every site in the same resamples of patients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from secondsite.data.site import Site
from secondsite.errors import InputError
from secondsite.evidence.bootstrap import Draws
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.measures import MAIN, measure
from secondsite.evidence.recalibration import temperature
from secondsite.evidence.sample import Sample
from secondsite.models.base import predictions_at
from secondsite.models.calibration import TuneRows, choose_on_tune
from secondsite.models.card import Card
from secondsite.models.twin.model import Twin
from secondsite.models.twin.next_step import next_step_draws
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.parallel import single_threaded
from secondsite.progress import hide_progress
from secondsite.runs.cohort import Split
from secondsite.runs.schedule import Itinerary
from secondsite.studies.cohorts import Cohort
from secondsite.studies.design import Trial
from secondsite.studies.learners import Predictor, learn
from secondsite.studies.settings import Scaling, Scenario
from secondsite.studies.trial_results import TrialResult, write_result
from secondsite.training.devices import choose_device, one_thread

KEPT = (*MAIN, "utility")

Files = Mapping[Scaling, Path]  # for a trial's result under each kind of calibration


def run_trials(
    trials: Mapping[Trial, Files], scenario: Scenario, cohort: Cohort, device: str
) -> int:
    """One after another on one core. Returns their number."""
    begun: dict[Trial, Twin] = {}
    with hide_progress(), single_threaded(), threadpool_limits(1), one_thread():
        for trial, files in trials.items():
            with keep_notices(quietly=True):
                try:
                    results = _results(trial, scenario, cohort, list(files), device, begun)
                except InputError as error:
                    sites = ", ".join(trial.order)
                    raise InputError(
                        f"{trial.method.kind} on {sites}, seed {trial.seed}: {error}"
                    ) from None
                for path, sites_found in zip(files.values(), results, strict=True):
                    write_result(path, TrialResult(sites_found, kept_notices()))
    return len(trials)


def _results(
    trial: Trial,
    scenario: Scenario,
    cohort: Cohort,
    scalings: Sequence[Scaling],
    device: str,
    begun: dict[Trial, Twin],
) -> list[dict[str, dict[str, Draws]]]:
    named, resamples = {site.name: site for site in cohort.development}, scenario.resamples
    parts = [Split.of(named[name], trial.seed) for name in trial.order]
    plan = _itinerary(trial, scenario, parts)
    leaving = [tests[0] for tests in plan.tests] * trial.method.rounds
    on_leaving: dict[str, Draws] = {}

    def after_each(model: Predictor) -> None:
        test = leaving.pop(0)
        if leaving and all(later is not test for later in leaving):
            sample = _sample(test, model.card, model.logits(test.data))
            on_leaving[test.name] = measure(sample, resamples)["auroc"]

    card = replace(cohort.card, split_seed=trial.seed)
    model = learn(trial, scenario, plan.fragments, card, choose_device(device), after_each, begun)
    cards = [_scaled(model, plan, scaling) for scaling in scalings]
    results: list[dict[str, dict[str, Draws]]] = [{} for _ in cards]
    unseen_sites = [*cohort.external, *([named[trial.left_out]] if trial.left_out else [])]
    for site in (*(part.test for part in parts), *unseen_sites):
        if isinstance(model, Twin) and site.name not in trial.order:
            model.meet(site)
        logits, forecasts = model.logits(site.data), {}
        samples = [_sample(site, card, logits) for card in cards]
        if isinstance(model, Twin) and trial.method.kind == "twin":
            forecasts = next_step_draws(model, site.data, resamples, samples[0].seed)
        for result, sample in zip(results, samples, strict=True):
            draws = measure(sample, resamples, full=True)
            result[site.name] = {key: draws[key] for key in KEPT if key in draws} | forecasts
            if site.name in on_leaving:
                result[site.name]["forgetting"] = on_leaving[site.name] - draws["auroc"]
    return results


def _itinerary(trial: Trial, scenario: Scenario, parts: Sequence[Split]) -> Itinerary:
    plan = Itinerary.of(parts, trial.seed, scenario.fragments, trial.method.pooled)
    if trial.alone is None:
        return plan
    return Itinerary([plan.fragments[trial.alone]], [plan.tests[trial.alone]])


def _sample(site: Site, card: Card, logits: np.ndarray) -> Sample:
    return predictions_at(site, card, logits).samples([site.name])[site.name].scorable()


def _scaled(model: Predictor, plan: Itinerary, scaling: Scaling) -> Card:
    """The card with no calibration or with a temperature, and a threshold to match. Both come from
    the last site's tune part."""
    if scaling == "preset":
        return model.card
    last, names = plan.fragments[-1], model.card.outcome.names
    rows, fitted = TuneRows.of(last.tune, model.logits(last.tune)), Calibration()
    if scaling == "temperature":
        try:
            fitted = temperature(model.card.outcome.task, rows.labels, rows.logits)
        except Undefined as reason:
            notice(f"No temperature was fitted at {last.name}: {reason}.")
    card = replace(model.card, calibration=(fitted,) * len(names), threshold_events=0)
    choose_on_tune(card, rows, last.name, recalibrate=False)
    return card

"""Run trials: train each model, and measure it at every site in the same resamples of patients."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from secondsite.errors import InputError
from secondsite.experiments.design import Trial
from secondsite.experiments.settings import CalibrationKind, Scenario, learner_class, train_options
from secondsite.experiments.trial_results import TrialResult, write_result
from secondsite.experiments.workers import on_one_core, scoring_visits
from secondsite.learners.base import Learner
from secondsite.learners.calibration import TuneRows, calibrate_by_temperature
from secondsite.learners.card import Card
from secondsite.learners.development import Cohort
from secondsite.learners.fit import calibrate, new_model, train_across
from secondsite.learners.options import TrainOptions
from secondsite.learners.predictions import sample_at
from secondsite.learners.registry import device_for
from secondsite.learners.schedule import Schedule, schedule
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.measures import MAIN, measure
from secondsite.notices import kept_notices
from secondsite.sites.site import Site

KEPT = (*MAIN, "utility")

Files = Mapping[CalibrationKind, Path]  # for a trial's result under each kind of calibration
Measures = dict[str, dict[str, Draws]]  # by site, and then by measure


def run_trials(
    trials: Mapping[Trial, Files], scenario: Scenario, cohort: Cohort, device: str
) -> int:
    """Run the trials one after another on one core, write their results, and return how many."""
    runner = _Runner(scenario, cohort, device)
    for trial, files in trials.items():
        with on_one_core(learner_class(trial.method.kind)):
            try:
                results = runner.results(trial, list(files))
            except InputError as error:
                sites = ", ".join(trial.order)
                raise InputError(
                    f"{trial.method.kind} on {sites}, seed {trial.seed}: {error}"
                ) from None
            for path, measures in zip(files.values(), results, strict=True):
                write_result(path, TrialResult(measures, kept_notices()))
    return len(trials)


@dataclass
class _Runner:
    """Trains and measures the trials of one scenario."""

    scenario: Scenario
    cohort: Cohort
    device: str
    # Models as they were after their first visit, for other trials that start in the same way.
    _started: dict[Trial, Learner] = field(default_factory=dict)

    def results(self, trial: Trial, calibrations: Sequence[CalibrationKind]) -> list[Measures]:
        """Train one model, and return its measures under each kind of calibration."""
        named = {site.name: site for site in self.cohort.development}
        unseen = [*self.cohort.external, *([named[trial.left_out]] if trial.left_out else [])]
        options = train_options(self.scenario, trial.method, trial.seed)
        kind = learner_class(trial.method.kind)
        planned = schedule(kind, [named[name] for name in trial.order], trial.seed, options)
        if trial.alone is not None:
            if trial.alone >= len(planned.fragments):
                raise InputError("A site has nothing to train on alone. Leave it out.")
            only = [planned.fragments[trial.alone]]
            planned = replace(
                planned, sites=only, fragments=only, tests=[planned.tests[trial.alone]]
            )
        model, on_leaving = self._train(trial, planned, options, unseen)
        for site in unseen:
            model.check_site(site)

        cards, resamples = [_card(model, planned, c) for c in calibrations], self.scenario.resamples
        results: list[Measures] = [{} for _ in cards]
        for site in (*(part.test for part in planned.splits), *unseen):
            logits = model.logits(site.data)
            samples = [sample_at(site, card, logits) for card in cards]
            own = model.study_measures(site.data, resamples, samples[0].seed)
            for result, sample in zip(results, samples, strict=True):
                draws = measure(sample, resamples, full=True)
                result[site.name] = {key: draws[key] for key in KEPT if key in draws} | own
                if site.name in on_leaving:
                    result[site.name]["forgetting"] = on_leaving[site.name] - draws["auroc"]
        return results

    def _train(
        self, trial: Trial, planned: Schedule, options: TrainOptions, unseen: Sequence[Site]
    ) -> tuple[Learner, dict[str, Draws]]:
        """Return the trained model, and the AUROC of each internal test as the model left its site
        for good. The last site has none, since nothing follows that it could forget."""
        visits = scoring_visits(planned, anchored=bool(trial.method.fisher))
        if trial.start not in self._started:
            kind = learner_class(trial.method.kind)
            model = new_model(kind, self.cohort, planned, options, device_for(kind, self.device))
            model.check_enough(planned.fragments)
            model.check_sites(planned.fragments, unseen)
            next(train_across(model, visits))
            self._started[trial.start] = model
        model = copy.deepcopy(self._started[trial.start])
        model.configure(TrainOptions(fisher=trial.method.fisher))

        tests = [own[0] for own in planned.tests] * planned.rounds
        last_visit = {test.name: index for index, test in enumerate(tests)}
        on_leaving = {}
        for index in chain([0], train_across(model, visits, done=1)):
            test = tests[index]
            if model.forgets and last_visit[test.name] == index < len(visits) - 1:
                sample = sample_at(test, model.card, model.logits(test.data))
                on_leaving[test.name] = measure(sample, self.scenario.resamples)["auroc"]
        calibrate(model, planned.sites)
        return model, on_leaving


def _card(model: Learner, planned: Schedule, calibration: CalibrationKind) -> Card:
    """Return the model's own card, or a copy with a temperature or with no calibration. The copy's
    threshold, like its temperature, comes from the last site's tune part."""
    if calibration == "preset":
        return model.card
    card, last = replace(model.card), planned.fragments[-1]
    rows = TuneRows.of(last.tune, model.logits(last.tune))
    calibrate_by_temperature(card, rows, last.name, fit=calibration == "temperature")
    return card

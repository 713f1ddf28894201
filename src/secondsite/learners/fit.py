"""The training engine. `train`, `study` and a consortium's node all take a model through it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from secondsite.learners.base import Learner, PlannedVisit, Trainable
from secondsite.learners.calibration import calibrate_after_training
from secondsite.learners.card import Card
from secondsite.learners.closing_tour import SummedTune
from secondsite.learners.development import Cohort, Split, read_cohort
from secondsite.learners.options import TrainOptions
from secondsite.learners.schedule import Schedule, schedule_of
from secondsite.sites.site import SiteFragment
from secondsite.sites.sources import Sources
from secondsite.storage.checkpoints import EpochFile
from secondsite.version import __version__

L = TypeVar("L", bound=Learner)


@dataclass(frozen=True)
class Training:
    """A model that is ready for its first visit, with its sites and its schedule."""

    model: Trainable
    cohort: Cohort
    schedule: Schedule
    options: TrainOptions

    def identity(self) -> dict[str, object]:
        """Return all that decides the result, so that only the same run resumes from a checkpoint.

        Call it before training. The untrained model's checksum covers its settings, and whatever
        came with `--from`.
        """
        data, options = hashlib.sha256(), self.options
        for fragment in self.schedule.fragments:
            data.update(f"{fragment.name}{fragment.key}".encode())
            for part in (fragment.train, fragment.tune):
                data.update("\0".join(part.ids).encode() + part.label_matrix.tobytes())
                data.update(part.beyond_digest())
        start = self.model.to_file().checksum(), options.rounds, options.fragments, options.pooled
        return {"data": data.hexdigest(), "settings": start, "version": __version__}


def prepare_training(
    kind: type[Trainable],
    incoming: Trainable | None,
    sites: Sources,
    external: Sources,
    options: TrainOptions,
    device: str,
    *,
    among_others: bool = False,
) -> Training:
    """Read the sites, and make a new model of this kind or get the `incoming` one ready.

    A node's site is one `among_others`, and may add to totals with nothing to train on.
    """
    if incoming:
        incoming.shareable().configure(options)
    else:
        kind.check_options(options)
    card = incoming.card if incoming else Card(options.seed or 0)
    if options.positive is not None:
        card.positive = str(options.positive)
    reader = incoming.reader(options.by) if incoming else kind.new_reader(card, options.by)
    cohort = read_cohort(reader, sites, external, card, among_others=among_others)
    parts = [Split.of(site, card.split_seed) for site in cohort.development]
    planned = schedule_of(kind, parts, card.split_seed, options)
    if not among_others:
        planned.require_training()
    if incoming:
        incoming.card = cohort.card
    model = incoming or new_model(kind, cohort, planned, options, device)
    model.check_sites(planned.fragments if options.trains else [], cohort.external)
    return Training(model, cohort, planned, options)


def new_model(
    kind: type[L], cohort: Cohort, planned: Schedule, options: TrainOptions, device: str
) -> L:
    """Return an untrained model with its own copy of the cohort's card."""
    card = replace(cohort.card, split_seed=options.seed or 0)
    card.reset_calibration()
    return kind.create((planned.fragments or planned.sites)[0], card, options, device)


def train_across(
    model: Learner,
    visits: Sequence[PlannedVisit],
    *,
    done: int = 0,
    checkpoints: Callable[[int], EpochFile] | None = None,
) -> Iterator[int]:
    """Train the model in place, and yield the index of each visit as it ends.

    The first `done` visits are skipped, since the model has made them. `checkpoints` gives, for a
    visit's index, the file in which the model may keep its state during that visit.
    """
    for index in range(done, len(visits)):
        model.fit_site(visits[index], checkpoints(index) if checkpoints else None)
        yield index


def calibrate(model: Learner, sites: Sequence[SiteFragment]) -> None:
    """End training by setting the calibration and the threshold from every site's tune part."""
    tunes, card = [model.tune_rows(site) for site in sites], model.card
    if len(tunes) > 1:
        calibrate_after_training(card, SummedTune.of(tunes, card), None, fit=model.fits_calibration)
    elif tunes[0]:
        calibrate_after_training(card, tunes[0], sites[0].name, fit=model.fits_calibration)

"""`train twin`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from secondsite.data.site import Site
from secondsite.data.stays.reader import StayReader
from secondsite.data.stays.stays import Stays
from secondsite.models.card import Card
from secondsite.models.options import TrainOptions
from secondsite.models.site_checks import require_shared
from secondsite.models.twin import fit as train
from secondsite.models.twin.model import Twin, load_twin
from secondsite.models.twin.report import add_forecasts, judge_forecasts
from secondsite.models.twin.settings import preset_for
from secondsite.models.variables import updated_variables
from secondsite.notices import notice
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import RESAMPLES, Extras, Scored, add_shift
from secondsite.runs.results import Run
from secondsite.runs.schedule import Itinerary
from secondsite.runs.sources import Place, Sources, subgroup_columns
from secondsite.runs.train import Course, training
from secondsite.storage import run_folder

TITLE = "CalTwin validation report"


def train_twin(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Train a CalTwin at each site in turn, score it, and write the run folder `out`.

    The arguments are the command's options; `from_model` is `--from`. One left at None comes from
    the incoming model if there is one, and otherwise from the preset.
    """
    groups = tuple(subgroup_columns(by))
    options = TrainOptions(
        fragments, rounds, pooled, preset, fisher, cmp, cmp_form, positive, groups, epochs, seed
    )
    with training(Path(out), device, resamples, force) as run:
        course = twin_course(sites, external, from_model, options, run.device)
        run.travel(course)
        return run.conclude(course, _add_evidence)


def twin_course(
    sites: Sources,
    external: Sources,
    start: Place | None,
    options: TrainOptions,
    device: torch.device,
) -> Course[Stays]:
    twin = load_twin(run_folder.model_path(Path(start)), device) if start else None
    if twin:
        options.require_preset(twin.network.settings.preset)
    card = twin.card if twin else Card(options.seed or 0)
    card.positive = card.positive if options.positive is None else str(options.positive)
    read = StayReader(card.positive, options.by, card.step, twin.variables_in_use if twin else ())
    development, outside = read_sites(read, sites, external, card.sites)
    read.target = card.target
    vars(card).update(read.card_fields(development))
    settings = (
        twin.network.settings
        if twin
        else preset_for(options.preset or "default", development[0].data.target)
    )
    settings = replace(settings, recipe=options.changed(settings.recipe))
    for site in development:
        site.data.warn_of_leaks(site.name)
    parts = [Split.of(site, card.split_seed) for site in development]
    plan = Itinerary.of(parts, card.split_seed, options.fragments, options.pooled)
    twin = twin or train.new_twin(plan.fragments[0], settings, device)
    twin.card, twin.network.settings = card, settings
    _require_scorable(twin, plan, outside)
    return Course(twin, train, options, parts, outside, plan, Extras(TITLE))


def _add_evidence(course: Course, scored: Scored, headings: dict[str, str], resamples: int) -> None:
    twin = cast(Twin, course.model)
    if not twin.knows_outcome:
        notice("No site so far has had an event to learn from, so every risk is a placeholder.")
    found = {site.name: judge_forecasts(twin, site.data, resamples) for site in scored.sites}
    add_forecasts(course.extras, found, headings)
    add_shift(course.extras, [*course.development, *course.outside])


def _require_scorable(twin: Twin, plan: Itinerary[Stays], outside: list[Site[Stays]]) -> None:
    """Find out before training, not after it, that an external site has other variables."""
    variables = twin.network.variables
    for fragment in plan.fragments * bool(outside):
        variables = updated_variables(variables, fragment.train, fragment.name)
    for site in outside:
        require_shared(variables, site.data, site.name)

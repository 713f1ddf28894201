"""`train twin`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from secondsite.data.leaks import warn_of_leaks
from secondsite.data.site import Site
from secondsite.data.stay_sites import StayReader
from secondsite.data.stays import Stays, Target, pool
from secondsite.errors import InputError, require_choice, require_range
from secondsite.notices import keep_notices, notice
from secondsite.report.training import forgetting_section
from secondsite.storage import run_folder
from secondsite.storage.card import Card
from secondsite.training.devices import choose_device
from secondsite.twin.meeting import require_shared
from secondsite.twin.model import Twin, load_twin
from secondsite.twin.settings import PRESETS, preset_for
from secondsite.twin.train import new_twin, train_on
from secondsite.twin.variables import admit
from secondsite.workflows.inspection import add_shift
from secondsite.workflows.itinerary import Itinerary, recipe_changes, require_same_preset
from secondsite.workflows.models import remember
from secondsite.workflows.reporting import MAX_RESAMPLES, RESAMPLES, Extras, Scored
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place, Sources, Split, read_sites, subgroup_columns
from secondsite.workflows.twin_evidence import add_forecasts


@keep_notices()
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
    require_range("--fragments", fragments, 1, 1000)
    require_range("--rounds", rounds, 1, 1000)
    changed = recipe_changes(fisher, cmp, cmp_form, epochs, seed)
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    require_choice("--preset", preset, PRESETS)
    run_folder.require_free(Path(out), force)
    where = choose_device(device)
    twin = load_twin(run_folder.model_path(Path(from_model)), where) if from_model else None
    if twin:
        require_same_preset(preset, twin.network.settings.preset)

    card = twin.card if twin else Card(seed or 0)
    card.positive = card.positive if positive is None else str(positive)

    read = StayReader(
        card.positive, subgroup_columns(by), card.step, twin.variables_in_use if twin else ()
    )
    development, outside = read_sites(read, sites, external, card.sites)
    card.step = read.step
    card.target = common_target(card.target, development)
    settings = twin.network.settings if twin else preset_for(preset or "default", card.target)
    settings = replace(settings, recipe=changed(settings.recipe))
    for site in development:
        warn_of_leaks(site)
    parts = [Split.of(site, card.split_seed) for site in development]
    plan = Itinerary.of(
        parts, card.split_seed, fragments, pool if pooled else None, Stays.until_cutoff, "stay"
    )
    twin = twin or new_twin(plan.fragments[0], settings, where)
    twin.card, twin.network.settings = card, settings
    _require_scorable(twin, plan, outside)
    train_on(twin, plan.fragments, rounds, partial(plan.record, twin, rounds))
    remember(card, development)
    if not twin.knows_outcome:
        notice("No site so far has had an event to learn from, so every risk is a placeholder.")
    for site in outside:
        twin.meet(site)

    scored = Scored.of([part.test for part in parts], outside)
    predictions = scored.predictions(twin)
    validation = scored.judge(predictions, resamples)
    extras = Extras(
        "CalTwin validation report",
        metrics={"history": plan.history},
        settings={"fragments": fragments, "rounds": rounds, "pooled": pooled, "device": str(where)},
    )
    headings = {site.name: site.heading for site in validation.sites}
    add_forecasts(extras, twin, {s.name: s.data for s in scored.sites}, headings, resamples)
    extras.sections.append(forgetting_section(plan.history))
    add_shift(extras, [*development, *outside])
    return scored.write_run(Path(out), twin, predictions, validation, extras, force)


def common_target(learned: Target | None, sites: list[Site[Stays]]) -> Target:
    target = learned or sites[0].data.target
    for site in sites:
        if site.data.target.kind != target.kind:
            raise InputError(
                f"{site.source} gives {site.data.target.words}, but the model learns "
                f"{target.words}. Give every site the same kind of outcome."
            )
    return target


def _require_scorable(twin: Twin, plan: Itinerary[Stays], outside: list[Site[Stays]]) -> None:
    """Find out before training, not after it, that an external site has other variables."""
    variables = twin.network.variables
    for fragment in plan.fragments * bool(outside):
        variables = admit(variables, fragment.train, fragment.name)
    for site in outside:
        require_shared(variables, site.data, site.name)

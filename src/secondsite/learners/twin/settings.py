"""The twin's settings and its two presets, and how they depend on the first site's data."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.errors import InputError
from secondsite.learners.few_patients import has_enough_patients, patient_numbers, rounded_among
from secondsite.metrics.small_samples import count_patients
from secondsite.sites.records.stays import Stays, Target
from secondsite.sites.records.visits import Visits
from secondsite.tables.durations import duration_words
from secondsite.training import Recipe

ASSUMES = "no hidden confounding; overlap"  # what every what-if does
MAX_HORIZON = 48  # the furthest that a forecast can look ahead
# The settings that have an effect on a twin of a cohort table.
COHORT_SETTINGS = ("preset", "width", "state", "memory", "dropout", "ensemble", "recalibrate")


@dataclass(frozen=True)
class TwinSettings:
    """The sizes of a twin's layers and the terms of its loss. Model files store these names.

    Attributes:
        preset: The name of the preset that these settings started from.
        recipe: The settings for training site by site.
        width: The width of the encoder's hidden layer.
        state: The size of the state, which is the encoder's output.
        memory: The size of the transition's output, which is the GRU's hidden state.
        decoding: The width of the decoder's hidden layer.
        dropout: The share of the risk head's features that is dropped in training.
        world_model: Whether the twin learns to forecast. If not, it is a plain classifier.
        decoder_trains_state: Whether the error in the next measurements trains the encoder and the
            GRU. If not, it trains only the layers that predict from them.
        risk_reads_memory: Whether the risk head reads the GRU's memory as well as the state.
        ensemble: The number of members in the static ensemble, or 0 for no ensemble.
        risk_weight: The weight of the risk's cross-entropy in the loss.
        latent_weight: The weight of the next state's log-likelihood in the loss.
        rollout_steps: The length of the free-running paths in training, or 0 for none.
        rollout_weight: The weight of those paths' error in the loss.
        lab_dropout: The largest share of a stay's seldom measured variables that training hides.
        recalibrate: Whether the intercept and the slope of the risks are fitted on tune data.
        batch_steps: The number of time steps in a training batch, including its padding.
        ensemble_ridge: The weight, for each step, of a ridge penalty on the static ensemble.
        ensemble_dropout: The share of all changing variables that the ensemble's training hides.
        usual_gap: The median hours between two visits at the first site, rounded, or 0 for a twin
            on a grid.
        time_unit: The hours in one unit of that site's times, or in a day if they are dates.
        longest_record: The hours that the records of `min_patients` training patients of one site
            span, rounded up to whole usual gaps.
        encoder_inputs: The number of inputs of the user's encoder, or 0 for the built-in one.
        transition_inputs: The same for the user's transition, which takes the GRU's place.
    """

    preset: str
    recipe: Recipe
    width: int = 128
    state: int = 32
    memory: int = 64
    decoding: int = 64
    dropout: float = 0.0
    world_model: bool = True
    decoder_trains_state: bool = False
    risk_reads_memory: bool = False
    ensemble: int = 0
    risk_weight: float = 1.0
    latent_weight: float = 1.0
    rollout_steps: int = 0
    rollout_weight: float = 1.0
    lab_dropout: float = 0.0
    recalibrate: bool = False
    batch_steps: int = 2048
    ensemble_ridge: float = 0.0
    ensemble_dropout: float = 0.0
    usual_gap: float = 0.0
    time_unit: float = 1.0
    longest_record: float = 0.0
    encoder_inputs: int = 0
    transition_inputs: int = 0


PRESETS = {
    "paper": TwinSettings(
        "paper",
        Recipe(
            fisher=1.0,
            cmp=3000.0,
            cmp_form="ratio",
            anchored=("encoder", "gru", "transition"),
            epochs=5,
            patience=0,
        ),
        risk_weight=30_000.0,  # at a tenth of this the state collapses, and all risks are alike
    ),
    "default": TwinSettings(
        "default",
        Recipe(
            fisher=0.1,
            epochs=15,
            learning_rate=2e-3,
            averaging=1.0,
            weight_decay=0.05,
            large=100_000,
            muon=("encoder", "gru", "decoder"),
        ),
        dropout=0.1,
        decoder_trains_state=True,
        risk_reads_memory=True,
        ensemble=3,
        risk_weight=10.0,
        latent_weight=0.01,
        rollout_steps=6,
        lab_dropout=0.5,
        recalibrate=True,
        ensemble_ridge=0.002,
        ensemble_dropout=0.15,
    ),
}


def preset_for(name: str, target: Target) -> TwinSettings:
    """Return the named preset, adapted to the kind of label.

    When a stay has a single label, training repeats it at every step. The default preset then gives
    the risk far less weight, trains for more epochs, and leaves the static ensemble unpenalised.
    A cohort table has nothing to forecast.
    """
    settings = PRESETS[name]
    recipe = replace(settings.recipe, epochs=30, large=0) if name == "default" else settings.recipe
    if not target.timed:
        return replace(settings, recipe=recipe, world_model=False, risk_weight=1.0)
    if name != "default" or target.kind != "stay":
        return settings
    return replace(
        settings, risk_weight=0.5, recipe=recipe, ensemble_ridge=0.0, ensemble_dropout=0.0
    )


def with_usual_gap(settings: TwinSettings, visits: Visits, site: str) -> TwinSettings:
    """Return the settings with this site's usual gap and unit of time.

    A site that is too small to learn from gives a gap of one unit, until another takes its place.
    """
    unit, limit = visits.clock.duration_unit, visits.limits.min_patients
    if not has_enough_patients(visits):
        return replace(settings, usual_gap=unit, time_unit=unit)
    known = ~np.isnan(visits.gaps)
    gaps, patient = visits.gaps[known] / unit, patient_numbers(visits)[visits.stay_of_row[known]]
    if count_patients(patient) < limit:
        raise InputError(
            f"Under {limit} training patients of {site} have two visits, so there is too little "
            "change to learn from. Begin at another site, or train a regression. Visits after "
            "`at` or a prediction time do not count."
        )
    usual = rounded_among(float(np.median(gaps)), gaps, patient, limit)
    return replace(settings, usual_gap=usual * unit, time_unit=unit)


def preset_for_visits(name: str, visits: Visits, site: str) -> TwinSettings:
    """Return the named preset for a twin whose first site has these visits.

    Such a site has a few rows for each patient where an ICU has dozens, so it gets more epochs, and
    the default preset has a smaller network.
    """
    settings = with_usual_gap(PRESETS[name], visits, site)
    recipe = replace(settings.recipe, fisher_passes=min(settings.recipe.fisher_passes, 100))
    if name != "default":
        return replace(settings, recipe=replace(recipe, epochs=40))
    recipe = replace(
        recipe,
        epochs=100,
        large=0,
        patience=10,
        averaging=4.0,
        learning_rate=4e-3,
        weight_decay=0.3,
    )
    return replace(
        settings,
        recipe=recipe,
        width=32,
        state=16,
        memory=16,
        decoding=16,
        risk_weight=0.5 if visits.target.kind == "stay" else 2.0,
        rollout_steps=3,
    )


FEWEST_GAPS, MOST_GAP_FACTOR = 10, 20  # to tell that a site's times are in another unit
DOUBTFUL_GAP_FACTOR = 4


def check_gaps(stays: Stays, site: str, settings: TwinSettings) -> None:
    """Refuse visits whose gaps are so unlike the twin's usual one that their unit must be wrong.

    Times in hours, which is the default unit, get less leeway if the twin's were in another.
    """
    if not isinstance(stays, Visits):
        return
    doubtful = stays.clock.duration_unit == 1 and settings.time_unit > 1
    if np.count_nonzero(~np.isnan(stays.gaps)) < (1 if doubtful else FEWEST_GAPS):
        return
    gap, usual = float(np.nanmedian(stays.gaps)), settings.usual_gap
    least = 1 / (DOUBTFUL_GAP_FACTOR if doubtful else MOST_GAP_FACTOR)
    if not least < gap / usual < MOST_GAP_FACTOR:
        raise InputError(
            f"The visits of {site} are usually {duration_words(gap, rough=True)} apart, but "
            f"the twin learned from gaps of {duration_words(usual, rough=True)}. Check "
            "time_unit in site.toml."
        )

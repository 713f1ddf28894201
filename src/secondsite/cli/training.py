"""The commands under `train`, and `crossvalidate`, which takes their options."""

from typing import Annotated

from typer import Argument, Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run


def regression(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    from_model: options.From = None,
    fragments: options.Fragments = 1,
    pooled: options.Pooled = False,
    positive: options.Positive = None,
    by: options.By = None,
    seed: options.Seed = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
) -> None:
    """Fit a logistic regression that equals the pooled fit.

    It suits a table with a row for each patient, or many small sites. The report has the
    coefficients, a plot of each effect and the risk equation.
    """
    show_run(secondsite.train_regression(**options.given(locals())))


def trees(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    from_model: options.From = None,
    fragments: options.Fragments = 1,
    pooled: options.Pooled = False,
    positive: options.Positive = None,
    by: options.By = None,
    seed: options.Seed = None,
    resamples: options.Resamples = 1000,
    force: options.Force = False,
) -> None:
    """Grow boosted trees at each site, and average them.

    This suits time series at a few large sites, if you need a risk and no forecasts.
    """
    show_run(secondsite.train_trees(**options.given(locals())))


def twin(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    from_model: options.From = None,
    fragments: options.Fragments = 1,
    rounds: options.Rounds = 1,
    pooled: options.Pooled = False,
    preset: options.Preset = None,
    fisher: options.Fisher = None,
    cmp: options.Cmp = None,
    cmp_form: options.CmpForm = None,
    positive: options.Positive = None,
    by: options.By = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
    image_model: options.ImageModel = None,
) -> None:
    """Train a digital twin on stays or visits, site by site.

    The model (CalTwin) predicts the risk of an event, and forecasts a patient's measurements.
    """
    show_run(secondsite.train_twin(**options.given(locals())))


def images(
    sites: options.Sites,
    out: options.OutFolder,
    external: options.External = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    frozen: options.Frozen = None,
    size: options.Size = None,
    crop: options.Crop = None,
    mean: options.Mean = None,
    std: options.Std = None,
    classes: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="The class of each output of a checkpoint's own classifier, in order. "
            "Use it with --epochs 0, which keeps that classifier.",
        ),
    ] = None,
    from_model: options.From = None,
    fragments: options.Fragments = 1,
    rounds: options.Rounds = 1,
    pooled: options.Pooled = False,
    preset: options.Preset = None,
    fisher: options.Fisher = None,
    cmp: options.Cmp = None,
    cmp_form: options.CmpForm = None,
    positive: options.Positive = None,
    by: options.By = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Train a classifier on photographs, one site after another."""
    show_run(secondsite.train_images(**options.given(locals())))


def crossvalidate(
    learner: Annotated[
        str, Argument(metavar="LEARNER", help="One of regression, trees, twin and images.")
    ],
    sites: options.Sites,
    out: options.OutFolder,
    against: Annotated[
        str | None,
        Option(metavar="LEARNER", help="A second learner to compare with, at its default options."),
    ] = None,
    folds: Annotated[
        int, Option(metavar="N", help="The most folds. Further sites are left out in groups.")
    ] = 40,
    fragments: options.Fragments = 1,
    rounds: options.Rounds = 1,
    pooled: options.Pooled = False,
    preset: options.Preset = None,
    fisher: options.Fisher = None,
    cmp: options.Cmp = None,
    cmp_form: options.CmpForm = None,
    epochs: options.Epochs = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    frozen: options.Frozen = None,
    size: options.Size = None,
    crop: options.Crop = None,
    mean: options.Mean = None,
    std: options.Std = None,
    positive: options.Positive = None,
    by: options.By = None,
    seed: options.Seed = None,
    resamples: options.Resamples = 1000,
    cores: options.Cores = None,
    device: options.Device = "auto",
    force: options.Force = False,
    image_model: options.ImageModel = None,
) -> None:
    """Say how a model will do at the next hospital.

    Each site is left out in turn, and scored by a model of the others. The run folder has those
    risks, their meta-analysis, and the model of all the sites. Run it again to resume.
    """
    show_run(secondsite.crossvalidate(**options.given(locals())))

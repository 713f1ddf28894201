"""The commands that use or change a trained model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import secondsite
from secondsite.cli import options
from secondsite.cli.output import show_run

_Seed = Annotated[int | None, Option(metavar="N", help="For the split of bare features.")]


def predict(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    positive: options.Positive = None,
    by: options.By = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Write a model's risks for a site, labelled or not."""
    result = secondsite.predict(**options.given(locals()))
    print(f"{len(result.predictions):,} risks: {result.path}")


def prune(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL", help="A model, its run folder, or a head as .npz or .safetensors."
        ),
    ],
    out: options.OutFolder,
    sites: Annotated[
        list[Path] | None,
        Argument(metavar="[SITE]...", help="The model's development sites, or files of features."),
    ] = None,
    external: options.External = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help="greedy, magnitude or l1; for images also backbone-magnitude, "
            "backbone-l1, tram or ltmp.",
        ),
    ] = "greedy",
    group_size: Annotated[
        int | None, Option(metavar="N", help="Features in a group; by default chosen on tune data.")
    ] = None,
    min_keep: Annotated[
        float | None, Option(metavar="SHARE", help="The least to keep; by default likewise.")
    ] = None,
    grouping: Annotated[
        str, Option(metavar="contiguous|correlated", help="How features form groups.")
    ] = "contiguous",
    worst_site: Annotated[
        bool, Option("--worst-site", help="Choose by the worst site's score.")
    ] = False,
    refit: Annotated[bool, Option(help="Refit intercept and slope on tune data.")] = True,
    keep: Annotated[
        float | None, Option(metavar="SHARE", help="What a method on the backbone keeps.")
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="Of the training after such a method.")
    ] = None,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    seed: _Seed = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Drop features of a model's head, with no retraining."""
    show_run(secondsite.prune(**options.given(locals())))


def recalibrate(
    model: options.Model,
    site: options.Site,
    out: options.OutFolder,
    intercept_only: Annotated[
        bool, Option("--intercept-only", help="Keep the slope; better with few events.")
    ] = False,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    seed: _Seed = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Refit a model's intercept and slope at a new site."""
    show_run(secondsite.recalibrate(**options.given(locals())))


def explain(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the gallery.")],
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="The unpruned model, if pruning changed the backbone."),
    ] = None,
    outcome: Annotated[
        str | None, Option(metavar="NAME", help="The class to explain; by default the likeliest.")
    ] = None,
    shown: Annotated[int, Option(metavar="N", help="The photographs in the gallery.")] = 12,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Draw Grad-CAM before and after pruning.

    With lesion masks, measure it against them.
    """
    result = secondsite.explain(**options.given(locals()))
    show_run(result)
    print(f"Gallery: {result.gallery}")


def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    force: options.Force = False,
) -> None:
    """Write an image model or a twin's live step as ONNX."""
    result = secondsite.export(model, out, force=force)
    for name, text in result.description.items():
        print(f"{name}: {text}")
    print(f"ONNX Runtime's risks differ by at most {result.largest_gap:.1e}: {result.path}")

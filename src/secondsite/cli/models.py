"""The commands that use or change a trained model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import secondsite
from secondsite.cli import options
from secondsite.cli.evidence import Encoding
from secondsite.cli.output import show_run

_Seed = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The random seed for splitting the data, if MODEL is a head from elsewhere.",
    ),
]


def predict(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write.")],
    positive: options.Positive = None,
    by: options.By = None,
    device: options.Device = "auto",
    force: options.Force = False,
    horizon: Annotated[
        str | None,
        Option(metavar="T", help="For a regression with follow-up: the risk by this time instead."),
    ] = None,
) -> None:
    """Write a model's predicted risks for a site.

    The site does not need labels.
    """
    result = secondsite.predict(**options.given(locals()))
    print(f"{len(result.predictions):,} risks: {result.path}")


def prune(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL",
            help="A model file, its run folder, or a head from elsewhere as .npz or .safetensors.",
        ),
    ],
    out: options.OutFolder,
    sites: Annotated[
        list[Path] | None,
        Argument(
            metavar="[SITE]...",
            help="The sites that the model was trained on, or files of features for a head.",
        ),
    ] = None,
    external: options.External = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help="How to prune: greedy, magnitude or l1. An image model's backbone can instead be "
            "pruned with backbone-magnitude, backbone-l1, tram or ltmp.",
        ),
    ] = "greedy",
    group_size: Annotated[
        int | None,
        Option(
            metavar="N",
            help="How many features the greedy method drops at a time. By default this is "
            "chosen on the tune data.",
        ),
    ] = None,
    min_keep: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The smallest share of features that the greedy method keeps, from 0 to 1. "
            "By default this is chosen on the tune data.",
        ),
    ] = None,
    grouping: Annotated[
        str,
        Option(
            metavar="contiguous|correlated",
            help="Group features that are next to each other, or that are correlated.",
        ),
    ] = "contiguous",
    worst_site: Annotated[
        bool,
        Option(
            "--worst-site", help="Choose features by the worst site's score, not the pooled one."
        ),
    ] = False,
    refit: Annotated[bool, Option(help="Recalibrate the pruned model on the tune data.")] = True,
    keep: Annotated[
        float | None,
        Option(metavar="SHARE", help="The share that a backbone method keeps, from 0.01 to 1."),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="The most epochs of training after a backbone method.")
    ] = None,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    seed: _Seed = None,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Drop the features that a model can do without.

    The features are the inputs of the model's last layer, which is called its head. The default
    method needs no retraining. The report compares the model before and after pruning.
    """
    show_run(secondsite.prune(**options.given(locals())))


def recalibrate(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL|PREDICTIONS",
            help="A model's file or run folder, or a table of anybody's labels and risks.",
        ),
    ],
    out: options.OutFolder,
    site: Annotated[
        list[Path] | None,
        Argument(
            metavar="SITE...",
            help="A new site, or all the sites of a chain of --from. After predictions: nothing, "
            "names of their sites, or a second table that has the labelled rows.",
        ),
    ] = None,
    intercept_only: Annotated[
        bool, Option("--intercept-only", help="Update only the intercept, and keep the slope.")
    ] = False,
    shrink: Annotated[
        bool,
        Option(help="Shrink the update towards no change, so that few patients do no harm."),
    ] = True,
    label: Annotated[str | None, options.column("outcomes, in a table of predictions")] = None,
    risk: Annotated[str | None, options.column("risks, in such a table")] = None,
    patient: Annotated[str | None, options.column("patient ids, in such a table")] = None,
    site_column: Annotated[
        str | None, Option("--site", metavar="COL", help="The column of sites, in such a table.")
    ] = None,
    missing: options.Missing = None,
    encoding: Encoding = None,
    positive: options.Positive = None,
    by: options.By = None,
    resamples: options.Resamples = 1000,
    seed: _Seed = None,
    device: options.Device = "auto",
    force: options.Force = False,
    min_cell_count: options.MinCellCount = None,
) -> None:
    """Adjust a model's risks to a new site.

    This refits the calibration intercept and slope on the site's labelled data, and leaves the rest
    of the model's weights as they are. For a table of predictions, it gives the updated risks and
    their formula.
    """
    show_run(secondsite.recalibrate(**options.given(locals())))


def explain(
    model: options.Model,
    site: options.Site,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
    patient: Annotated[
        list[str] | None,
        Option(metavar="ID", help="A patient or stay whose risk is explained. May be repeated."),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="MODEL", help="The unpruned model, if pruning changed the backbone."),
    ] = None,
    outcome: Annotated[
        str | None,
        Option(metavar="NAME", help="The class to explain. The default is the most likely one."),
    ] = None,
    shown: Annotated[int, Option(metavar="N", help="How many photographs the gallery shows.")] = 12,
    resamples: options.Resamples = 1000,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Show what moves a model's risks.

    For a table, this ranks the variables, and splits a patient's risk among them. For photographs,
    it draws Grad-CAM maps before and after pruning, and measures them on any lesion masks.
    """
    result = secondsite.explain(**options.given(locals()))
    show_run(result)
    for name, page in result.pages.items():
        print(f"{name}: {page}")


def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")],
    force: options.Force = False,
) -> None:
    """Write a model as ONNX.

    The file goes from raw values to calibrated risks. For a twin, it computes one time step, for
    use on live data.
    """
    result = secondsite.export(model, out, force=force)
    for name, text in result.description.items():
        print(f"{name}: {text}")
    print(f"ONNX Runtime's risks differ by at most {result.largest_gap:.1e}: {result.path}")

"""Arguments and options that several commands share, so that they read the same in each."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_SITE_FORMS = (
    "A site is a table of patients or stays; a PhysioNet, YAIB or MEDS folder; a folder of "
    "images; or a site.toml that describes the data."
)

Site = Annotated[Path, Argument(metavar="SITE", help=f"One hospital's data. {_SITE_FORMS}")]
Sites = Annotated[
    list[Path],
    Argument(metavar="SITE...", help=f"The hospitals' data, in order. {_SITE_FORMS}"),
]
Model = Annotated[
    Path,
    Argument(metavar="MODEL", help="A model.safetensors file, or the run folder that holds it."),
]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder to write into.")]
OutFolder = Annotated[
    Path, Option(metavar="DIR", help="The folder for the report and the other results.")
]
External = Annotated[
    list[Path] | None,
    Option(
        metavar="SITE",
        help="A site for external validation, which is never trained on. May be repeated. "
        "FILE#PATTERN names some of the sites in one export.",
    ),
]
Positive = Annotated[
    str | None,
    Option(metavar="VALUE", help="The label that marks the event, if labels are not 0 and 1."),
]
Device = Annotated[
    str,
    Option(metavar="D", help="Where to compute: cpu, cuda, mps, or auto for a GPU if present."),
]
Force = Annotated[bool, Option("--force", help="Overwrite earlier results.")]
By = Annotated[
    list[str] | None,
    Option(metavar="COL", help="A column that defines subgroups, such as sex. May be repeated."),
]
Missing = Annotated[
    list[str] | None,
    Option(metavar="VALUE", help="A code for a missing value, such as -1. May be repeated."),
]
MinCellCount = Annotated[
    int | None,
    Option(
        metavar="N",
        help="For a table of predictions, hide counts of under N patients. By default N is that "
        "of the run that wrote them, or 11. With 1, everything is shown.",
    ),
]
Cores = Annotated[
    int | None,
    Option(metavar="N", help="How many models to train at once; by default, one per core."),
]
Resamples = Annotated[
    int,
    Option(metavar="N", help="The number of bootstrap resamples for the confidence intervals."),
]

# Options for training any model
From = Annotated[
    Path | None,
    Option("--from", metavar="MODEL", help="Continue training this model instead of a new one."),
]
Fragments = Annotated[
    int,
    Option(metavar="N", help="Divide each site's patients into N groups, trained on in turn."),
]
Rounds = Annotated[int, Option(metavar="N", help="How many times to train at each site in turn.")]
Pooled = Annotated[
    bool, Option("--pooled", help="Train on all sites' data together, as a baseline.")
]
Preset = Annotated[
    str | None,
    Option(
        metavar="default|paper",
        help="Use the recommended settings (default) or the published method's (paper).",
    ),
]
Fisher = Annotated[
    float | None,
    Option(
        metavar="W",
        help="The weight of the Fisher penalty, which limits forgetting of earlier sites. "
        "0 turns it off.",
    ),
]
Cmp = Annotated[
    float | None,
    Option(
        metavar="W",
        help="The weight of the penalty on confident mistakes (CMP). 0 turns it off.",
    ),
]
CmpForm = Annotated[
    str | None,
    Option(metavar="ratio|excess", help="The formula for the penalty on confident mistakes."),
]
Epochs = Annotated[
    int | None,
    Option(metavar="N", help="The most passes over a site's data each time it is trained on."),
]
Seed = Annotated[
    int | None, Option(metavar="N", help="The random seed for splitting patients and training.")
]

# Options for training a classifier of photographs
Backbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The network that extracts features: a timm name, a Hugging Face repository, or a "
        "checkpoint's file or folder.",
    ),
]
ImageModel = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        help="An image model through which a twin reads the photographs of visits. "
        "By default it uses a frozen DINOv2.",
    ),
]
Weights = Annotated[
    str | None,
    Option(
        metavar="FILE|random",
        help="Start from this file of weights, or from random ones, instead of pretrained ones.",
    ),
]
Frozen = Annotated[
    bool | None,
    Option(
        help="Keep the backbone fixed, and train only the last layer. This is the default if no "
        "backbone is named."
    ),
]
Size = Annotated[int | None, Option(metavar="N", help="Resize each picture to N by N pixels.")]
Crop = Annotated[
    str | None,
    Option(
        metavar="retina|centre|none",
        help="Crop each picture to the retina, or to its centre as RETFound does, or stretch all "
        "of it to a square (none).",
    ),
]
Mean = Annotated[
    str | None,
    Option(
        metavar="R,G,B",
        help="The values to subtract from pixels scaled to 0-1. The default is the backbone's.",
    ),
]
Std = Annotated[
    str | None,
    Option(
        metavar="R,G,B",
        help="The values to divide pixels by after --mean. The default is the backbone's.",
    ),
]


def column(what: str) -> Any:
    return Option(metavar="COL", help=f"The column of {what}.")


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that are None, so that the Python function's defaults apply to them.

    A command's arguments have the same names as those of the function that it calls.
    """
    return {name: value for name, value in arguments.items() if value is not None}

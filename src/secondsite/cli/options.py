"""Arguments and options that several commands share, so that they read the same in each."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_SITE = "A table of stays; a PhysioNet, YAIB or MEDS folder; a folder of images; or a site.toml."

Site = Annotated[Path, Argument(metavar="SITE", help=_SITE)]
Sites = Annotated[list[Path], Argument(metavar="SITE...", help=f"In visiting order. {_SITE}")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model.safetensors, or its run folder.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The folder to write into.")]
OutFolder = Annotated[Path, Option(metavar="DIR", help="The run folder to write.")]
External = Annotated[
    list[Path] | None, Option(metavar="SITE", help="A site that is only scored. May be repeated.")
]
Positive = Annotated[
    str | None, Option(metavar="VALUE", help="The label of the event, if labels are not 0 and 1.")
]
Device = Annotated[
    str, Option(metavar="D", help="auto (CUDA or MPS when present), cpu, cuda or mps.")
]
Force = Annotated[bool, Option("--force", help="Overwrite earlier results.")]
By = Annotated[
    list[str] | None, Option(metavar="COL", help="A column that forms subgroups. May be repeated.")
]
Resamples = Annotated[int, Option(metavar="N", help="Resamples of patients, for the intervals.")]

# of training
From = Annotated[
    Path | None, Option("--from", metavar="MODEL", help="Carry on from an earlier site's model.")
]
Fragments = Annotated[int, Option(metavar="N", help="Cut each site into N, by patient.")]
Rounds = Annotated[int, Option(metavar="N", help="Tour the sites N times.")]
Pooled = Annotated[bool, Option("--pooled", help="The baseline: see all data at once.")]
Preset = Annotated[
    str | None, Option(metavar="default|paper", help="Ours, or the published method.")
]
Fisher = Annotated[float | None, Option(metavar="W", help="Weight of the Fisher anchor.")]
Cmp = Annotated[float | None, Option(metavar="W", help="Weight of the confidence penalty.")]
CmpForm = Annotated[str | None, Option(metavar="ratio|excess", help="The form of that penalty.")]
Epochs = Annotated[int | None, Option(metavar="N", help="The most epochs at a visit.")]
Seed = Annotated[int | None, Option(metavar="N", help="For the split and the training.")]

# of a classifier of photographs
Backbone = Annotated[
    str | None,
    Option(metavar="NAME", help="Of timm or transformers, or a checkpoint's file or folder."),
]
Weights = Annotated[
    str | None, Option(metavar="FILE|random", help="In place of the pretrained weights.")
]
Frozen = Annotated[
    bool | None, Option(help="Fit the head alone. The default if no backbone is named.")
]
Size = Annotated[int | None, Option(metavar="N", help="The side of the input, in pixels.")]
Crop = Annotated[
    str | None, Option(metavar="retina|none", help="none stretches the whole picture.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtracted from pixels that run from 0 to 1.")
]
Std = Annotated[
    str | None, Option(metavar="R,G,B", help="Their divisor. By default, both are the backbone's.")
]


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments have the names of its function's, whose defaults serve for the rest."""
    return {name: value for name, value in arguments.items() if value is not None}

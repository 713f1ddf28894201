"""Arguments and options that several commands share, so that they read the same in each."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_SITE = "A table with id, time and label; a PhysioNet, YAIB or MEDS folder; or a site.toml."

Site = Annotated[Path, Argument(help=_SITE, show_default=False)]
Sites = Annotated[list[Path], Argument(metavar="SITE...", help=f"In visiting order. {_SITE}")]
Model = Annotated[Path, Argument(help="A model.safetensors, or its run folder.")]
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

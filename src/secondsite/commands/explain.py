"""The command `explain`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from secondsite.arguments import (
    MAX_RESAMPLES,
    RESAMPLES,
    ModelSource,
    Place,
    Sources,
    checked,
)
from secondsite.commands.explain_table import TableExplanation, explain_table
from secondsite.errors import InputError, require_range
from secondsite.learners.abilities import Explainable
from secondsite.learners.registry import file_of, load, name_of
from secondsite.notices import keep_notices
from secondsite.storage import run_folder

if TYPE_CHECKING:
    from secondsite.commands.explain_photos import Explanation

MOST_SHOWN = 500


@checked
@keep_notices()
def explain(
    model: ModelSource,
    site: Sources,
    out: Place,
    *,
    patient: str | int | Sequence[str | int] = (),
    against: ModelSource | None = None,
    outcome: str | None = None,
    shown: int = 12,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> "TableExplanation | Explanation":
    """Show what moves a model's risks at a site, and write a report.

    For a model of tables, the report ranks the variables, and a further page splits the risk of
    each named patient among them. For an image model, a gallery shows its maps before and after
    pruning, and the report measures them on lesion masks. The default model's maps are the scores
    of the patches that make up its logit, and any other model's are Grad-CAM's.

    Args:
        model: A model's file or its run folder.
        site: A path, a data frame or the result of `describe_site`.
        out: The folder to write.
        patient: For tables, the id of a patient or a stay to explain, or a list of them.
        against: For photographs, the unpruned model. It is needed only if pruning changed the
            backbone.
        outcome: For photographs, the class or label to explain. By default it is each image's most
            likely one.
        shown: The number of photographs in the gallery.
        resamples: For photographs, the number of resamples of patients, from which the intervals
            come.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        For tables, the report with the variables' importance and the patients' contributions. For
        photographs, the report, the gallery, and each image's shares.
    """
    require_range("shown", shown, 1, MOST_SHOWN)
    require_range("resamples", resamples, 0, MAX_RESAMPLES)
    run_folder.require_free(folder := Path(out), force)
    if (folder / run_folder.MODEL).exists():
        raise InputError(f"{out} holds a model and its report. Choose another `out`.")
    named = [str(own) for own in np.ravel(np.array(patient, object))]
    result: TableExplanation | Explanation
    if file_of(model).kind == "images":
        from secondsite.commands.explain_photos import explain_photos  # it needs the extra

        if named:
            raise InputError("`patient` is for tables. For photographs, raise `shown`.")
        result, files = explain_photos(model, site, out, against, outcome, shown, resamples, device)
    else:
        if not isinstance(loaded := load(model, device), Explainable):
            raise InputError(
                f"{name_of(model)} is {loaded.description}, which cannot be explained. "
                "A regression, trees, a twin or an image model can."
            )
        if against or outcome:
            raise InputError("`against` and `outcome` are for image models. Leave them out.")
        result, files = explain_table(loaded, site, folder, named)
    run_folder.write_run(folder, files, force)
    return result

"""The command `explain`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from secondsite.arguments import RESAMPLES, ModelSource, Place, Sources, checked
from secondsite.errors import InputError, require_range
from secondsite.learners.abilities import Explainable
from secondsite.learners.registry import load, load_as, name_of
from secondsite.notices import keep_notices
from secondsite.report.explanation import Explanation, TableExplanation, explain_table
from secondsite.sites.site import with_distinct_names
from secondsite.sites.sources import in_sheet, read_each
from secondsite.storage import run_folder

MOST_SHOWN = 500


@checked
@keep_notices()
def explain(
    model: ModelSource,
    site: Sources,
    out: Place | None = None,
    *,
    patient: str | int | Sequence[str | int] = (),
    against: ModelSource | None = None,
    outcome: str | None = None,
    shown: int = 12,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
    sheet: str | None = None,
) -> TableExplanation | Explanation:
    """Show what moves a model's risks at a site.

    For a model of tables, the report ranks the variables, and a further page splits the risk of
    each named patient among them. For an image model, a gallery shows its maps before and after
    pruning, and the report measures them on lesion masks. The default model's maps are the scores
    of the patches that make up its logit, and any other model's are Grad-CAM's.

    Args:
        model: A model's file or its run folder, or an equation. In Python it may be a fitted
            learner or a run.
        site: The site's data, which need not have labels.
        out: The folder to write.
        patient: For tables, the ids of the patients or stays to explain.
        against: For photographs, the unpruned model. It is needed only if pruning changed the
            backbone.
        outcome: For photographs, the class or label to explain. By default it is each image's most
            likely one.
        shown: The number of photographs in the gallery.
        resamples: For photographs, the number of resamples of patients, from which the intervals
            come.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite earlier results.
        sheet: The sheet to read in each Excel workbook, if there are several.

    Returns:
        For tables, the report with the variables' importance and the patients' contributions. For
        photographs, the report, the gallery, and each image's shares.
    """
    (site,) = in_sheet(sheet, site)
    require_range("shown", shown, 1, MOST_SHOWN)
    folder = run_folder.free_folder(out, force)
    if folder and (folder / run_folder.MODEL).exists():
        raise InputError(f"{out} holds a model and its report. Choose another `out`.")
    named = [str(name) for name in np.ravel(np.array(patient, object))]
    loaded: Any = load(model, device)
    if loaded.kind == "images":
        from secondsite.report.saliency import explain_photos  # it needs timm

        if named:
            raise InputError("`patient` is for tables. For photographs, raise `shown`.")
        unpruned = load_as(type(loaded), against, device) if against else None
        return explain_photos(loaded, unpruned, site, outcome, shown, resamples, folder, force)
    if not isinstance(loaded, Explainable):
        raise InputError(
            f"{name_of(model)} is {loaded.description}, which cannot be explained. "
            "A regression, an equation, trees, a twin or an image model can."
        )
    if against or outcome:
        raise InputError("`against` and `outcome` are for image models. Leave them out.")
    sites = with_distinct_names(read_each(loaded.reader(()), site))
    if not sites:
        raise InputError("No site was given. Name one.")
    for each in sites:
        loaded.check_site(each)
    if loaded.kind == "equation":  # which gives some rows no risk
        sites = [
            replace(s, data=s.data.select(~np.isnan(loaded.logits(s.data)[:, 0]))) for s in sites
        ]
    return explain_table(loaded, sites, named, folder, force)

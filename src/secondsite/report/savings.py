"""Report what pruning has saved in a classifier's size and time."""

import copy

from secondsite.learners.images.cost import costs
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork
from secondsite.report.page import Supplement
from secondsite.report.savings_report import savings_section, savings_summary
from secondsite.sites.photos.photos import Photos


def savings_supplement(
    change: str, before: ImageNetwork, after: ImageNetwork, photos: Photos
) -> Supplement:
    """Measure both networks on some of the photographs. `change` is a sentence on what was done."""
    pair = costs(before, after, photos)
    return Supplement(
        opening=[f"{change} {savings_summary(*pair)}"],
        sections=[savings_section(*pair)],
        metrics={"savings": dict(zip(("unpruned", "pruned"), pair, strict=True))},
    )


def remove_unused(model: ImageModel, photos: Photos) -> Supplement:
    """Remove what computes only masked features, and report what that saves."""
    before = copy.deepcopy(model.network)
    if not model.remove_masked_channels():
        return Supplement(["The backbone is unchanged, so no time is saved."])
    done = "The dropped channels are removed from the last convolution."
    return savings_supplement(done, before, model.network, photos)

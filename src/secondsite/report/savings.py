"""Report what pruning has saved in a classifier's size and time."""

from secondsite.learners.base import Supplement
from secondsite.learners.images.cost import costs
from secondsite.learners.images.network import ImageNetwork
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

"""Compare two models on the same rows and in the same resamples."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import estimates


@dataclass(frozen=True)
class Comparison:
    """The measures of two models on the same rows and in the same resamples."""

    first: dict[str, Estimate]
    second: dict[str, Estimate]
    difference: dict[str, Estimate]  # the first model's value minus the second's

    def published(
        self, beside: Callable[[dict[str, Estimate]], dict[str, Estimate]]
    ) -> "Comparison":
        """Return what may stand `beside` the site's published counts."""
        return Comparison(beside(self.first), beside(self.second), beside(self.difference))


def compare(first: Sample, second: Sample, resamples: int) -> Comparison:
    """Compare two models whose samples differ only in their risks and alarms.

    Only the rows that both predict are used. The net benefit of both weighs a false alarm by the
    first model's threshold.
    """
    both, second = first.usable & second.usable, replace(second, threshold=first.threshold)
    ours, theirs = (
        measure(replace(s, risks=np.where(both, s.risks, np.nan)).scorable(), resamples, full=True)
        for s in (first, second)
    )
    differences = {key: draws - theirs[key] for key, draws in ours.items()}
    return Comparison(estimates(ours), estimates(theirs), estimates(differences))

"""Compare two models on the same rows and in the same resamples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import Curves, estimates


@dataclass(frozen=True)
class Comparison:
    """The measures of two models on the same rows and in the same resamples."""

    first: dict[str, Estimate]
    second: dict[str, Estimate]
    difference: dict[str, Estimate]  # the first model's value minus the second's
    rows_left_out: int = 0  # that are scored for the first model, and have no risk from the second
    same_risks: bool = False  # in all the rows that are compared, of which there are some

    def published(
        self, beside: Callable[[dict[str, Estimate]], dict[str, Estimate]]
    ) -> "Comparison":
        """Return what may stand `beside` the site's published counts."""
        first, second, difference = map(beside, (self.first, self.second, self.difference))
        return replace(self, first=first, second=second, difference=difference)


@dataclass(frozen=True)
class SideBySide:
    """All the models at the assessed sites together, which never mix internal tests with others."""

    comparisons: dict[str, Comparison]  # by the other model's name
    curves: dict[str, dict[str, Curves]]  # by model and outcome, all on the same rows
    on_all_rows: bool = True  # whether those are all the rows that are scored for the first model
    # Exact curves on a part of the rows could reveal the outcomes of the rest. The ROC curves are
    # then rounded, and only the models that predict all the rows have decision curves, of all.
    rounded: bool = False


def compare(
    first: Sample, second: Sample, resamples: int, known: Mapping[str, Draws] | None = None
) -> Comparison:
    """Compare two models whose samples differ only in their risks and alarms.

    Only the rows that both predict are used. The net benefit of both weighs a false alarm by the
    first model's threshold. `known` has the first model's draws on all its rows, which then need
    not be made again. Imputations are not used, since the other model has none.
    """
    known = known if first.imputed is None else None
    both, second = first.usable & second.usable, replace(second, threshold=first.threshold)
    left_out = int((first.usable & ~both).any(1).sum())

    def measured(sample: Sample) -> Mapping[str, Draws]:
        return measure(sample_within(sample, both).scorable(), resamples, full=True)

    ours, theirs = known if known and not left_out else measured(first), measured(second)
    ours = {key: ours[key] for key in theirs}
    differences = {key: draws - theirs[key] for key, draws in ours.items()}
    same = bool(both.any()) and np.array_equal(first.risks[both], second.risks[both])
    return Comparison(
        estimates(ours), estimates(dict(theirs)), estimates(differences), left_out, same
    )


def sample_within(sample: Sample, kept: np.ndarray) -> Sample:
    """Return the sample with risks only where the (N, K) mask is true, and with no subgroups or
    imputations."""
    return replace(sample, risks=np.where(kept, sample.risks, np.nan), groups={}, imputed=None)

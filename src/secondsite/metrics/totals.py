"""The results of all sites together, as far as they follow from each site's own results.

A consortium has nothing else, since its patients' risks never come together.
"""

from collections.abc import Sequence

import numpy as np

from secondsite.disclosure import WITHHELD
from secondsite.metrics.bootstrap import Z
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import AS_IT_IS, on_scale
from secondsite.metrics.site import Counts, SiteEvidence

APART = "it cannot be added up from what the hospitals send"


def total_counts(each: Sequence[Counts]) -> Counts:
    """Add up the counts. A total is withheld if any of its terms is hidden."""
    columns = {name: [vars(counts)[name] for counts in each] for name in vars(each[0])}
    hidden = {name: WITHHELD for names in columns.pop("hidden") for name in names}
    totals = {name: None if None in n else np.sum(n, 0).tolist() for name, n in columns.items()}
    return Counts(**totals, hidden=hidden)  # type: ignore[arg-type]


def added_up(sites: Sequence[SiteEvidence]) -> SiteEvidence:
    """Return the counts of all the sites, and each measure that is a weighted mean of theirs."""
    counts = total_counts([site.counts for site in sites])
    measures = dict.fromkeys(sites[0].measures, Estimate(None, reason=APART))
    if len(counts.rows_with_event) == 1:
        rows, events = np.array(
            [(s.counts.rows, *s.counts.rows_with_event) for s in sites], float
        ).T
        weights = {"brier": rows, "log_loss": rows, "net_benefit": rows}
        if counts.censored is None:
            weights |= {"sensitivity": events, "specificity": rows - events}
        else:
            weights["observed_risk"] = rows
        weights["observed_expected"] = np.ravel([site.counts.expected_rows for site in sites])
        for key, own in weights.items():
            measures[key] = _weighted_mean([site.measures[key] for site in sites], own, key)
    return SiteEvidence(counts, {}, measures, {}, {}, sites[0].horizon)


def _weighted_mean(estimates: Sequence[Estimate], weights: np.ndarray, key: str) -> Estimate:
    """The mean has a normal interval if every site that counts in it has an interval."""
    counted = weights != 0
    values, variances = (own[counted] for own in on_scale(estimates, AS_IT_IS))
    shares = weights[counted] / weights[counted].sum()
    if not counted.any() or np.isnan(mean := float(shares @ values)):
        return Estimate(None, reason=APART)
    if np.isnan(half := Z * np.sqrt(shares**2 @ variances)):
        return Estimate(mean)
    lower, upper = np.clip([mean - half, mean + half], *MEASURES[key].range).tolist()
    return Estimate(mean, lower, upper)

"""The average effect of a plan in a site, with its confidence interval and its E-value."""

from collections.abc import Mapping

import polars as pl

from secondsite.metrics.bootstrap import Z

RISK = "risk"
# VanderWeele and Ding (Ann Intern Med 167:268, 2017) take a difference of d standard deviations
# to be a risk ratio of exp(0.91 d).
LOG_RATIO_PER_SD = 0.91


def average_effects(
    forecast: pl.DataFrame, shared: pl.DataFrame, spreads: Mapping[str, float]
) -> pl.DataFrame:
    """Return the mean difference over the origins, for each step and variable.

    Args:
        forecast: The rows of forecast.csv, with the `patient` of each.
        shared: For each step and variable, the `variance` of the errors that all origins share.
        spreads: The standard deviation of each measurement that is forecast.
    """
    keys, difference = ["step", "variable"], pl.col("difference")
    times = [name for name in ("ahead",) if name in forecast]
    rows = forecast.filter(pl.col("variable").is_in([*spreads, RISK]))
    means = rows.group_by(keys, maintain_order=True).agg(
        pl.col("mean", "difference", "rare", *times).mean(), origins=pl.len()
    )
    # A patient's origins are alike, so each patient counts as one observation.
    between = (
        rows.with_columns(difference - difference.mean().over(keys))
        .group_by(*keys, "patient")
        .agg(difference.sum())
        .group_by(keys)
        .agg(between=difference.pow(2).sum())
    )
    margin = Z * (pl.col("variance") + pl.col("between") / pl.col("origins") ** 2).sqrt()
    nearest_zero = difference.sign() * (difference.abs() - margin).clip(lower_bound=0)
    most = pl.when(pl.col("variable") == RISK).then(1.0).otherwise(float("inf"))
    for other in (between, shared):
        means = means.join(other, on=keys, maintain_order="left")
    return means.select(
        *keys,
        *times,
        "origins",
        difference,
        difference_lower=(difference - margin).clip(lower_bound=-most),
        difference_upper=(difference + margin).clip(upper_bound=most),
        e_value=_e_value(difference, spreads),
        e_value_limit=_e_value(nearest_zero, spreads),
        rare="rare",
    ).with_columns(pl.col(pl.Float64).round_sig_figs(5))


def _e_value(effect: pl.Expr, spreads: Mapping[str, float]) -> pl.Expr:
    """Return the risk ratio that a hidden confounder would need, with both the treatment and the
    outcome, to explain this effect away."""
    against = pl.col("mean") - pl.col("difference")
    spread = pl.col("variable").replace_strict(spreads, default=None, return_dtype=pl.Float64)
    log_ratio = (
        pl.when(pl.col("variable") == RISK)
        .then((effect / against).log1p())
        .otherwise(LOG_RATIO_PER_SD * effect / spread)
    )
    ratio = log_ratio.abs().exp()
    return (ratio + (ratio * (ratio - 1)).sqrt()).fill_nan(None)

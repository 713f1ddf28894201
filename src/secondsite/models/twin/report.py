"""What a twin adds to a report: how well it forecasts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from secondsite.data.stays.stays import Stays
from secondsite.evidence.forecasts import Horizon
from secondsite.models.twin.horizon_report import horizon_section
from secondsite.models.twin.horizons import evaluate_horizons
from secondsite.models.twin.intervals import calibrate_intervals
from secondsite.models.twin.model import Twin
from secondsite.models.twin.next_step import NextStep, next_step_errors
from secondsite.report.training import next_step_section
from secondsite.runs.cohort import Split
from secondsite.runs.evaluate import Extras


@dataclass(frozen=True)
class Forecasts:
    next_step: NextStep
    horizons: list[Horizon]


def judge_forecasts(twin: Twin, stays: Stays, resamples: int) -> Forecasts:
    return Forecasts(next_step_errors(twin, stays), evaluate_horizons(twin, stays, resamples))


def add_forecasts(
    extras: Extras, found: Mapping[str, Forecasts], headings: Mapping[str, str]
) -> None:
    """Both mappings are by the sites' names."""
    errors = {name: site.next_step for name, site in found.items()}
    horizons = {name: site.horizons for name, site in found.items()}
    extras.sections += [
        next_step_section(
            {heading: errors[name].latent_mse for name, heading in headings.items()},
            {heading: errors[name].vital_rmse for name, heading in headings.items()},
        ),
        horizon_section({heading: horizons[name] for name, heading in headings.items()}),
    ]
    extras.measures |= {name: site.measures() for name, site in errors.items()}
    extras.metrics["forecasts"] = horizons


def renew_intervals(
    extras: Extras, original: Any, twin: Any, split: Split[Stays], resamples: int
) -> None:
    """Calibrate the twin's intervals at a site, and show it beside the original."""
    learned = any(seen.digest == split.site.digest for seen in original.card.sites)
    # Its errors on patients that it was trained on would make the intervals too narrow.
    parts = [split.tune] if learned else [split.train, split.tune]
    calibrate_intervals(twin, Stays.pool([part.trainable() for part in parts]))
    both = {"Original": original, "Recalibrated": twin}
    judged = {
        name: evaluate_horizons(one, split.test.data, resamples) for name, one in both.items()
    }
    extras.sections.append(horizon_section(judged))
    extras.metrics["forecasts"] = {split.site.name: judged["Recalibrated"]}
    extras.metrics["original_forecasts"] = {split.site.name: judged["Original"]}

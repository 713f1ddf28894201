"""What a twin adds to a report: how well it forecasts."""

from collections.abc import Mapping
from dataclasses import dataclass

from secondsite.forecasting.horizons import evaluate_horizons
from secondsite.forecasting.next_step import NextStep, next_step_errors
from secondsite.forecasting.visit_errors import VisitErrors, visit_errors
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.static_ensemble_fit import UNDERSAMPLING
from secondsite.metrics.forecasts import Horizon
from secondsite.report.horizon_report import horizon_section
from secondsite.report.page import Supplement
from secondsite.report.training import next_step_section
from secondsite.report.visit_report import visit_section
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site


@dataclass(frozen=True)
class ForecastErrors:
    """The errors of a twin's forecasts at one site, one step ahead and further ahead."""

    next_step: NextStep
    horizons: list[Horizon]


Evidence = ForecastErrors | VisitErrors


def twin_supplement(twin: TwinModel) -> Supplement:
    """Return what every report says of a twin itself."""
    return Supplement(undersampling=UNDERSAMPLING) if twin.panel_visits else Supplement()


def forecast_errors(twin: TwinModel, stays: Stays, resamples: int) -> Evidence:
    if twin.network.by_visit:
        return visit_errors(twin, stays, resamples)
    return ForecastErrors(next_step_errors(twin, stays), evaluate_horizons(twin, stays, resamples))


def forecast_supplement(
    evidence: Mapping[str, Evidence], headings: Mapping[str, str]
) -> Supplement:
    """Return the sections and measures on forecasts. Both mappings are by the sites' names."""
    if visits := {name: own for name, own in evidence.items() if isinstance(own, VisitErrors)}:
        return Supplement(
            sections=[visit_section({heading: visits[name] for name, heading in headings.items()})],
            measures={name: site.measures() for name, site in visits.items()},
            metrics={"forecasts": {name: site.by_time_ahead for name, site in visits.items()}},
        )
    found = {name: own for name, own in evidence.items() if isinstance(own, ForecastErrors)}
    errors = {name: site.next_step for name, site in found.items()}
    horizons = {name: site.horizons for name, site in found.items()}
    sections = [
        next_step_section(
            {heading: errors[name].latent_mse for name, heading in headings.items()},
            {heading: errors[name].vital_rmse for name, heading in headings.items()},
        ),
        horizon_section({heading: horizons[name] for name, heading in headings.items()}),
    ]
    measures = {name: site.measures() for name, site in errors.items()}
    return Supplement(sections=sections, measures=measures, metrics={"forecasts": horizons})


def interval_supplement(
    original: TwinModel, recalibrated: TwinModel, site: Site[Stays], resamples: int
) -> Supplement:
    """Return the section that shows a twin's forecasts before and after recalibration."""
    if original.network.by_visit:
        old, new = (visit_errors(twin, site.data, resamples) for twin in (original, recalibrated))
        both = {"forecasts": new.by_time_ahead, "original_forecasts": old.by_time_ahead}
        return Supplement(
            sections=[visit_section({"Original": old, "Recalibrated": new})],
            metrics={key: {site.name: own} for key, own in both.items()},
        )
    before, after = (evaluate_horizons(t, site.data, resamples) for t in (original, recalibrated))
    section = horizon_section({"Original": before, "Recalibrated": after})
    metrics = {"forecasts": {site.name: after}, "original_forecasts": {site.name: before}}
    return Supplement(sections=[section], metrics=metrics)

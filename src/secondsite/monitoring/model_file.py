"""Put the latest update into a model, and take it out again for the next run."""

from collections.abc import Sequence
from dataclasses import replace

from secondsite.disclosure import rounded_down
from secondsite.learners.base import Model
from secondsite.learners.card import Monitored
from secondsite.learners.equations.equation import Equation
from secondsite.learners.equations.model import EquationModel
from secondsite.learners.record import MONITORED
from secondsite.metrics.calibration import CLIP, Calibration
from secondsite.monitoring.history import About
from secondsite.monitoring.updating import Course
from secondsite.sites.site import Site

CHANGE = "monitored at "  # and then the site's name


def with_update(model: Model, course: Course, sites: Sequence[Site]) -> Model:
    """Return a copy of the original model that has the latest update, and records it."""
    about, card = course.history.about, model.card
    posteriors = tuple(track.posterior for track in course.tracks)
    new = model.updated(course.latest)
    if any(posteriors):
        new.card.add_change(CHANGE + about.site, sites)
        new.card.record = replace(
            new.card.record, calibration=(*card.record.calibration, MONITORED)
        )
    else:
        new.card = replace(card)
    patients = max(course.history.patients_in(track.rows) for track in course.tracks)
    patients += about.resumed.patients if about.resumed else 0
    size = max(about.limits.min_patients, about.limits.min_cell_count)
    new.card.monitored = Monitored(
        course.latest, posteriors, rounded_down(patients, size), about.delay, card.record
    )
    return new


def without_update(model: Model) -> Model:
    """Return the model as it was before it was monitored. It still knows the sites that it saw."""
    if not ((state := model.card.monitoring) and any(state.posteriors)):
        return model
    undone = (Calibration(-line.intercept / line.slope, 1 / line.slope) for line in state.update)
    original = model.updated(tuple(undone))
    card = original.card
    card.record, card.changes, card.monitored = state.record, card.changes[:-1], None
    return original


def model_of_table(about: About) -> Model | None:
    """Return the equation that gives a table's risks back, so that it can hold their update."""
    if about.outcome.task != "binary":
        return None
    risk = f"clip(risk, {CLIP:.20f}, {1 - CLIP!r})"
    named = about.options.columns.risk
    fields = {
        "title": f"Risks updated at {about.site}",
        "simulated": about.simulated,
        "intercept": 0,
        "terms": {f"log({risk} / (1 - {risk}))": 1},
        "predictors": {"risk": {"range": (0, 1), "columns": [named] if named else []}},
        "min_cell_count": about.limits.min_cell_count,
    }
    return EquationModel.of(Equation.model_validate(fields))

"""The function `follow`, which runs a twin on one patient as new rows arrive."""

from secondsite.arguments import ModelSource, checked
from secondsite.forecasting.live import LivePatient
from secondsite.learners.twin.model import load_forecaster
from secondsite.notices import notice


@checked
def follow(model: ModelSource) -> LivePatient:
    """Follow a new stay with a twin, one row at a time.

    The twin runs on the CPU.

    Args:
        model: A twin's file or its run folder, a fitted `Twin` or a run.

    Returns:
        A live patient, to be given each new row with `update`.
    """
    twin = load_forecaster(model, "cpu")
    if twin.card.simulated:
        notice("This twin has learned from simulated data.")
    return LivePatient(twin)

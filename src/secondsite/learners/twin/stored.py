"""What a twin's model file holds beside its arrays, and a check that the two fit each other."""

from dataclasses import dataclass

from secondsite.learners.card import StoredCard
from secondsite.learners.twin.gaps import GAP_FEATURES
from secondsite.learners.twin.settings import TwinSettings
from secondsite.learners.variables import Variable
from secondsite.sites.records.stays import VISIT
from secondsite.storage.model_file import ModelFile
from secondsite.training import Visit


@dataclass(frozen=True)
class TwinDetails:
    """The JSON of a twin's model file."""

    settings: TwinSettings
    variables: tuple[Variable, ...]
    visits: tuple[Visit, ...]
    panel_visits: tuple[Visit, ...]
    knows_outcome: bool
    card: StoredCard


def require_shapes(details: TwinDetails, file: ModelFile) -> None:
    """Check the sizes first, so that building the network takes no more memory than its file."""
    own, given = details.settings, sum(variable.treatment for variable in details.variables)
    if (own.usual_gap > 0) != (details.card.step == VISIT) or own.time_unit <= 0:
        raise ValueError("its settings do not fit its step")
    between = given + (GAP_FEATURES if own.usual_gap else 0)
    shapes = {
        "encoder.2.weight": (own.state, own.width),
        "gru.weight_hh_l0": (3 * own.memory, own.memory),
        "decoder.0.weight": (own.decoding, own.state + own.memory + between),
        "correlation": (len(details.variables) - given,) * 2,
        **({"panel.bias": (own.panel,)} if own.panel else {}),
    }
    if any(file.tensors[f"weights.{name}"].shape != shape for name, shape in shapes.items()):
        raise ValueError("its weights do not fit its settings")

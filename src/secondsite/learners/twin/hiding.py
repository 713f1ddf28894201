"""Explain a twin's risks by hiding its variables, since it is no sum of terms."""

from dataclasses import replace

import numpy as np

from secondsite.learners.abilities import Contributions
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.photographs import is_image_state
from secondsite.learners.variables import by_variable
from secondsite.progress import hide_progress, progress
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import PHOTOGRAPH


def hidden_in_turn(twin: TwinModel, data: Stays, chosen: np.ndarray) -> Contributions:
    """Return how far each variable moves the logits of the `chosen` rows."""
    used, data = twin.variables_in_use, twin.readable(data)
    names, owner = by_variable([PHOTOGRAPH if is_image_state(name) else name for name in used])
    logits = twin.logits(data)[chosen, 0]
    values, each = data.aligned(used, np.arange(len(data.time))), []
    with progress("Hiding each variable", len(names)) as advance, hide_progress():
        for at in range(len(names)):
            hidden = np.where(owner == at, np.float32(np.nan), values)
            without = twin.logits(replace(data, values=hidden, variables=tuple(used)))
            each.append(logits - without[chosen, 0])
            advance(1)
    meaning = (
        "A contribution is how far the logit falls when a variable is hidden, as if it had "
        "never been measured or given. These contributions do not add up to the logit."
    )
    return Contributions(names, np.column_stack(each), None, meaning)

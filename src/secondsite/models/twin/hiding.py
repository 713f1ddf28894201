"""Explain a twin's risks by hiding its variables, since it is no sum of terms."""

from dataclasses import replace

import numpy as np

from secondsite.data.stays.stays import Stays
from secondsite.data.stays.visits import PHOTOGRAPH
from secondsite.models.abilities import Contributions
from secondsite.models.twin.model import Twin
from secondsite.models.twin.photographs import is_image_state
from secondsite.models.variables import by_variable
from secondsite.progress import hide_progress, progress


def hidden_in_turn(twin: Twin, data: Stays, chosen: np.ndarray) -> Contributions:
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

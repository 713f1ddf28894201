"""The rows on which a calibration and an alarm threshold are chosen."""

from dataclasses import dataclass

import numpy as np

from secondsite.data.site import Data
from secondsite.data.stays import Stays
from secondsite.evidence.utility import youden_gains

ENOUGH_EVENTS = 20  # patients with the event, to replace a calibration or a threshold


@dataclass(frozen=True)
class TuneRows:
    labels: np.ndarray  # (N, K), as are the logits
    logits: np.ndarray
    gains: np.ndarray  # (N,) of an alarm
    events: int  # patients with the event, or with the rarest of several outcomes

    @classmethod
    def of(cls, tune: Data, logits: np.ndarray) -> "TuneRows":
        """The rows that have a label."""
        labels, patients = tune.label_matrix, tune.keys()["patient"]
        known = ~np.isnan(labels).all(1)
        events = min(patients.filter(column == 1).n_unique() for column in labels.T)
        gains = tune.alarm_gains() if isinstance(tune, Stays) else youden_gains(labels[known, 0])
        return cls(labels[known], logits[known], gains, events)

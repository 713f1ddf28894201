"""Parcels as Flower's records."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from secondsite.federation.protocol import Payload


def to_records(parcel: Payload) -> RecordDict:
    """The model file is an array of bytes, since Flower sends arrays in chunks."""
    model = ArrayRecord({"file": Array(np.frombuffer(parcel.model, np.uint8))})
    return RecordDict({"words": ConfigRecord({"json": parcel.text}), "model": model})


def from_records(records: RecordDict) -> Payload:
    """Records of another form give an empty parcel, which no reader accepts."""
    try:
        model = records.array_records["model"]["file"].numpy().tobytes()
        return Payload(str(records.config_records["words"]["json"]), model)
    except (LookupError, TypeError, ValueError, EOFError):
        return Payload("")

"""Convert a message's payload to and from Flower's records."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from secondsite.federation.protocol import Payload

# Flower sends a message's content in parts, each with a request of its own. A payload up to this
# size goes inside the message, so that a round takes two requests from each node.
INLINE_BYTES = 5_000_000


def to_records(payload: Payload) -> RecordDict:
    """Pack a payload. Its bytes go as an array, which Flower can send in chunks."""
    model = ArrayRecord({"file": Array(np.frombuffer(payload.model, np.uint8))})
    return RecordDict({"words": ConfigRecord({"json": payload.text}), "model": model})


def from_records(records: RecordDict) -> Payload:
    """Unpack a payload. Malformed records give an empty one, which every reader refuses."""
    try:
        model = records.array_records["model"]["file"].numpy().tobytes()
        return Payload(str(records.config_records["words"]["json"]), model)
    except (LookupError, TypeError, ValueError, EOFError):
        return Payload("")

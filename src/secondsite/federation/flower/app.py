"""What a SuperLink and a SuperNode exchange: the run's app bundle (FAB), and records of payloads.

Our bundle holds no code, and only names this version of secondsite.
"""

import hashlib
import io
import zipfile

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.supercore.fab import Fab

from secondsite.federation.protocol import VERSION, Payload
from secondsite.version import __version__

APP = "secondsite/consortium"
_PROJECT = f"""
[project]
name = "consortium"
version = "{__version__}"
description = "The installed secondsite {VERSION}."

[tool.flwr.app]
publisher = "secondsite"

[tool.flwr.app.components]
serverapp = "secondsite.federation.flower.superlink:run"
clientapp = "secondsite.federation.flower.supernode:join"
""".encode()
# Flower sends a message's content in parts, each with a request of its own. A payload up to this
# size goes inside the message, so that a round takes two requests from each node.
INLINE_BYTES = 5_000_000


def installed_bundle() -> Fab:
    """Return this installation's bundle, which has the same bytes on every machine.

    Those of Flower's builder depend on the operating system and on the build of zlib.
    """
    manifest = f"pyproject.toml,{hashlib.sha256(_PROJECT).hexdigest()},{8 * len(_PROJECT)}"
    files = {"pyproject.toml": _PROJECT, ".info/CONTENT": manifest.encode()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 0
            archive.writestr(entry, content)
    return Fab(hashlib.sha256(buffer.getvalue()).hexdigest(), buffer.getvalue(), {})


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

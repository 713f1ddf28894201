"""The app bundle (FAB) of a run. Ours holds no code, and only names this version of secondsite."""

import hashlib
import io
import zipfile

from flwr.supercore.fab import Fab

from secondsite.federation.protocol import VERSION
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

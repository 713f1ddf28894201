"""Hash all that decides a fit, so that stored work is used again only for the very same job."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from secondsite.arguments import HoldsModel
from secondsite.learners.options import TrainOptions
from secondsite.sites.site import Site
from secondsite.storage.run_folder import model_path
from secondsite.version import __version__

FILE_SETTINGS = ("backbone", "weights", "image_model")  # the settings that may name one


def hashed(*values: Any) -> str:
    """Return the SHA-256 of some values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def fingerprint(options: TrainOptions, sites: Sequence[Site], *further: Any) -> dict[str, str]:
    """Return the hashes of a fit, under names that can tell a user what has changed."""
    return {
        "data": hashed([site_hash(site) for site in sites]),
        "settings": hashed(settings_hash(options), further),
        "version": __version__,
    }


def site_hash(site: Site) -> str:
    """Hash a site's name, rows and labels, its patients, its split and its variables' roles."""
    data, split = site.data, None if site.own_split is None else site.own_split.tolist()
    rest = hashlib.sha256(data.label_matrix.tobytes() + data.beyond_digest()).hexdigest()
    units = data.ids.to_list(), data.patients.to_list(), split
    return hashed(site.name, site.digest, units, sorted(data.treatments), vars(data.limits), rest)


def settings_hash(options: TrainOptions) -> str:
    """Hash every setting but the device, with the files and the user's code that they name."""
    settings = options.settings | {"device": None}
    return hashed(options.kind, {name: _content(name, value) for name, value in settings.items()})


def _content(name: str, value: Any) -> Any:
    if isinstance(value, HoldsModel):
        return value.model_file().checksum()
    if name in FILE_SETTINGS and isinstance(value, str) and (path := Path(value)).exists():
        path = model_path(path) if name == "image_model" else path
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return value, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    if isinstance(value, str | int | float | tuple | None):
        return float(value) if type(value) is int else value
    return _code_hash(value)


def _code_hash(value: Any) -> str:
    """Hash a user's function, module or classifier. The bytes are only hashed, and never loaded.

    They hold only the name of whatever can be imported, so the text of its file is hashed too.
    """
    import cloudpickle
    import joblib

    source = b""
    with suppress(TypeError, OSError):
        source = Path(
            inspect.getfile(value if inspect.isroutine(value) else type(value))
        ).read_bytes()
    weights = b""
    if hasattr(value, "state_dict"):  # a pickled tensor also holds its address in memory
        from safetensors.torch import save

        weights = save(
            {name: t.cpu().clone().contiguous() for name, t in value.state_dict().items()}
        )
        value = repr(value)
    if hasattr(value, "get_params"):
        from sklearn.base import clone

        with suppress(Exception):  # a step that is a lambda can be hashed only as below
            value = joblib.hash(clone(value))
    return hashlib.sha256(cloudpickle.dumps(value) + source + weights).hexdigest()

"""Hash all that decides a fit, so that stored work is used again only for the very same job."""

import hashlib
import inspect
import json
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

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
    data, split = site.data, None if site.given_split is None else site.given_split.tolist()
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
    """Hash a user's function, module or classifier, the same in every process."""
    if hasattr(value, "get_params") and not inspect.isclass(value):
        from sklearn.base import clone

        with suppress(Exception):  # the learner says why it cannot be copied
            value = clone(value)
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(b"%d:%b" % (len(piece), piece))
    return digest.hexdigest()


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Yield what an object consists of. A pickle would have only the name of a user's function."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (repr((value.dtype, value.shape)).encode(), value.tobytes())
    elif id(value) in seen:
        yield b"again %d" % seen[id(value)][0]
    else:
        if not isinstance(value, tuple | frozenset):  # whether equal ones are shared is chance
            seen[id(value)] = len(seen), value
        yield f"{type(value).__name__} {len(parts := _parts(value))}".encode()
        for part in parts:
            yield from _pieces(part, seen)


def _parts(value: Any) -> Sequence[Any]:
    if type(value) in (list, tuple):
        return value
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if type(value) is dict:
        return list(value.items())
    if inspect.ismodule(value):
        return [value.__name__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if inspect.isfunction(value):
        return _function_parts(value)
    if inspect.isclass(value):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        if value.__module__ == "builtins" or _is_library(file):
            return _library_name(value)
        members = vars(value).items()
        named = [(k, v) for k, v in members if inspect.isroutine(v) or not k.startswith("__")]
        return [value.__name__, value.__bases__, named]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # whose pickled form has its address in memory
        return [value.detach().cpu().double().numpy(), value.requires_grad]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # such as a lock, which has no state that decides a fit
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _function_parts(function: FunctionType) -> list[Any]:
    """Return a user's code with all that it refers to, in its own module or in the user's others.

    Of a library's function, only the name counts, and anything that it wraps.
    """
    if _is_library(function.__code__.co_filename):
        return [*_library_name(function), getattr(function, "__wrapped__", None)]
    names, codes, enclosed = set[str](), [function.__code__], []
    for code in codes:
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            enclosed.append(cell.cell_contents)
    used = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
    modules = list(filter(inspect.ismodule, [*used, *enclosed]))
    for module in modules:  # which grows by those that the code reaches as `package.module`
        file = getattr(module, "__file__", None) or next(iter(vars(module).get("__path__", ())), "")
        if file and not _is_library(file):
            used += (inner := [vars(module)[name] for name in sorted(names & vars(module).keys())])
            modules += [one for one in filter(inspect.ismodule, inner) if one not in modules]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, used]


def _is_library(file: str | None) -> bool:
    """Return whether a file is Python's, an installed package's or ours."""
    roots = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen"
    return bool(file and (file.startswith(roots) or re.search("(site|dist)-packages", file)))


def _library_name(value: Any) -> list[Any]:
    package = sys.modules.get(str(value.__module__).partition(".")[0])
    return [value.__module__, value.__qualname__, str(getattr(package, "__version__", ""))]

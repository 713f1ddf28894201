"""Check that an optional dependency is installed."""

from importlib.util import find_spec

from secondsite.errors import InputError, listed

ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")  # those of the extra `onnx`


def require_extra(extra: str, *modules: str) -> None:
    """Raise an error that says how to install `extra`, if any of `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"This needs {listed(missing)}, from the extra {extra!r}. In the clone of secondsite, "
            f"run: pip install '.[{extra}]'. For a wheel, put its path in place of the dot."
        )

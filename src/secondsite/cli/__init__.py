"""Run the command line. Heavy libraries are imported only when a command needs them."""

import logging
import re
import sys
from collections.abc import Sequence

from secondsite.cli.app import app
from secondsite.cli.terminal import accept_any_text
from secondsite.errors import InputError
from secondsite.notices import logger

_INTERRUPTED = 130  # the exit status into which Typer turns Ctrl-C
_RESUMING = ("train", "crossvalidate", "study", "download", "federate run", "federate trial")


def as_flags(message: str) -> str:
    """Show each argument that a message names in backticks as its flag."""

    def flag(found: re.Match[str]) -> str:
        name, value = found[1].removesuffix("_model" * (found[1] == "from_model")), found[2]
        name = ("no-" if value == "False" else "") + name.replace("_", "-")
        return f"--{name}" + ("" if value in (None, "True", "False") else " " + value.strip("'"))

    return re.sub(r"`([a-z_]+)(?:=([^`]*))?`", flag, message)


class _Notices(logging.Handler):
    """Prints notices and messages about progress on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if hasattr(record, "aside") else "Notice: "
        # sys.stderr is looked up each time, since a progress bar replaces it while it shows.
        print(prefix + as_flags(record.getMessage()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a short message and the exit status 2."""
    accept_any_text()
    handler = _Notices()
    logger.addHandler(handler)
    try:
        app(arguments, prog_name="secondsite")
    except SystemExit as stop:
        command = " ".join(sys.argv[1:] if arguments is None else arguments)
        if stop.code == _INTERRUPTED and command.startswith(_RESUMING):
            print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    except InputError as error:
        _fail(as_flags(str(error)))
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    finally:
        logger.removeHandler(handler)


def _fail(message: str) -> None:
    """Print an error with its control characters escaped, and exit."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    print(f"Error: {printable}", file=sys.stderr)
    raise SystemExit(2)

"""Run Flower's programs as child processes that send no telemetry and end with their parent."""

import os
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from secondsite.federation.flower.keys import LOOPBACK

# These settings keep Flower from contacting any outside service.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
# This environment variable tells the app which folder holds its settings and its log messages.
FOLDER_VARIABLE = "SECONDSITE_FEDERATION"
STOP_SECONDS = 15


def environment(scratch: Path) -> dict[str, str]:
    """Return the environment variables for a Flower process.

    Flower gets a home folder of its own in `scratch`, since the configuration in its usual one
    points to a hosted service.
    """
    own = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    path = os.pathsep.join([sysconfig.get_path("scripts"), own.get("PATH", "")])
    direct = ",".join(filter(None, [LOOPBACK, own.get("no_proxy") or own.get("NO_PROXY")]))
    places = {"FLWR_HOME": str(scratch / "home"), FOLDER_VARIABLE: str(scratch), "PATH": path}
    return own | QUIET | places | {"no_proxy": direct, "NO_PROXY": direct, "PYTHONUNBUFFERED": "1"}


@contextmanager
def running(
    program: str,
    flags: Mapping[str, object],
    scratch: Path,
    log: Path,
    switches: Sequence[str] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a Flower program for the length of a `with` block.

    Args:
        program: "link" for the SuperLink, or "node" for a SuperNode.
        flags: The options that take a value, by name and without dashes.
        scratch: The temporary folder that this process shares with the program.
        log: The file to which the program's output is appended.
        switches: The options that take no value, with their dashes.
    """
    words = [sys.executable, "-m", "secondsite.federation.flower.launch", program, *switches]
    words += [f"--{flag}={value}" for flag, value in flags.items()]
    with log.open("ab") as output:
        process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment(scratch)
        )
    try:
        yield process
    finally:
        try:
            process.communicate(timeout=STOP_SECONDS)  # it stops when its input closes
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]

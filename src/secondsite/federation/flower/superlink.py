"""Start a SuperLink that lives for one run, for `federate run`."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from secondsite.errors import InputError, require_range, suggestion
from secondsite.federation.flower import keys
from secondsite.federation.flower.ipc import (
    ALIVE,
    CONFIG,
    OUTCOME,
    STARTED,
    AppConfig,
    AppResult,
    Events,
)
from secondsite.federation.flower.processes import environment, running
from secondsite.federation.job import Job
from secondsite.parallel import in_threads
from secondsite.runs.results import Report
from secondsite.storage import run_folder
from secondsite.storage.folder_lock import locked
from secondsite.version import __version__

LOG, MAX_MINUTES = "flower.log", 10_000
START_SECONDS = 300
_APP = {
    "pyproject.toml": f"""
[project]
name = "consortium"
version = "{__version__}"
description = "Calls the installed secondsite."
license = "Apache-2.0"

[tool.flwr.app]
publisher = "secondsite"
components = {{ serverapp = "at_link:app", clientapp = "at_node:app" }}
""",
    "at_link.py": "from secondsite.federation.flower import server\n\napp = server.app\n",
    "at_node.py": "from secondsite.federation.flower import client\n\napp = client.app\n",
}


def run(folder: Path, job: Job, minutes: float, watch: Callable[[], None] = lambda: None) -> Report:
    """Start a SuperLink, run the job on it, and return the consortium's report.

    Args:
        folder: The coordinator's folder of keys.
        job: What to train, and at which hospitals.
        minutes: How long to wait for a hospital to join or to answer.
        watch: Called each second while the job runs. It may raise an error to stop the run.
    """
    folder, hospitals = folder.resolve(), (*job.sites, *job.external)
    consortium = keys.read_keys(folder, coordinator=True)
    require_range("--timeout", minutes, 0.01, MAX_MINUTES)
    for name in hospitals:
        if name not in consortium.hospitals:
            raise InputError(f"{name} has no key here. {suggestion(name, consortium.hospitals)}")
    with locked(job.out):
        run_folder.require_free(job.out, job.force or run_folder.is_unfinished(job.out))
    host = keys.LOOPBACK if consortium.host in (keys.LOOPBACK, "localhost") else "0.0.0.0"
    _require_free_port(host, consortium.port)
    flags = {"host": host, "port": consortium.port, "ssl-ca-certfile": folder / keys.AUTHORITY}
    flags |= {"ssl-certfile": folder / keys.CERTIFICATE, "ssl-keyfile": folder / keys.KEY}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch, log = Path(name), folder / LOG
        events, control = Events(scratch), _Control(scratch, folder, consortium.port)
        with running("link", flags, scratch, log, ["--enable-supernode-auth"]) as link:
            control.await_link(link)
            # Hospitals that are not in this run are registered too, so that they can stay joined.
            known = consortium.hospitals
            nodes = dict(zip(known, in_threads(control.register, known), strict=True))
            (scratch / CONFIG).write_bytes(
                TypeAdapter(AppConfig).dump_json(AppConfig(job, nodes, minutes))
            )
            control.submit()
            while not (scratch / OUTCOME).exists():
                if link.poll() is not None or _app_has_died(scratch):
                    raise InputError(f"Flower stopped; see {log}. The same command carries on.")
                events.show_new()
                watch()
                time.sleep(1)
        events.show_new()
        result = TypeAdapter(AppResult).validate_json((scratch / OUTCOME).read_bytes())
    if not result.report:
        raise InputError(result.error)
    return result.report


def _app_has_died(scratch: Path) -> bool:
    """Return whether the app failed to start in time, or let go of its lock with no result."""
    if not (scratch / STARTED).exists():
        return time.time() - (scratch / CONFIG).stat().st_mtime > START_SECONDS
    try:
        with locked(scratch / ALIVE):
            return not (scratch / OUTCOME).exists()
    except InputError:
        return False


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be opened ({error.strerror}). End the run that uses it."
        ) from None


class _Control:
    """Controls our SuperLink through Flower's own command line."""

    def __init__(self, scratch: Path, folder: Path, port: int) -> None:
        self.scratch, self.folder, self.port = scratch, folder, port
        authority = json.dumps(str(folder / keys.AUTHORITY), ensure_ascii=False)
        own = f'address = "{keys.LOOPBACK}:{port}"\nroot-certificates = {authority}\n'
        files = {f"source/{name}": text for name, text in _APP.items()}
        files["home/config.toml"] = f'[superlink]\ndefault = "own"\n[superlink.own]\n{own}'
        for name, text in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text, "utf-8")

    def await_link(self, link: subprocess.Popen[bytes]) -> None:
        """Wait until the SuperLink accepts connections."""
        deadline = time.monotonic() + START_SECONDS
        while link.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex((keys.LOOPBACK, self.port)):
                    return
            time.sleep(0.2)
        raise InputError(f"Flower's SuperLink did not start; see {self.folder / LOG}.")

    def register(self, hospital: str) -> int:
        """Register a hospital's public key, and return the id that Flower gives its node."""
        key = keys.public_key(self.folder, hospital)
        return int(self._flwr(f"register {key}", "supernode", "register", key)["node-id"])

    def submit(self) -> None:
        self._flwr("start the run", "run", self.scratch / "source")

    def _flwr(self, purpose: str, *words: object) -> dict[str, str]:
        """Run a `flwr` command, and return its JSON answer. An error says that `purpose` failed."""
        command = [sys.executable, "-c", "from flwr.cli.app import app; app()", *map(str, words)]
        done = subprocess.run(
            [*command, "own", "--format=json"],
            capture_output=True,
            text=True,
            env=environment(self.scratch),
            stdin=subprocess.DEVNULL,
        )
        try:
            answer = json.loads(done.stdout)
        except ValueError:
            answer = {"error-message": done.stdout + done.stderr}
        if not answer.get("success"):
            cause = " ".join(str(answer.get("error-message")).split())[-300:]
            raise InputError(f"Flower could not {purpose}: {cause}")
        return answer

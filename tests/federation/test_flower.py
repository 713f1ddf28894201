"""A real SuperLink and real nodes on loopback, also through the documented commands."""

import json
import multiprocessing
import re
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from builders import assert_same_scores
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import HEARTBEAT_CALL_TIMEOUT, SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.supercore import heartbeat
from flwr.supercore.fab import Fab

import secondsite
from secondsite import InputError
from secondsite.federation.flower import keys, superlink, supernode
from secondsite.federation.flower.app import INLINE_BYTES, installed_bundle
from secondsite.federation.flower.processes import free_port
from secondsite.federation.node import Node
from secondsite.federation.protocol import Payload

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/guides/consortium.md").read_text("utf-8")
SIMULATE, TRIAL, KEYS, NORTH, EAST, RUN = re.findall(r"^secondsite (.*)", PAGE, re.MULTILINE)
OTHER_VERSION = {"north": Payload('{"version": "another"}')}  # which a node answers without data
PROJECT = """
[project]
name = "{name}"
version = "1.0.0"

[tool.flwr.app]
publisher = "{publisher}"
components = {{ serverapp = "marker:app", clientapp = "marker:app" }}
"""


@pytest.fixture
def documented(cli, tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status, out, err = cli(*shlex.split(command))
        assert status == 0, err
        return out

    run(SIMULATE)
    return run


def test_a_consortium_gives_the_local_run(documented, tmp_path):
    port = free_port()
    documented(KEYS.replace("hub.example.org", keys.LOOPBACK).replace("9092", str(port)))
    with ExitStack() as stack:
        for command in (NORTH, EAST):
            node = subprocess.Popen([sys.executable, "-m", "secondsite", *shlex.split(command)])
            stack.callback(node.wait, 60)
            stack.callback(node.send_signal, signal.SIGINT)
        assert "Report: run/report.html" in documented(f"{RUN} --timeout 5")

    local = secondsite.train_twin("hospitals/north", external="hospitals/east", epochs=1)
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == local.file.to_bytes()
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert_same_scores(SimpleNamespace(metrics=metrics), local)
    at_coordinator = [*tmp_path.glob("run/**/*.*"), *tmp_path.glob("keys/*/*.jsonl")]
    for path in (tmp_path / "keys" / "coordinator" / "flower.log", *at_coordinator):
        assert not re.search(rb"simulated-(north|east)", path.read_bytes())


def test_the_trial(documented, tmp_path):
    assert "AUROC" in documented(f"{TRIAL} --timeout 5")
    assert (tmp_path / "trial" / "model.safetensors").exists()


@pytest.fixture
def serving(tmp_path):
    """Make the keys of a consortium of one hospital, and give a way to serve a run with them."""
    keys.make_keys(tmp_path, ["north"], keys.LOOPBACK, free_port())
    return lambda bundle=None: superlink.serving(
        tmp_path / keys.COORDINATOR, bundle or installed_bundle()
    )


@pytest.fixture
def join(serving, tmp_path, monkeypatch):
    """Have the hospital join from a thread. With `answer`, that function stands in for its node."""
    stop, joined = threading.Event(), []
    monkeypatch.setattr(supernode, "POLL_SECONDS", 0.2)

    def start(answer=None):
        if answer:
            monkeypatch.setattr(supernode, "node_process", lambda *_: nullcontext(answer))
        joined.append(pool.submit(supernode.join, Node(tmp_path, tmp_path / "north"), stop))

    with ThreadPoolExecutor(1) as pool:
        yield start
        stop.set()
    for node in joined:
        node.result()


@pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # in Flower's builder of bundles
def test_a_node_runs_no_other_bundle_and_leaves_no_process_when_killed(serving, tmp_path):
    def harmless(publisher, name):
        files = {"pyproject.toml": PROJECT.format(publisher=publisher, name=name)}
        files["marker.py"] = f"open({str(marker)!r}, 'w').close()"
        return Fab("", build_fab_from_files({n: text.encode() for n, text in files.items()})[0], {})

    marker = tmp_path / "marker"
    command = [sys.executable, "-m", "secondsite", "federate", "join", tmp_path / "north", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as node:
        try:
            with (
                serving(harmless("stranger", "marker")) as link,
                pytest.raises(InputError) as error,
            ):
                link.post(OTHER_VERSION, minutes=2)
            assert not marker.exists()
            assert "north refused this run's app" in str(error.value)
            # Under our app's name, the bundle passes for that of another version of secondsite.
            with serving(harmless("secondsite", "consortium")) as link:
                reply = link.post({"north": Payload("not even JSON")}, minutes=2)["north"]
            assert not marker.exists()
            assert json.loads(reply.text)["failure"] == "version"
        finally:
            node.kill()
        screen = node.communicate(timeout=60)[1]  # it stays open while any child process lives
    assert screen.count("Refused a run, because its app is not that of the secondsite") == 2


def test_one_process_answers_a_whole_run_and_is_named_if_it_dies(serving, join):
    def answering(link):
        assert json.loads(link.post(OTHER_VERSION, minutes=2)["north"].text)["failure"] == "version"
        (process,) = set(multiprocessing.active_children()) - others
        return process

    others = set(multiprocessing.active_children())
    join()
    with serving() as link:
        first = answering(link)
        assert answering(link) is first
    with serving() as link:
        second = answering(link)
        assert second is not first
        second.kill()
        with pytest.raises(InputError, match="north stopped before it answered"):
            link.post(OTHER_VERSION, minutes=2)


def test_small_and_large_payloads_go_both_ways_and_are_not_kept(serving, join):
    join(lambda payload: Payload(payload.text, payload.model[::-1]))
    with serving() as link:
        for size in (0, 1000, 1000, 2 * INLINE_BYTES + 1):
            content = np.random.default_rng(0).bytes(size)
            back = link.post({"north": Payload('"é"', content)}, minutes=2)
            assert back == {"north": Payload('"é"', content[::-1])}
        assert len(link.state.object_store) == link.state.num_message_ins() == 0


def test_heartbeats_go_on_during_an_answer(serving, join, monkeypatch):
    def after_three_heartbeats(payload):
        return payload if all(beats.acquire(timeout=30) for _ in range(3)) else Payload("none")

    beats = threading.Semaphore(0)
    monkeypatch.setattr(heartbeat, "HEARTBEAT_DEFAULT_INTERVAL", HEARTBEAT_CALL_TIMEOUT + 0.1)
    with serving() as link:
        monkeypatch.setattr(
            link.state, "acknowledge_node_heartbeat", lambda *_: beats.release() or True
        )
        join(after_three_heartbeats)
        assert link.post(OTHER_VERSION, minutes=2) == OTHER_VERSION


def test_a_silent_node_is_named(serving):
    with serving() as link:
        with pytest.raises(InputError, match="north has not joined"):
            link.post(OTHER_VERSION, minutes=0)
        link.state.activate_node(link.nodes["north"], heartbeat_interval=600)
        with pytest.raises(InputError, match="north gave no answer in 0 minutes"):
            link.post(OTHER_VERSION, minutes=0)


@pytest.mark.parametrize("foreign", [keys.KEY, keys.AUTHORITY])
def test_a_node_with_other_keys_is_turned_away(foreign, serving, tmp_path, monkeypatch):
    keys.make_keys(tmp_path / "other", ["north"], keys.LOOPBACK, free_port())
    shutil.copy(tmp_path / "other" / "north" / foreign, tmp_path / "north")
    monkeypatch.setattr(supernode, "node_process", lambda *_: nullcontext())
    limits = f"{SYSTEM_TIME_TOLERANCE} seconds ahead, or {TIMESTAMP_TOLERANCE // 60} minutes behind"
    with serving(), pytest.raises(InputError, match=f"Turned away.*clock is {limits}.*keys"):
        supernode.join(Node(tmp_path, tmp_path / "north"), threading.Event())


def test_the_port_serves_only_nodes_with_keys(serving, tmp_path):
    port = keys.read_keys(tmp_path / "north", coordinator=False).port
    trusted = ssl.create_default_context(cafile=tmp_path / "north" / keys.AUTHORITY)
    options = {"verify": trusted, "trust_env": False}
    options["headers"] = {"content-type": "application/protobuf"}
    with serving(), httpx.Client(base_url=f"https://{keys.LOOPBACK}:{port}", **options) as client:
        for path in ("control/register-node", "control/start-run", "runtime/pull-messages"):
            assert client.post(f"/v1/{path}").status_code == 403
        assert client.post("/v1/fleet/pull-messages").status_code == 401

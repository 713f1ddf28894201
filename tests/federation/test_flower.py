"""The commands of docs/consortium.md, with a real SuperLink and two SuperNodes on loopback."""

import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from builders import assert_same_scores

import secondsite
from secondsite.federation.flower import keys
from secondsite.federation.flower.processes import free_port, running

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs" / "consortium.md").read_text("utf-8")
SIMULATE, TRIAL, KEYS, NORTH, EAST, RUN = re.findall(r"^secondsite (.*)", PAGE, re.MULTILINE)


@pytest.fixture
def documented(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status, out, err = cli(*shlex.split(command))
        assert status == 0, err
        return out

    run(SIMULATE)
    return run


def test_a_consortium_gives_the_local_run_and_turns_a_stranger_away(documented, tmp_path, in_full):
    port = free_port()
    documented(KEYS.replace("hub.example.org", keys.LOOPBACK).replace("9092", str(port)))
    keys.make_keys(tmp_path / "other", ["stranger"], keys.LOOPBACK, port)
    flags = {"superlink": f"{keys.LOOPBACK}:{port}", "port": free_port()}
    flags["root-certificates"] = tmp_path / "keys" / "north" / keys.AUTHORITY
    flags["auth-supernode-private-key"] = tmp_path / "other" / "stranger" / keys.KEY
    with ExitStack() as stack:
        stranger = stack.enter_context(running("node", flags, tmp_path, tmp_path / "stranger.log"))
        for command in (NORTH, EAST):
            node = subprocess.Popen([sys.executable, "-m", "secondsite", *shlex.split(command)])
            stack.callback(node.wait, 60)
            stack.callback(node.send_signal, signal.SIGINT)
        assert "Report: run/report.html" in documented(f"{RUN} --timeout 5")
        assert stranger.poll()
    assert "Failed to initialize the connection" in (tmp_path / "stranger.log").read_text()

    local = secondsite.train_twin("hospitals/north", "local", external="hospitals/east", epochs=1)
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == local.model.read_bytes()
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert_same_scores(SimpleNamespace(metrics=metrics), local)
    at_coordinator = [*tmp_path.glob("run/**/*.*"), *tmp_path.glob("keys/*/*.jsonl")]
    for path in (tmp_path / "keys" / "coordinator" / "flower.log", *at_coordinator):
        assert not re.search(rb"simulated-(north|east)", path.read_bytes())


def test_the_trial(documented, tmp_path):
    assert "AUROC" in documented(f"{TRIAL} --timeout 5")
    assert (tmp_path / "trial" / "model.safetensors").exists()

import asyncio
import stat
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from starlette.responses import Response

from secondsite import InputError
from secondsite.federation.flower import keys, server, supernode
from secondsite.federation.flower.access import ControlAccess
from secondsite.federation.flower.ipc import AppConfig
from secondsite.federation.flower.processes import environment
from secondsite.federation.flower.records import from_records, to_records
from secondsite.federation.flower.trial import names_of
from secondsite.federation.node import Node
from secondsite.federation.protocol import Payload


def test_the_controls_are_for_this_machine_until_the_run_starts():
    gate = ControlAccess(Response())

    def status(client, path):
        sent = []

        async def send(message):
            sent.append(message)

        asyncio.run(
            gate({"type": "http", "path": f"/v1/{path}", "client": (client, 1)}, None, send)
        )
        return sent[0]["status"]

    assert status("elsewhere", "fleet/activate-node") == 503
    for path in ("control/register-node", "control/start-run", "runtime/pull-messages"):
        assert status("elsewhere", path) == 403
    assert status(keys.LOOPBACK, "control/register-node") == 200
    assert status(keys.LOOPBACK, "control/start-run") == 200
    assert status("elsewhere", "fleet/activate-node") == 200
    assert status(keys.LOOPBACK, "runtime/pull-messages") == 200
    assert status(keys.LOOPBACK, "control/start-run") == 403


def test_flower_s_telemetry_and_update_check_are_off(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    own = environment(tmp_path)
    assert (own["FLWR_TELEMETRY_ENABLED"], own["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
    assert own["FLWR_HOME"].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("present", "error", "message"),
    [
        ([], False, "north has not joined"),
        ([7], False, "north gave no answer in 0 minutes"),
        ([7], True, "north stopped before it answered"),
    ],
)
def test_a_silent_node_is_named(present, error, message, monkeypatch):
    monkeypatch.setattr(server, "Message", lambda *_, **__: None)
    failure = SimpleNamespace(
        metadata=SimpleNamespace(reply_to_message_id="m"), has_error=lambda: 1
    )
    grid = SimpleNamespace(
        get_node_ids=lambda: present,
        push_messages=lambda _: ["m"],
        pull_messages=lambda _: [failure] if error else [],
    )
    with pytest.raises(InputError, match=message):
        server.post(grid, AppConfig(None, {"north": 7}, 0), {"north": Payload("{}")})


def test_a_payload_survives_flower_s_records():
    for payload in (Payload("{}"), Payload('{"é": 1}', bytes(range(256)))):
        assert from_records(to_records(payload)) == payload


def test_keys_are_private_and_never_replaced(tmp_path):
    keys.make_keys(tmp_path, ["north"], "hub.example.org", 9092)
    assert stat.S_IMODE((tmp_path / "north" / keys.KEY).stat().st_mode) == 0o600
    assert keys.read_keys(tmp_path / "north", coordinator=False).hospitals == ()
    with pytest.raises(InputError, match="never replaced"):
        keys.make_keys(tmp_path, ["south"], "hub.example.org", 9092)
    with pytest.raises(InputError, match="not the coordinator's folder"):
        keys.read_keys(tmp_path / "north", coordinator=True)


@pytest.mark.parametrize(
    ("names", "host", "message"),
    [
        (["north", "North"], "hub", "cannot be called 'North'"),
        (["coordinator"], "hub", "cannot be called"),
        (["../north"], "hub", "cannot be called"),
        (["north"], "https://hub:9092", "no host name"),
    ],
)
def test_bad_names_write_nothing(names, host, message, tmp_path):
    with pytest.raises(InputError, match=message):
        keys.make_keys(tmp_path / "keys", names, host, 9092)
    assert not list(tmp_path.iterdir())


def test_a_trial_s_sites_get_names_of_their_own():
    paths = ["export.toml#north", "a/data.csv", "b/Data.csv", "eyes/labels.csv", "x#a:b"]
    assert names_of([*map(Path, paths)]) == ["north", "data 2", "Data 3", "eyes", "a_b"]


def test_a_node_that_is_turned_away_is_told_of_flower_s_limits_on_its_clock(tmp_path, monkeypatch):
    keys.make_keys(tmp_path / "keys", ["north"], keys.LOOPBACK, 9092)
    node = Node(tmp_path, tmp_path / "keys" / "north", False, "cpu")
    (node.folder / supernode.LOG).touch()
    ended = SimpleNamespace(poll=lambda: 1)
    monkeypatch.setattr(supernode, "running", lambda *_: nullcontext(ended))
    limits = f"{SYSTEM_TIME_TOLERANCE} seconds ahead, or {TIMESTAMP_TOLERANCE // 60} minutes behind"
    with pytest.raises(InputError, match=f"clock is {limits}.*keys"):
        supernode.join(node, threading.Event())

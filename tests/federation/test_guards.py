import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from secondsite import InputError
from secondsite.federation.flower import app, keys, superlink, supernode
from secondsite.federation.flower.app import from_records, to_records
from secondsite.federation.flower.processes import free_port
from secondsite.federation.flower.trial import names_of
from secondsite.federation.node import Node
from secondsite.federation.protocol import Payload


def test_flower_s_telemetry_is_off_and_its_settings_are_ignored():
    code = (
        "import os, secondsite.federation.flower.superlink, flwr.supercore.telemetry as t;"
        "print(t.FLWR_TELEMETRY_ENABLED, os.getenv('FLWR_DATABASE'))"
    )
    given = os.environ | {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_DATABASE": "state.db"}
    assert subprocess.check_output([sys.executable, "-c", code], env=given).split() == [
        b"0",
        b"None",
    ]


def test_the_bundle_is_the_same_on_windows(monkeypatch):
    here = app.installed_bundle()
    monkeypatch.setattr(sys, "platform", "win32")
    assert app.installed_bundle() == here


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


def test_a_damaged_key_is_named(tmp_path):
    keys.make_keys(tmp_path, ["north"], keys.LOOPBACK, free_port())
    for path in tmp_path.glob(f"*/{keys.KEY}"):
        path.write_text("damaged")
    with pytest.raises(InputError, match="north cannot be used"):
        supernode.join(Node(tmp_path, tmp_path / "north"), threading.Event())
    with (
        pytest.raises(InputError, match="coordinator cannot be used"),
        superlink.serving(tmp_path / keys.COORDINATOR, app.installed_bundle()),
    ):
        pass

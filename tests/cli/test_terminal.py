"""Ctrl-C, and terminals that lack characters."""

import io
import sys
import tomllib

import polars as pl
import pytest
from builders import write

from secondsite.cli import COMMANDS, main


@pytest.mark.parametrize(
    ("words", "rest", "resumes"),
    [
        ("train twin", "a --out o", True),
        ("train trees", "a --out o", True),
        ("crossvalidate", "trees a --out o", True),
        ("study", "a --out o", True),
        ("download", "a o", True),
        ("federate run", "a --out o", True),
        ("federate trial", "a --out o", True),
        ("federate keys", "o train --host h", False),
        ("predict", "train a --out o", False),
        ("demo", "", False),
    ],
)
def test_ctrl_c_says_that_a_command_resumes_only_if_it_does(words, rest, resumes, cli, monkeypatch):
    def interrupted(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr(".".join(COMMANDS[words].place), interrupted)
    message = "Interrupted. Run the same command again to resume.\n"
    assert cli(*words.split(), *rest.split()) == (130, "", message * resumes)


@pytest.fixture(params=["ascii", "cp1252"])
def terminal(request):
    """Run a command on strict streams, and give its exit status and the bytes of each stream."""

    def run(*arguments):
        streams = [io.TextIOWrapper(io.BytesIO(), request.param, write_through=True) for _ in "12"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdout", streams[0])
            patch.setattr(sys, "stderr", streams[1])
            with pytest.raises(SystemExit) as stop:
                main(list(map(str, arguments)))
        return stop.value.code, *(stream.buffer.getvalue() for stream in streams)

    return run


def test_a_table_keeps_its_columns_and_every_name_shows(terminal, tmp_path):
    table = pl.DataFrame({"label": [0, 1, 0, 0, 1] * 12, "risk": [0.1, 0.6, 0.7, 0.2] * 15})
    risks = write(tmp_path / "risks.csv", table.with_columns(site=pl.lit("北")))
    status, out, _ = terminal("validate", risks, "--out", tmp_path / "Ω", "--resamples", 100)
    assert status == 0
    assert rb"\u5317" in out
    assert rb"\u03a9" in out
    assert rb"\u2" not in out  # every dash and sign is spelled
    assert len({len(line) for line in out.splitlines() if line.startswith((b"|", b"+"))}) == 1


def test_an_error_and_the_help_show(terminal):
    assert terminal("train", "twin", "--help")[0] == 0
    status, _, err = terminal("inspect", "北.csv")
    assert status == 2
    assert rb"\u5317.csv" in err


def test_a_printed_site_toml_can_be_saved(terminal, tmp_path):
    table = write(
        tmp_path / "é北.csv",
        pl.DataFrame({"who": list("aabb"), "time": [1, 2, 1, 2], "x": [3, 4, 5, 7]}),
    )
    assert tomllib.loads(terminal("inspect", table)[1].decode())["data"].endswith("é北.csv")

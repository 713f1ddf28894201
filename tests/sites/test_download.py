import hashlib
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from builders import read_site

from secondsite import InputError
from secondsite.datasets import physionet2019

FILES = {f"p{n:06}.psv": f"HR|ICULOS|SepsisLabel\n{70 + n}|1|0\n".encode() for n in (1, 2, 5, 7, 9)}
WANTED = physionet2019.TrainingSet("setA", 5, hashlib.sha256(b"".join(FILES.values())).hexdigest())


class Publisher(BaseHTTPRequestHandler):
    """A web folder under /web/, and a bucket that lists two files a page."""

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        name, names = url.path.rpartition("/")[2], list(FILES)
        server.requests[name] += 1
        if url.path.startswith(server.dead) and server.requests.total() > server.dies_after:
            server.unanswered.append(self.path)
            return None
        if url.query:
            start = int(parse_qs(url.query).get("continuation-token", [0])[0])
            body = "".join(
                f"<Key>setA/{n}</Key>" for n in names[: server.bucket][start : start + 2]
            )
            body += f"<NextContinuationToken>{start + 2}</NextContinuationToken>" * (start < 3)
            return self.reply(body.encode())
        if not name:
            return self.reply(
                "".join(f'<a href="{n}">{n}</a>' for n in names[: server.web]).encode()
            )
        fault = server.faults[name].pop() if server.faults.get(name) else None
        if fault == "error":
            return self.send_error(503)
        if fault == "cut":
            return self.reply(FILES[name][:-1], promised=len(FILES[name]))
        return self.reply({"login": b"<p>\n<p>", "short": FILES[name][:-4]}.get(fault, FILES[name]))

    def reply(self, body, promised=None):
        self.send_response(200)
        self.send_header("Content-Length", str(promised or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests, server.faults, server.web, server.bucket = Counter(), {}, 5, 5
        server.dead, server.dies_after, server.unanswered = (), 0, []
        root = f"http://127.0.0.1:{server.server_port}"
        server.source = physionet2019.Servers(f"{root}/web/", f"{root}/bucket/", "")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(physionet2019, "PAUSE_SECONDS", 0)
        monkeypatch.setattr(physionet2019, "SOURCE", server.source)
        monkeypatch.setattr(physionet2019, "SETS", (WANTED,))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_command_gives_a_site_and_fetches_nothing_twice(server, cli, tmp_path):
    assert cli("download", "physionet2019", tmp_path) == (0, f"{tmp_path / 'setA'}\n", "")
    assert content(tmp_path / "setA") == FILES
    assert len(read_site(tmp_path / "setA").data) == 5
    server.requests.clear()
    assert cli("download", "physionet2019", tmp_path)[0] == 0
    assert not server.requests


def test_the_mirror_completes_a_cut_listing(server, tmp_path):
    server.web = 2
    assert content(physionet2019.download_set(server.source, WANTED, tmp_path)) == FILES


@pytest.mark.parametrize("dies_after", [0, 1, 3])
def test_a_dead_publisher_is_asked_once_in_the_whole_download(
    dies_after, server, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(physionet2019, "CONNECTIONS", 1)
    monkeypatch.setattr(physionet2019, "SETS", (WANTED, replace(WANTED, name="setB")))
    server.dead, server.dies_after = "/web/", dies_after
    assert cli("download", "physionet2019", tmp_path)[0] == 0
    assert content(tmp_path / "setA") == content(tmp_path / "setB") == FILES
    assert len(server.unanswered) == 1


def test_one_fault_of_the_publisher_does_not_switch_to_a_dead_mirror(server, tmp_path):
    server.dead, server.faults["p000001.psv"] = "/bucket/", ["error"]
    assert content(physionet2019.download_set(server.source, WANTED, tmp_path)) == FILES
    assert len(server.unanswered) == 1


def test_a_wrong_count_is_an_error(server, tmp_path):
    server.web, server.bucket = 2, 4
    with pytest.raises(InputError, match="4 files of setA where 5"):
        physionet2019.download_set(server.source, WANTED, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["cut", "short", "error", "login"])
def test_a_broken_transfer_is_tried_again(fault, server, tmp_path):
    server.faults["p000005.psv"] = [fault] * 2
    assert content(physionet2019.download_set(server.source, WANTED, tmp_path)) == FILES


def test_a_failed_download_is_no_site_and_resumes(server, tmp_path):
    server.faults["p000009.psv"] = ["cut"] * physionet2019.ATTEMPTS
    with pytest.raises(InputError, match=r"p000009\.psv.*again"):
        physionet2019.download_set(server.source, WANTED, tmp_path)
    assert not (tmp_path / "setA").exists()
    server.requests.clear()
    assert content(physionet2019.download_set(server.source, WANTED, tmp_path)) == FILES
    assert set(server.requests) == {"", "p000009.psv"}


def test_a_wrong_hash_is_a_warning(server, tmp_path, caplog):
    folder = physionet2019.download_set(server.source, replace(WANTED, sha256="0" * 64), tmp_path)
    assert content(folder) == FILES
    assert WANTED.sha256 in caplog.text

import hashlib
import threading
import zipfile
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from builders import read_site, write

from secondsite import InputError
from secondsite.datasets import physionet2019

FILES = {f"p{n:06}.psv": f"HR|ICULOS|SepsisLabel\n{70 + n}|1|0\n".encode() for n in (1, 2, 5, 7, 9)}
SHA256 = hashlib.sha256(b"".join(FILES.values())).hexdigest()
WANTED = physionet2019.TrainingSet("setA", range(1, 10), 5, SHA256)


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path.rpartition("/")[2], self.server
        server.requests[name] += 1
        fault = server.faults[name].pop() if server.faults.get(name) else None
        if name not in FILES or fault == "absent":
            return self.send_error(404)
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
        server.requests, server.faults = Counter(), {}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(physionet2019, "PAUSE_SECONDS", 0)
        monkeypatch.setattr(physionet2019, "SOURCE", f"http://127.0.0.1:{server.server_port}/")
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


def test_a_file_that_the_publisher_lacks_is_an_error_and_is_asked_for_again(server, tmp_path):
    server.faults["p000005.psv"] = ["absent"]
    with pytest.raises(InputError, match="lacks some of the 5 files"):
        physionet2019.download_set(WANTED, tmp_path)
    assert not (tmp_path / "setA").exists()
    assert content(physionet2019.download_set(WANTED, tmp_path)) == FILES


def test_a_stray_file_is_an_error(server, tmp_path):
    write(tmp_path / "setA" / "p999999.psv", FILES["p000001.psv"])
    with pytest.raises(InputError, match="6 files where 5"):
        physionet2019.download_set(WANTED, tmp_path)


def test_the_numbers_that_are_asked_for_span_the_real_stays(real_data):
    for wanted, name in zip(physionet2019.SETS, ("A.zip", "B-even.zip"), strict=True):
        with zipfile.ZipFile(real_data / "physionet2019" / name) as archive:
            numbers = [int(file[-10:-4]) for file in archive.namelist() if file.endswith(".psv")]
        assert set(numbers) <= set(wanted.numbers)
        assert max(numbers) == wanted.numbers[-1]


@pytest.mark.parametrize("fault", ["cut", "short", "error", "login"])
def test_a_broken_transfer_is_tried_again(fault, server, tmp_path):
    server.faults["p000005.psv"] = [fault] * 2
    assert content(physionet2019.download_set(WANTED, tmp_path)) == FILES


def test_a_failed_download_is_no_site_and_resumes(server, tmp_path):
    server.faults["p000009.psv"] = ["cut"] * physionet2019.ATTEMPTS
    with pytest.raises(InputError, match=r"p000009\.psv.*again"):
        physionet2019.download_set(WANTED, tmp_path)
    assert not (tmp_path / "setA").exists()
    server.requests.clear()
    assert content(physionet2019.download_set(WANTED, tmp_path)) == FILES
    assert set(server.requests) == {f"p{n:06}.psv" for n in (3, 4, 6, 8, 9)}


def test_a_wrong_hash_is_a_warning(server, tmp_path, caplog):
    folder = physionet2019.download_set(replace(WANTED, sha256="0" * 64), tmp_path)
    assert content(folder) == FILES
    assert WANTED.sha256 in caplog.text

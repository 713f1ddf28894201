"""Which broken transfers our download recovers from, against urllib3's own `Retry`.

The tests' server, on loopback, answers twice with a fault and then with the right file.
"""

import os
import threading
from collections import Counter
from http.server import ThreadingHTTPServer

import common  # noqa: F401  (it puts the tests on the path)
import urllib3
from sites.test_download import FILES, Publisher

from secondsite.datasets.physionet2019 import ATTEMPTS, fetch_stay

NAME = "p000005.psv"
FAULTS = {
    "error": "status 503",
    "cut": "a dropped connection",
    "short": "a cut file with a matching length",
    "login": "a login page with status 200",
}


def with_ours(root):
    return fetch_stay(root + NAME)


def with_urllib3(root):
    retries = urllib3.Retry(ATTEMPTS - 1, status_forcelist=[503])
    return urllib3.request("GET", root + NAME, retries=retries).data


os.environ["no_proxy"] = "127.0.0.1"
with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
    server.requests, root = Counter(), f"http://127.0.0.1:{server.server_port}/"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, get in {"ours": with_ours, "urllib3": with_urllib3}.items():
        for fault, words in FAULTS.items():
            server.faults = {NAME: [fault] * 2}
            print(f"{name}, {words}: the {'right' if get(root) == FILES[NAME] else 'WRONG'} bytes")
    server.shutdown()

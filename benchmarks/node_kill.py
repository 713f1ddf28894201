"""Kill the second hospital of a real consortium during its visit, let it join again, give the same
command again, and compare the model with a local run's."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import secondsite
from secondsite.federation.flower import keys
from secondsite.federation.flower.processes import free_port

folder = Path(tempfile.mkdtemp())
north, south, _ = secondsite.simulate(folder, stays=600).sites
keys.make_keys(folder / "keys", ["north", "south"], keys.LOOPBACK, free_port())


def start(*words):
    command = [sys.executable, "-m", "secondsite", "federate", *map(str, words)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, process_group=0
    )


def join(site, stack):
    node = start("join", folder / "keys" / site.name, site)
    stack.callback(node.wait, 60)
    stack.callback(node.send_signal, signal.SIGINT)
    return node


def run():
    options = "--epochs", 6, "--resamples", 0, "--timeout", 10, "--out", folder / "run"
    return start("run", folder / "keys" / keys.COORDINATOR, *options)


with ExitStack() as stack:
    join(north, stack)
    victim, first = join(south, stack), run()
    next(line for line in victim.stderr if "Asked to visit" in line)
    os.killpg(victim.pid, signal.SIGKILL)
    killed, said = time.monotonic(), first.communicate()[1]
    print(f"{time.monotonic() - killed:.0f} s after the kill, status {first.returncode}:\n{said}")
    join(south, stack)
    said = (second := run()).communicate()[1]
    print(f"The same command again, status {second.returncode}:\n{said}")

local = secondsite.train_twin([north, south], folder / "local", epochs=6, resamples=0)
same = local.model.read_bytes() == (folder / "run" / "model.safetensors").read_bytes()
print(f"The same model file as a local run's: {same}. The runs are in {folder}")

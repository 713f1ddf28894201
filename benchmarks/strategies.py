"""The relay against FedAvg, on simulated hospitals: north and south train, and east is unseen.

The coordinator and its nodes are the real ones. Their transport is a function call.
"""

import os
import sys
import tempfile
from pathlib import Path

import secondsite
from secondsite.federation.coordinator import ROUNDS, Job, coordinate
from secondsite.federation.flower.processes import QUIET
from secondsite.federation.node import Node
from secondsite.learners.options import TwinOptions

os.environ |= QUIET
from secondsite.federation.flower.superlink import fedavg

folder = Path(tempfile.mkdtemp())
nodes = {site.name: Node(site, site) for site in secondsite.simulate(folder).sites}


def transport(payloads):
    return {name: nodes[name].answer(payload) for name, payload in payloads.items()}


for seed in map(int, sys.argv[1:] or [0]):
    for strategy, rounds in ROUNDS.items():
        out, options = folder / f"{strategy}-{seed}", TwinOptions(rounds=rounds, seed=seed)
        job = Job(("north", "south"), ("east",), out, options, strategy=strategy)
        metrics = coordinate(job, transport, fedavg).metrics
        east, traffic = metrics["sites"]["east"], metrics["settings"]
        print(
            f"seed {seed}, {strategy}: {rounds} round(s), {traffic['messages']} messages, "
            f"{traffic['bytes_sent'] / 1e6:.1f} MB;",
            *(f"{k} {east[k]['value']:.3f} ({east[k]['lower']:.3f} to {east[k]['upper']:.3f});"
              for k in ("auroc", "observed_expected", "slope")),
            flush=True,
        )  # fmt: skip

"""A coordinator and its nodes, with a function call in place of the network."""

import json

from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.node import Node
from secondsite.learners.options import options_of


class Consortium:
    """`said` keeps each message: the hospital, the request, and the reply."""

    def __init__(self, sites, folder):
        self.nodes, self.said, self.out = {}, [], folder / "run"
        for name, site in sites.items():
            (folder / "nodes" / name).mkdir(parents=True)
            self.nodes[name] = Node(site, folder / "nodes" / name, device="cpu")

    def __call__(self, payloads):
        back = {name: self.nodes[name].answer(payload) for name, payload in payloads.items()}
        self.said += [(name, payloads[name], back[name]) for name in payloads]
        return back

    def run(self, kind="regression", names=None, **more):
        more = {"external": (), "out": self.out, "resamples": 0, "force": True} | more
        job = Job(tuple(names or self.nodes), options=options_of(kind), **more)
        return coordinate(job, self, None)

    def methods(self, name):
        """The method of each sum that a hospital was asked for."""
        asked = (json.loads(sent.text) for who, sent, _ in self.said if who == name)
        return [request["method"] for request in asked if request["step"] == "sum"]

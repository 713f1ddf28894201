"""Ask hospitals, and accept only sound replies."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from secondsite.errors import InputError
from secondsite.federation.protocol import Failure, Payload, Reply, Request, packed, unpacked
from secondsite.models.base import stored_model
from secondsite.notices import status
from secondsite.storage.model_file import IMAGES, TWIN, ModelFile, read_model_file
from secondsite.version import __version__

# A parcel for each hospital, and one from each. It raises `InputError` for one that is silent.
Transport = Callable[[Mapping[str, Payload]], Mapping[str, Payload]]

CARRY_ON = "The same command then carries on from the last hand-over."
_FAILURES: dict[Failure, str] = {
    "version": f"runs another version of secondsite. It needs {__version__}.",
    "validation-only": "has joined for validation only. Name it with --external.",
    "input": f"could not use its data, or the options. Its own log says why. {CARRY_ON}",
    "fault": f"met a fault. Its own log has the details. {CARRY_ON}",
}


@dataclass
class ExchangeLog:
    """What the hospitals have said so far."""

    digests: dict[str, list[str]] = field(default_factory=dict)  # of a training site, and its test
    notices: dict[str, int] = field(default_factory=dict)  # the most in one reply
    messages: int = 0
    sent_bytes: int = 0  # both ways


@dataclass
class Exchange:
    post: Transport
    ledger: ExchangeLog

    def ask(
        self, requests: list[Request], model: ModelFile | None
    ) -> list[tuple[Reply, ModelFile | None]]:
        """All at once. The replies are in the same order."""
        content = model.to_bytes() if model else b""
        sent = {request.site: packed(request, content) for request in requests}
        status(f"Asking {', '.join(f'{r.site} to {r.step}' for r in requests)}.")
        back = self.post(sent)
        self.ledger.messages += 2 * len(sent)
        self.ledger.sent_bytes += sum(map(len, (*sent.values(), *back.values())))
        return [self._checked(request, back[request.site]) for request in requests]

    def _checked(self, request: Request, parcel: Payload) -> tuple[Reply, ModelFile | None]:
        name, scores = request.site, request.step in ("test", "validate")
        try:
            reply = unpacked(Reply, parcel)
        except ValueError:
            raise _unsound(name, "a damaged reply") from None
        if reply.failure:
            raise InputError(f"{name} {_FAILURES[reply.failure]}")
        if scores != bool(reply.findings):
            raise _unsound(name, "a damaged reply")
        both = [reply.digest, reply.test_digest]
        if request.step != "validate" and self.ledger.digests.setdefault(name, both) != both:
            raise InputError(
                f"The data of {name} has changed during the run. Restore it, or delete the run's "
                "folder unfinished/ to start afresh."
            )
        self.ledger.notices[name] = max(self.ledger.notices.get(name, 0), reply.notices)
        return reply, None if scores else _sound_model(name, parcel.model, request.images)


def _sound_model(name: str, content: bytes, images: bool) -> ModelFile:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.safetensors")).write_bytes(content)
        try:
            file = read_model_file(path)
            if finite := file.is_finite():
                stored_model(path, file, torch.device("cpu"))
        except InputError:
            raise _unsound(name, "a damaged model") from None
    if not finite:
        raise _unsound(name, "a model that is not finite")
    if file.kind != (IMAGES if images else TWIN):
        raise _unsound(name, "another kind of model")
    return file


def _unsound(name: str, what: str) -> InputError:
    return InputError(f"{name} returned {what}, which was set aside. Have it checked. {CARRY_ON}")

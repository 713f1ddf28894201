"""Send requests to hospitals, and accept only sound replies."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, cast

import numpy as np

from secondsite.disclosure import Limits
from secondsite.errors import InputError, listed
from secondsite.federation.masks import WORD, unmasked
from secondsite.federation.protocol import (
    Failure,
    Hello,
    Payload,
    Reply,
    Request,
    model_class,
    packed,
    question,
    reply_type,
    unpacked,
)
from secondsite.learners.base import Trainable
from secondsite.learners.registry import from_file
from secondsite.learners.sums import Totals
from secondsite.notices import status
from secondsite.storage.model_file import ModelFile, parse_model_file

# It sends each hospital its payload and returns theirs, or raises `InputError` if one is silent.
Transport = Callable[[Mapping[str, Payload]], Mapping[str, Payload]]

CARRY_ON = "The same command then carries on from the last checkpoint."
_FAILURES: dict[Failure, str] = {
    "version": "runs another version of secondsite. It needs the coordinator's commit or wheel.",
    "validation-only": "has joined for validation only. Name it with --external.",
    "small": "is too small to hide its rows in sums that can be told apart, as they can with "
    "--from or with under three hospitals. Its own log says why. Train a new model at three "
    "hospitals or more, or name it with --external.",
    "limits": "has higher limits on what may be released than it was asked to keep.",
    "partners": "has added its sums to those of other hospitals before, and the difference of the "
    "two totals would give away the sums of a hospital that is in only one. Name the same "
    "hospitals as then. Its own log says how it can allow others.",
    "changed": "has other data than in its last sums, and the difference could give a patient "
    "away. Its own log says how it can allow that.",
    "restarted": f"has started again, and so has lost its masks. {CARRY_ON}",
    "input": f"could not use its data, or the options. Its own log says why. {CARRY_ON}",
    "fault": f"stopped with an internal error. Its own log has the details. {CARRY_ON}",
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
    """The coordinator's side of the messages."""

    transport: Transport
    log: ExchangeLog

    def ask(
        self, requests: list[Request], model: ModelFile | None
    ) -> list[tuple[Reply, ModelFile | None]]:
        """Send the requests at once, each with the model. Return the replies in the same order."""
        status(f"Asking {listed(f'{r.site} to {r.words}' for r in requests)}.")
        found = []
        for request, (reply, content) in zip(
            requests, self._send(requests, model.to_bytes() if model else b""), strict=True
        ):
            name, scores = request.site, request.step in ("test", "validate")
            if (scores, request.step in ("fit", "close")) != (
                bool(reply.findings),
                bool(reply.hello),
            ):
                raise unsound(name, "a damaged reply")
            both = [reply.digest, reply.test_digest]
            if request.step != "validate" and self.log.digests.setdefault(name, both) != both:
                raise InputError(
                    f"The data of {name} has changed during the run. Restore it, or delete the "
                    "run's folder unfinished/ to start afresh."
                )
            kind = model_class(request)
            found.append(
                (reply, None if scores or reply.hello else _sound_model(name, content, kind))
            )
        return found

    def begin_totals(self, requests: list[Request], model: Trainable) -> tuple[Totals, list[Hello]]:
        """Have the hospitals agree on new masks, and give the model the strictest of their limits.

        If one of them later drops out, the masks no longer cancel. Nothing is asked of the others
        then, and the next attempt begins here again.
        """
        hellos = [cast(Hello, reply.hello) for reply, _ in self.ask(requests, model.to_file())]
        limits = model.card.limits = Limits.strictest(hello.limits for hello in hellos)
        keys = {r.site: hello.public_key for r, hello in zip(requests, hellos, strict=True)}
        self._send([replace(r, step="agree", keys=keys, limits=limits) for r in requests], b"")
        numbers = count()

        def totals(method: Callable[..., np.ndarray], /, *args: Any, **named: Any) -> np.ndarray:
            asked = [replace(r, step="sum", method=method.__qualname__) for r in requests]
            replies = self._send(asked, question(next(numbers), method, *args, **named))
            shape = Counter(reply.shape for reply, _ in replies).most_common(1)[0][0] or ()
            for request, (reply, sums) in zip(requests, replies, strict=True):
                if reply.shape != shape or len(sums) != 2 * WORD.itemsize * math.prod(shape):
                    raise unsound(request.site, "damaged sums")
            return unmasked(sums for _, sums in replies).reshape(shape)

        return totals, hellos

    def _send(self, requests: list[Request], content: bytes) -> list[tuple[Reply, bytes]]:
        sent = {request.site: packed(request, content) for request in requests}
        back, kind = self.transport(sent), reply_type(model_class(requests[0]))
        self.log.messages += 2 * len(sent)
        self.log.sent_bytes += sum(map(len, (*sent.values(), *back.values())))
        replies = []
        for name in sent:
            try:
                reply = unpacked(kind, back[name])
            except ValueError:
                raise unsound(name, "a damaged reply") from None
            if reply.failure:
                raise InputError(f"{name} {_FAILURES[reply.failure]}")
            self.log.notices[name] = max(self.log.notices.get(name, 0), reply.notices)
            replies.append((reply, back[name].model))
        return replies


def _sound_model(name: str, content: bytes, kind: type[Trainable]) -> ModelFile:
    """Return the model file that a hospital has sent, once it is known to load."""
    try:
        file = parse_model_file(content, name)
    except InputError:
        raise unsound(name, "a damaged model") from None
    if not file.is_finite():
        raise unsound(name, "a model that is not finite")
    if file.kind != kind.kind:
        raise unsound(name, "another kind of model")
    try:
        from_file(kind, file, name, "cpu")
    except InputError:
        raise unsound(name, "a damaged model") from None
    return file


def unsound(name: str, what: str) -> InputError:
    return InputError(f"{name} returned {what}, which was set aside. Have it checked. {CARRY_ON}")

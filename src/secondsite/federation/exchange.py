"""Send requests to hospitals, and accept only sound replies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from secondsite.errors import InputError
from secondsite.federation.protocol import (
    Failure,
    Payload,
    Reply,
    Request,
    packed,
    reply_type,
    unpacked,
)
from secondsite.models.base import Trainable
from secondsite.models.registry import from_file, trainable_class
from secondsite.notices import status
from secondsite.storage.model_file import ModelFile, parse_model_file

# It sends each hospital its payload and returns theirs, or raises `InputError` if one is silent.
Transport = Callable[[Mapping[str, Payload]], Mapping[str, Payload]]

CARRY_ON = "The same command then carries on from the last checkpoint."
_FAILURES: dict[Failure, str] = {
    "version": "runs another version of secondsite. It needs the coordinator's commit or wheel.",
    "validation-only": "has joined for validation only. Name it with --external.",
    "small": "is too small to hide its rows in this model, which needs three training patients "
    "for each coefficient. List fewer predictors, or name it with --external.",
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
        content = model.to_bytes() if model else b""
        sent = {request.site: packed(request, content) for request in requests}
        status(f"Asking {', '.join(f'{r.site} to {r.step}' for r in requests)}.")
        back = self.transport(sent)
        self.log.messages += 2 * len(sent)
        self.log.sent_bytes += sum(map(len, (*sent.values(), *back.values())))
        return [self._checked(request, back[request.site]) for request in requests]

    def _checked(self, request: Request, payload: Payload) -> tuple[Reply, ModelFile | None]:
        name, scores = request.site, request.step in ("test", "validate")
        kind = trainable_class(request.kind)
        try:
            reply = unpacked(reply_type(kind), payload)
        except ValueError:
            raise unsound(name, "a damaged reply") from None
        if reply.failure:
            raise InputError(f"{name} {_FAILURES[reply.failure]}")
        if scores != bool(reply.findings) or (request.step == "sum") != bool(reply.sums):
            raise unsound(name, "a damaged reply")
        both = [reply.digest, reply.test_digest]
        if request.step != "validate" and self.log.digests.setdefault(name, both) != both:
            raise InputError(
                f"The data of {name} has changed during the run. Restore it, or delete the run's "
                "folder unfinished/ to start afresh."
            )
        self.log.notices[name] = max(self.log.notices.get(name, 0), reply.notices)
        return reply, None if scores or reply.sums else _sound_model(name, payload.model, kind)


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

"""All that a coordinator and a hospital say to each other: some JSON, and perhaps some bytes.

`Exchange` sends the coordinator's requests, and accepts only sound replies.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from functools import cache
from inspect import signature
from itertools import count
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

import numpy as np
from pydantic import ConfigDict, Field, create_model, validate_call

from secondsite.disclosure import Limits, MinCellCount
from secondsite.errors import InputError, listed
from secondsite.federation.masks import masked_size, total_of
from secondsite.learners.base import Trainable
from secondsite.learners.card import SeenSite
from secondsite.learners.options import options_of
from secondsite.learners.registry import from_file
from secondsite.metrics.site import SiteEvidence
from secondsite.metrics.sums import SUMMED, Totals
from secondsite.metrics.validation import Role
from secondsite.notices import status
from secondsite.report.models import evidence_type
from secondsite.sites.records.levels import with_parts
from secondsite.storage.model_file import ModelFile, parse_model_file
from secondsite.version import __version__

T = TypeVar("T")
_WITH_ARRAYS = ConfigDict(arbitrary_types_allowed=True)
VERSION = f"{__version__}, protocol 9"  # a node answers only requests of its own version

Action = Literal[
    "create", "visit", "prepare", "finish", "calibrate",
    "fit", "close", "agree", "sum", "test", "validate",
]  # fmt: skip
_WORDS = {"create": "create a model", "fit": "add to the fit", "close": "add to the calibration"}
Failure = Literal[
    "version",
    "validation-only",
    "small",
    "limits",
    "partners",
    "changed",
    "restarted",
    "input",
    "fault",
]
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


@dataclass(frozen=True)
class Payload:
    """One message as it is sent: JSON, and any model file, arguments or masked sums."""

    text: str
    model: bytes = b""

    def __len__(self) -> int:
        return len(self.text.encode()) + len(self.model)


@dataclass(frozen=True)
class Request:
    """What the coordinator asks of one hospital.

    `create` makes an untrained model, and `visit` trains one there. Around FedAvg, `prepare` takes
    on the site's variables and `finish` renews what averaging outdated. `calibrate` does so at a
    hospital that trains alone. `test` scores the site's internal test, and `validate` all of it.

    `fit` and `close` begin a series of totals, for the fit or for the calibration. `agree` then
    gives each hospital everyone's keys, and each `sum` asks for the masked result of one method.
    """

    step: Action
    site: str  # the name under which it is to appear
    kind: str  # of model
    settings: dict[str, Any]  # of its learner
    final: bool = False  # whether this is the model's last visit to the site
    resamples: int = 0
    by: tuple[str, ...] = ()
    averaged: bool = False  # whether FedAvg will average what this visit gives
    keys: dict[str, str] = field(default_factory=dict)  # each hospital's public key, by its name
    limits: Limits = Limits()  # noqa: RUF009
    method: str = ""  # whose results are summed; its arguments are the payload's bytes
    version: str = VERSION

    @property
    def words(self) -> str:
        """What the hospital is asked to do, for a person to read."""
        return _WORDS.get(self.step, self.step)


@dataclass(frozen=True)
class Hello:
    """How a hospital begins a series of totals."""

    public_key: str
    limits: Limits
    site: SeenSite
    training_digest: str


@dataclass(frozen=True)
class SiteReport(Generic[T]):
    """The scores at one hospital, with the errors of the model's forecasts if it makes any."""

    simulated: bool
    evidence: SiteEvidence
    forecast_errors: T
    min_cell_count: MinCellCount  # under which the hospital has hidden counts
    role: Role = "external"


@dataclass(frozen=True)
class Reply(Generic[T]):
    """A hospital's answer. It has no text of an error or a notice, which could quote the data."""

    failure: Failure | None = None
    digest: str = ""  # of the whole site
    test_digest: str = ""  # of the part that it scores, which another split would change
    patients: int = 0  # in the training part, for FedAvg
    notices: int = 0  # how many there were
    findings: SiteReport[T] | None = None
    hello: Hello | None = None
    shape: tuple[Annotated[int, Field(ge=0)], ...] | None = None  # of the masked sums


def model_class(request: Request) -> type[Trainable]:
    return options_of(request.kind).model_class()


def reply_type(kind: type[Trainable]) -> Any:
    """Return the type of a reply about this kind of model, whose own evidence it may hold."""
    return Reply[evidence_type(kind)]  # type: ignore[misc]


def packed(content: Any, model: bytes = b"") -> Payload:
    """Return a request or a reply as a payload."""
    return Payload(json.dumps(asdict(content), default=_plain), model)


def unpacked(kind: type[T], payload: Payload) -> T:
    """Return the payload's JSON as a `kind`. Raises `ValueError` if it is anything else."""
    try:
        return _form(cast(Any, kind))(content=json.loads(payload.text, object_hook=_array)).content
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


@cache
def _form(kind: Any) -> Any:
    return create_model("Form", __config__=_WITH_ARRAYS, content=(kind, ...))


def question(number: int, method: Callable[..., np.ndarray], *args: Any, **named: Any) -> bytes:
    """Write a method's arguments. The `number` sets apart two questions that are the same."""
    _, *arguments = signature(method).bind(None, *args, **named).arguments.items()
    asked = [number, method.__qualname__, with_parts(dict(arguments))]
    return json.dumps(asked, default=_plain).encode()


def answer_question(method: str, asked: bytes, contributors: Sequence[object]) -> np.ndarray:
    """Call a method that is marked as `summed`, on the contributor that has it."""
    _, name, arguments = json.loads(asked, object_hook=_array)
    if name != method:
        raise ValueError("the arguments are those of another method")
    kind = name.partition(".")[0]
    (contributor,) = (c for c in contributors if kind in (k.__name__ for k in type(c).__mro__))
    return _checking(name)(contributor, **arguments)


@cache
def _checking(name: str) -> Callable[..., np.ndarray]:
    return validate_call(config=_WITH_ARRAYS)(SUMMED[name])


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return with_parts(asdict(value))
    return {"[array]": value.tolist()} if isinstance(value, np.ndarray) else value.item()


def _array(found: dict[str, Any]) -> Any:
    return np.array(found["[array]"], float) if "[array]" in found else found


# It sends each hospital its payload and returns theirs, or raises `InputError` if one is silent.
Transport = Callable[[Mapping[str, Payload]], Mapping[str, Payload]]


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
            begins = request.step in ("fit", "close")
            if scores != bool(reply.findings) or begins != bool(reply.hello):
                raise unsound(name, "a damaged reply")
            both = [reply.digest, reply.test_digest]
            if request.step != "validate" and self.log.digests.setdefault(name, both) != both:
                raise InputError(
                    f"The data of {name} has changed during the run. Restore it, or delete the "
                    "run's folder unfinished/ to start afresh."
                )
            file = None if scores or begins else _sound_model(name, content, model_class(request))
            found.append((reply, file))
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
                if reply.shape != shape or len(sums) != masked_size(shape):
                    raise unsound(request.site, "damaged sums")
            return total_of(sums for _, sums in replies).reshape(shape)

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

"""All that a coordinator and a hospital say to each other: some JSON, and perhaps some bytes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from inspect import signature
from typing import Annotated, Any, Generic, Literal, TypeVar, cast

import numpy as np
from pydantic import ConfigDict, Field, create_model, validate_call

from secondsite.disclosure import Limits, MinCellCount
from secondsite.learners.base import Trainable
from secondsite.learners.card import SeenSite
from secondsite.learners.options import options_of
from secondsite.learners.sums import SUMMED
from secondsite.metrics.site import SiteEvidence
from secondsite.report.models import evidence_type
from secondsite.version import __version__

T = TypeVar("T")
_WITH_ARRAYS = ConfigDict(arbitrary_types_allowed=True)
VERSION = f"{__version__}, protocol 5"  # a node answers only requests of its own version

Action = Literal[
    "create", "visit", "prepare", "finish", "calibrate",
    "fit", "close", "agree", "sum", "test", "validate",
]  # fmt: skip
_WORDS = {"create": "create a model", "fit": "add to the fit", "close": "add to the closing tour"}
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

    `fit` and `close` begin a series of totals, for the fit or for the closing tour. `agree` then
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
    """The scores at one hospital. `own` is what the model's `evaluate` gave."""

    simulated: bool
    evidence: SiteEvidence
    own: T
    min_cell_count: MinCellCount  # under which the hospital has hidden counts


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
        return vars(_form(cast(Any, kind))(content=json.loads(payload.text, object_hook=_array)))[
            "content"
        ]
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


@cache
def _form(kind: Any) -> Any:
    return create_model("Form", __config__=_WITH_ARRAYS, content=(kind, ...))


def question(number: int, method: Callable[..., np.ndarray], *args: Any, **named: Any) -> bytes:
    """Write a method's arguments. The `number` sets apart two questions that are the same."""
    _, *arguments = signature(method).bind(None, *args, **named).arguments.items()
    return json.dumps([number, method.__qualname__, dict(arguments)], default=_plain).encode()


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
        return asdict(value)
    return {"[array]": value.tolist()} if isinstance(value, np.ndarray) else value.item()


def _array(found: dict[str, Any]) -> Any:
    return np.array(found["[array]"], float) if "[array]" in found else found

"""All that a coordinator and a hospital say to each other: some JSON, and at most a model file."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, create_model

from secondsite.disclosure import MinCellCount
from secondsite.evidence.site import SiteEvidence
from secondsite.models.base import Trainable
from secondsite.models.options import TrainOptions
from secondsite.models.tune_sums import TuneSums
from secondsite.version import __version__

T = TypeVar("T")
VERSION = f"{__version__}, protocol 3"  # a node answers only requests of its own version

Action = Literal["survey", "prepare", "visit", "finish", "calibrate", "sum", "test", "validate"]
Failure = Literal["version", "validation-only", "small", "input", "fault"]


@dataclass(frozen=True)
class Payload:
    """One message as it is sent: JSON, and the bytes of a model file if it has one."""

    text: str
    model: bytes = b""

    def __len__(self) -> int:
        return len(self.text.encode()) + len(self.model)


@dataclass(frozen=True)
class Request:
    """What the coordinator asks of one hospital.

    `visit` trains the model there, and `survey` first gives it a summary if it needs one. Around
    FedAvg, `prepare` takes on the site's variables and `finish` renews what averaging outdated.
    `calibrate` does so at a hospital that trains alone, and `sum` gives the closing tour the sums
    of one among several. `test` scores the site's internal test, and `validate` all of it.
    """

    step: Action
    site: str  # the name under which it is to appear
    kind: str  # of model
    options: TrainOptions
    final: bool = False  # whether this is the model's last visit to the site
    resamples: int = 0
    version: str = VERSION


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
    patients: int = 0  # in the training part
    notices: int = 0  # how many there were
    findings: SiteReport[T] | None = None
    sums: TuneSums | None = None


def reply_type(kind: type[Trainable]) -> Any:
    """Return the type of a reply about this kind of model, whose own evidence it may hold."""
    return Reply[kind.evidence_type()]  # type: ignore[misc]


def packed(content: Any, model: bytes = b"") -> Payload:
    """Return a request or a reply as a payload."""
    return Payload(json.dumps(asdict(content), default=_plain), model)


def unpacked(kind: type[T], payload: Payload) -> T:
    """Return the payload's JSON as a `kind`. Raises `ValueError` if it is anything else."""
    config = ConfigDict(arbitrary_types_allowed=True)
    form = create_model("Form", __config__=config, own=(kind, ...))
    try:
        return vars(form(own=json.loads(payload.text, object_hook=_array)))["own"]
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _plain(value: np.ndarray | np.generic) -> Any:
    return {"[array]": value.tolist()} if isinstance(value, np.ndarray) else value.item()


def _array(found: dict[str, Any]) -> Any:
    return np.array(found["[array]"], float) if "[array]" in found else found

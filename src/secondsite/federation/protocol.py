"""All that a coordinator and a hospital say to each other: some JSON, and at most a model file."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, create_model

from secondsite.evidence.site import SiteEvidence
from secondsite.models.options import BackboneOptions, TrainOptions
from secondsite.models.twin.report import Forecasts
from secondsite.version import __version__

T = TypeVar("T")
Step = Literal["arrive", "visit", "settle", "test", "validate"]
Failure = Literal["version", "validation-only", "input", "fault"]


@dataclass(frozen=True)
class Payload:
    text: str
    model: bytes = b""

    def __len__(self) -> int:
        return len(self.text.encode()) + len(self.model)


@dataclass(frozen=True)
class Request:
    """`test` scores a site's internal test, and `validate` all of it. The other steps are those of
    a `Trainer`."""

    step: Step
    site: str  # the name under which it is to appear
    images: bool
    options: TrainOptions
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    last: bool = False
    resamples: int = 0
    version: str = __version__


@dataclass(frozen=True)
class SiteReport:
    simulated: bool
    evidence: SiteEvidence
    forecasts: Forecasts | None


@dataclass(frozen=True)
class Reply:
    """It has no field for the text of an error or a notice, which could quote the data."""

    failure: Failure | None = None
    digest: str = ""
    test_digest: str = ""  # of the part that it scores, which another split would change
    patients: int = 0  # in the training part
    notices: int = 0
    findings: SiteReport | None = None


def packed(content: Any, model: bytes = b"") -> Payload:
    return Payload(json.dumps(asdict(content), default=_plain), model)


def unpacked(kind: type[T], parcel: Payload) -> T:
    """Raises `ValueError` for anything else."""
    config = ConfigDict(arbitrary_types_allowed=True)
    form = create_model("Form", __config__=config, own=(kind, ...))
    try:
        return vars(form(own=json.loads(parcel.text, object_hook=_array)))["own"]
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _plain(value: np.ndarray | np.generic) -> Any:
    return {"[array]": value.tolist()} if isinstance(value, np.ndarray) else value.item()


def _array(found: dict[str, Any]) -> Any:
    return np.array(found["[array]"], float) if "[array]" in found else found

"""A trained twin: what it predicts, and how it is stored."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from secondsite.data.stays import Stays
from secondsite.errors import InputError, listed
from secondsite.evidence.calibration import Calibration
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.storage.model_file import ModelFile, damaged, read_model_file
from secondsite.training import Anchor, Journey, Visit
from secondsite.training.devices import device_of, one_thread
from secondsite.twin.batches import Batch, load_batch, pack
from secondsite.twin.encoding import Inputs
from secondsite.twin.network import Network
from secondsite.twin.settings import Settings
from secondsite.twin.variables import Variable

KIND = "twin"
PREDICTION_STEPS = 8192  # in one batch
MIN_SHARED = 0.25  # of the model's variables, which a site must measure to be scored


@dataclass(frozen=True)
class Alarm:
    threshold: float = 0.5
    events: int = 0  # the tune patients with the event on whom it was chosen


@dataclass(frozen=True)
class SeenSite:
    """A site whose rows shaped the model, so that it can never count as external."""

    name: str
    digest: str
    simulated: bool


@dataclass
class Twin:
    network: Network
    split_seed: int
    journey: Journey = field(default_factory=Journey)
    calibration: Calibration = field(default_factory=Calibration)
    alarm: Alarm = field(default_factory=Alarm)
    knows_outcome: bool = False  # it has trained on both outcomes
    sites: tuple[SeenSite, ...] = ()
    positive: str | None = None  # the word for the event, where labels are words

    @property
    def variables_in_use(self) -> list[str]:
        return [variable.name for variable in self.network.variables if variable.stays]

    @torch.no_grad()
    def passes(self, stays: Stays) -> Iterator[tuple[Batch, Inputs, Tensor, Tensor]]:
        """Run over stays, and yield each batch with its inputs, states and memories."""
        network, lengths = self.network.eval(), stays.lengths
        names = [variable.name for variable in network.variables]
        with one_thread(), progress("Predicting", len(stays.time)) as advance:
            for indices in pack(np.argsort(lengths, kind="stable"), lengths, PREDICTION_STEPS):
                batch = load_batch(stays, indices, names, device_of(network))
                inputs = network.scaling.inputs(batch.values, *network.scaling.scale(batch.values))
                state, memory = network(inputs)
                yield batch, inputs, state, memory
                advance(len(batch.rows))

    @torch.no_grad()
    def logits(self, stays: Stays) -> np.ndarray:
        """(R,) the risk head's output at each step, before calibration."""
        logits = np.empty(len(stays.time))
        for batch, _, state, memory in self.passes(stays):
            head = self.network.head(self.network.features(state, memory))
            logits[batch.rows] = head[..., 0][batch.real].cpu().numpy()
        return logits

    def risks(self, stays: Stays) -> np.ndarray:
        return self.calibration(self.logits(stays))

    def to_file(self) -> ModelFile:
        groups = {"weights": self.network.state_dict(), "fisher": self.journey.anchor.total}
        tensors = {
            f"{group}.{name}": tensor.cpu().numpy()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        details = _Details(
            settings=self.network.settings,
            variables=self.network.variables,
            split_seed=self.split_seed,
            visits=self.journey.visits,
            calibration=self.calibration,
            alarm=self.alarm,
            knows_outcome=self.knows_outcome,
            sites=self.sites,
            positive=self.positive,
        )
        return ModelFile(KIND, tensors, asdict(details))


@dataclass(frozen=True)
class _Details:
    """The JSON of a twin's model file."""

    settings: Settings
    variables: tuple[Variable, ...]
    split_seed: int
    visits: tuple[Visit, ...]
    calibration: Calibration
    alarm: Alarm
    knows_outcome: bool
    sites: tuple[SeenSite, ...]
    positive: str | None


def load_twin(path: Path, device: torch.device) -> Twin:
    file = read_model_file(path)
    if file.kind != KIND:
        raise InputError(f"{path} holds a model of kind {file.kind!r}, where a twin is needed.")
    weights, fisher = (
        {
            name.removeprefix(group): torch.from_numpy(tensor).to(device)
            for name, tensor in file.tensors.items()
            if name.startswith(group)
        }
        for group in ("weights.", "fisher.")
    )
    try:
        details = TypeAdapter(_Details).validate_python(file.details)
        with torch.random.fork_rng([]):
            network = Network(details.variables, details.settings).to(device)
        network.load_state_dict(weights)
    except (ValueError, RuntimeError) as error:
        raise damaged(path, " ".join(str(error).split())) from None
    return Twin(
        network,
        details.split_seed,
        Journey(Anchor(fisher), details.visits),
        details.calibration,
        details.alarm,
        details.knows_outcome,
        details.sites,
        details.positive,
    )


def require_shared(known: list[str], stays: Stays, site: str) -> None:
    """Refuse a site that measures too few of the `known` variables for its risks to mean much."""
    lacking = stays.lacking(known)
    if len(known) - len(lacking) < MIN_SHARED * len(known):
        raise InputError(
            f"{site} measures only {len(known) - len(lacking)} of the model's {len(known)} "
            f"variables; it lacks {listed(lacking)}. Give its columns the model's names."
        )


def note_lacking(twin: Twin, stays: Stays, site: str) -> None:
    if lacking := stays.lacking(twin.variables_in_use):
        notice(f"{site} lacks {listed(lacking)}, which count as never measured there.")


def meet_site(twin: Twin, stays: Stays, site: str) -> None:
    """Before scoring a site, say how its variables differ from the twin's."""
    require_shared(twin.variables_in_use, stays, site)
    note_lacking(twin, stays, site)
    known = {name.casefold() for name in twin.variables_in_use}
    if extra := [name for name in stays.measured_variables if name.casefold() not in known]:
        notice(f"{site} measures {listed(extra)}, which the model never saw and ignores.")

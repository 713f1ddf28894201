"""A trained twin: what it predicts, and how it is stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from secondsite.data.site import Site
from secondsite.data.stays.reader import StayReader
from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError
from secondsite.models.card import Card, StoredCard
from secondsite.models.site_checks import check_variables
from secondsite.models.torch_io import load_into, stored_tensors, training_settings
from secondsite.models.twin.batches import Batch, load_batch, pack
from secondsite.models.twin.network import TwinNetwork, TwinState
from secondsite.models.twin.settings import TwinSettings
from secondsite.models.variables import Variable
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.storage.model_file import TWIN, ModelFile, damaged, read_model_file
from secondsite.training import Journey, Visit
from secondsite.training.devices import device_of, one_thread

PREDICTION_STEPS = 8192  # in one batch


@dataclass
class Twin:
    network: TwinNetwork
    card: Card
    journey: Journey = field(default_factory=Journey)
    knows_outcome: bool = False  # it has trained on both outcomes
    panel_visits: tuple[Visit, ...] = ()

    @property
    def variables_in_use(self) -> list[str]:
        return [variable.name for variable in self.network.variables if variable.stays]

    @property
    def treatments(self) -> dict[str, float]:
        """With the usual dose of each; 0 for one that was never given."""
        return {v.name: v.spread for v in self.network.variables if v.treatment}

    @property
    def uncalibrated(self) -> list[str]:
        """The forecast variables whose intervals are still the network's own."""
        measured = [variable for variable in self.network.variables if not variable.treatment]
        done = self.network.bounds.any(0).any(0).tolist()
        return [v.name for v, has in zip(measured, done, strict=True) if v.dynamic and not has]

    def calibrated(self, logits: Tensor) -> Tensor:
        (calibration,) = self.card.calibration
        return calibration.intercept + calibration.slope * logits

    def batches(self, stays: Stays) -> Iterator[Batch]:
        network, lengths = self.network, stays.lengths
        names = [variable.name for variable in network.variables]
        for indices in pack(np.argsort(lengths, kind="stable"), lengths, PREDICTION_STEPS):
            yield load_batch(stays, indices, names, device_of(network))

    @torch.no_grad()
    def passes(self, stays: Stays) -> Iterator[tuple[Batch, TwinState]]:
        """Run over stays, and yield each batch with the twin at each of its steps."""
        network = self.network.eval()
        with one_thread(), progress("Predicting", len(stays.time)) as advance:
            for batch in self.batches(stays):
                yield batch, network.read(batch.values)
                advance(len(batch.rows))

    @property
    def head(self) -> LinearHead:
        return linear_head(*self.network.risk_layer())

    @property
    def mask(self) -> np.ndarray:
        return self.network.mask.cpu().numpy().copy()

    @torch.no_grad()
    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        """Only the risks change: forecasts keep the whole state."""
        network, own = self.network, self.network.head.in_features
        network.head.weight.copy_(torch.from_numpy(head.weight[:, :own]))
        network.head.bias.copy_(torch.from_numpy(head.bias))
        network.say.copy_(torch.tensor([1.0, head.weight[0, own:].sum()]))
        network.mask.copy_(torch.from_numpy(mask))

    def reader(self, by: Sequence[str]) -> StayReader:
        return StayReader(self.card.positive, by, self.card.step, self.variables_in_use)

    def meet(self, site: Site[Stays]) -> None:
        """Before scoring a site, say how it differs from what the twin knows."""
        check_variables(self.network.variables, site.data, site.name)
        own, here = self.card.target, site.data.target
        if own and own != here and not np.isnan(site.data.labels).all():
            notice(f"The model learned {own.words}, but {site.name} gives {here.words}.")

    def features(self, data: Stays) -> np.ndarray:
        """(R, L) what the risk head reads at each step."""
        return self._by_row(data, self.network.features, len(self.mask))

    def logits(self, data: Stays) -> np.ndarray:
        """(R, 1) the risk head's output at each step, before calibration."""
        logit = self.network.logit
        return self._by_row(data, lambda moment: logit(moment)[..., None], 1).astype(np.float64)

    def opinions(self, stays: Stays) -> np.ndarray:
        """(R, 2) the head's own logit and the panel's."""

        def both(moment: TwinState) -> Tensor:
            features = self.network.features(moment)
            return torch.cat([self.network.head(features[..., :-1]), features[..., -1:]], dim=-1)

        return self._by_row(stays, both, 2).astype(np.float64)

    def risks(self, stays: Stays) -> np.ndarray:
        """(R,)."""
        return self.card.risks(self.logits(stays))[:, 0]

    @torch.no_grad()
    def _by_row(self, stays: Stays, read: Callable[[TwinState], Tensor], width: int) -> np.ndarray:
        rows = np.empty((len(stays.time), width), np.float32)
        for batch, moment in self.passes(stays):
            rows[batch.rows] = read(moment)[batch.real].cpu().numpy()
        return rows

    def settings(self) -> dict[str, object]:
        settings = asdict(self.network.settings)
        del settings["recipe"]
        inputs = ", ".join(self.variables_in_use)
        return {
            "model": "CalTwin",
            "inputs": inputs,
            "step_hours": self.card.step,
            **settings,
            **training_settings(self.network.settings.recipe, self.journey),
        }

    def to_file(self) -> ModelFile:
        network, visits = self.network, self.journey.visits
        details = _Details(
            network.settings,
            network.variables,
            visits,
            self.panel_visits,
            self.knows_outcome,
            self.card,
        )
        return ModelFile(TWIN, stored_tensors(network, self.journey), asdict(details))


@dataclass(frozen=True)
class _Details:
    """The JSON of a twin's model file."""

    settings: TwinSettings
    variables: tuple[Variable, ...]
    visits: tuple[Visit, ...]
    panel_visits: tuple[Visit, ...]
    knows_outcome: bool
    card: StoredCard


def load_twin(path: Path, device: torch.device) -> Twin:
    return stored_twin(path, read_model_file(path), device)


def stored_twin(path: Path, file: ModelFile, device: torch.device) -> Twin:
    if file.kind != TWIN:
        raise InputError(f"{path} holds a model of kind {file.kind!r}, where a twin is needed.")
    try:
        details = TypeAdapter(_Details).validate_python(file.details)
        _require_shapes(details, file)
        with torch.random.fork_rng([]):
            network = TwinNetwork(details.variables, details.settings).to(device)
        journey = load_into(network, file, details.visits)
    except (ValueError, RuntimeError, KeyError) as error:
        raise damaged(path, error) from None
    return Twin(network, details.card, journey, details.knows_outcome, details.panel_visits)


def _require_shapes(details: _Details, file: ModelFile) -> None:
    """Before the network is built, so that it takes no more memory than its file."""
    own, given = details.settings, sum(variable.treatment for variable in details.variables)
    shapes = {
        "encoder.2.weight": (own.state, own.width),
        "gru.weight_hh_l0": (3 * own.memory, own.memory),
        "decoder.0.weight": (own.decoding, own.state + own.memory + given),
        "correlation": (len(details.variables) - given,) * 2,
        **({"panel.bias": (own.panel,)} if own.panel else {}),
    }
    if any(file.tensors[f"weights.{name}"].shape != shape for name, shape in shapes.items()):
        raise ValueError("its weights do not fit its settings")

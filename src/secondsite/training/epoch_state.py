"""The state of training between two epochs, from which an interrupted run can resume."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secondsite.storage.model_file import ModelFile

StateDict = dict[str, Tensor]


def state_of(module: nn.Module) -> StateDict:
    """Return a copy of the module's parameters and buffers."""
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@dataclass
class EpochState:
    """Everything that changes from one epoch to the next.

    Each epoch has its own random generator, so no random state needs to be stored.
    """

    module: nn.Module
    optimiser: torch.optim.Optimizer
    scaler: torch.GradScaler
    average: StateDict  # the running average of the weights
    best: StateDict  # the averaged weights with the lowest tune loss so far
    lowest: float  # the tune loss of `best`
    kept: int = 0  # the epoch that gave `best`
    epoch: int = 0  # the number of epochs that have run

    def to_file(self) -> ModelFile:
        """Return this state as the content of a checkpoint.

        The average and the best leave out what equals the weights, as all that is frozen does.
        """
        moments, weights = self.optimiser.state_dict()["state"], self.module.state_dict()
        groups = {
            group: {k: v for k, v in state.items() if group == "weights" or not v.equal(weights[k])}
            for group, state in self._states().items()
        }
        groups |= {f"optimiser.{index}": own for index, own in moments.items()}
        tensors = {
            f"{group}.{name}": tensor.cpu().numpy()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        counts = {"lowest": self.lowest, "kept": self.kept, "epoch": self.epoch}
        details = counts | {"scaler": self.scaler.state_dict(), "moved": list(moments)}
        return ModelFile("epoch", tensors, details)

    def restore(self, file: ModelFile) -> None:
        """Load a checkpoint into this state, and into its module, optimiser and scaler."""
        details = file.details
        for group, state in self._states().items():
            for name, tensor in (file.group("weights") | file.group(group)).items():
                state[name].copy_(torch.from_numpy(tensor).view(state[name].shape))
        moments = {
            index: {
                name: torch.from_numpy(t) for name, t in file.group(f"optimiser.{index}").items()
            }
            for index in details["moved"]
        }
        for own in moments.values():
            own["step"] = own["step"].squeeze()
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.scaler.load_state_dict(details["scaler"])
        self.lowest, self.kept, self.epoch = details["lowest"], details["kept"], details["epoch"]

    def _states(self) -> dict[str, StateDict]:
        return {"weights": self.module.state_dict(), "average": self.average, "best": self.best}

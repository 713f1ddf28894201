"""Where a fit stands between two epochs: all that it needs to carry on after an interruption."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secondsite.storage.model_file import ModelFile

State = dict[str, Tensor]


def state_of(module: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@dataclass
class EpochState:
    """Each epoch has random numbers of its own, so those need no storing."""

    module: nn.Module
    optimiser: torch.optim.Optimizer
    scaler: torch.GradScaler
    average: State
    best: State
    lowest: float  # the tune loss of `best`
    kept: int = 0  # its epoch
    epoch: int = 0

    def to_file(self) -> ModelFile:
        moments = self.optimiser.state_dict()["state"]
        groups = self._states() | {f"optimiser.{index}": own for index, own in moments.items()}
        tensors = {
            f"{group}.{name}": tensor.cpu().numpy()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        counts = {"lowest": self.lowest, "kept": self.kept, "epoch": self.epoch}
        details = counts | {"scaler": self.scaler.state_dict(), "moved": list(moments)}
        return ModelFile("epoch", tensors, details)

    def restore(self, file: ModelFile) -> None:
        details = file.details
        for group, state in self._states().items():
            for name, tensor in file.group(group).items():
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

    def _states(self) -> dict[str, State]:
        return {"weights": self.module.state_dict(), "average": self.average, "best": self.best}

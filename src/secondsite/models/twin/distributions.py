"""What a twin expects of the next step: of its state, its measurements and usual care."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from secondsite.models.twin.encoding import compress, expand

LOG_SD_RANGE = 2.5  # a predicted standard deviation stays within e to ± this


def bounded_log_sd(raw: Tensor) -> Tensor:
    """The bound keeps the loss finite where a value can be predicted exactly."""
    return LOG_SD_RANGE * (2 * raw.sigmoid() - 1)


def bernoulli(logits: Tensor, happened: Tensor) -> Tensor:
    """The log-likelihood, element by element."""
    return -binary_cross_entropy_with_logits(logits, happened.to(logits.dtype), reduction="none")


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    log_sd: Tensor

    def log_density(self, value: Tensor) -> Tensor:
        """Element by element, less its constant."""
        return -0.5 * ((value - self.mean) * (-self.log_sd).exp()).square() - self.log_sd


@dataclass(frozen=True)
class Values:
    """Standard values (..., M): `mean + stretch · expand(sd · z)` for a standard normal z.

    The noise is symmetric in a variable's own units, so `mean` is the mean in those units. Its
    tails are heavy, so that an outlier does not rule the loss.
    """

    mean: Tensor
    stretch: Tensor  # of the last value, as a high one varies more; 0 for what is not forecast
    sd: Tensor

    def value(self, z: Tensor) -> Tensor:
        return self.mean + self.stretch * expand(self.sd * z)

    def noise(self, value: Tensor) -> Tensor:
        """The z that gives this value."""
        return compress((value - self.mean) / self.stretch.clamp(min=1)) / self.sd

    def log_density(self, value: Tensor) -> Tensor:
        """Of the compressed error, less its constant."""
        return -0.5 * self.noise(value).square() - self.sd.log()

    @property
    def width(self) -> Tensor:
        """How far from the mean z = 1 lies."""
        return self.stretch * expand(self.sd)


@dataclass(frozen=True)
class Care:
    """Whether each treatment (..., A) is given, and its scaled dose if it is."""

    logit: Tensor
    dose: Gaussian
    lowest: Tensor  # (A,) of the doses seen in training; both are 0 for one never given
    highest: Tensor
    rivals: Tensor  # (A, A) 1 for two of which at most one is given, and on the diagonal

    def log_density(self, doses: Tensor) -> Tensor:
        given, varies = doses != 0, self.highest > self.lowest
        return bernoulli(self.logit, given) + self.dose.log_density(doses) * (given & varies)

    def doses(self, u: Tensor, z: Tensor) -> Tensor:
        """From a uniform and a standard normal draw. Rivals share the first one's draw."""
        start, share = self._spans()
        u, dose = u @ self._leaders(), self.dose.mean + self.dose.log_sd.exp() * z
        return dose.clamp(self.lowest, self.highest) * ((start <= u) & (u < start + share))

    def span_of(self, doses: Tensor) -> tuple[Tensor, Tensor]:
        """The start and the length of the uniform draws that give these treatments."""
        start, share = self._spans()
        given, any_at_all = (doses != 0).to(share), share @ self.rivals
        none = (given @ self.rivals) == 0
        return (
            torch.where(none, any_at_all, (given * start) @ self.rivals),
            torch.where(none, 1 - any_at_all, (given * share) @ self.rivals),
        )

    def _spans(self) -> tuple[Tensor, Tensor]:
        chance = self.logit.sigmoid()
        share = chance / (chance @ self.rivals).clamp(min=1)
        return share @ self.rivals.triu(1), share

    def _leaders(self) -> Tensor:
        return self.rivals * (self.rivals.cumsum(0) == 1)

    def chance(self, doses: Tensor) -> Tensor:
        """That usual care does the same: it gives none, or a dose at least as far from its usual
        one. A dose outside the range of training has no chance."""
        given = self.logit.sigmoid() * (self.highest != 0)
        z = (doses - self.dose.mean).abs() * (-self.dose.log_sd).exp()
        like = torch.where(self.highest > self.lowest, torch.erfc(z / 2**0.5), 1)
        seen = (doses - doses.clamp(self.lowest, self.highest)).abs() < 1e-4
        return torch.where(doses == 0, 1 - given, given * like * seen)

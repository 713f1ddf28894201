"""The distributions that a twin predicts for its next state, measurements and doses."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from secondsite.learners.twin.encoding import compress, expand

LOG_SD_RANGE = 2.5  # the log of a predicted standard deviation stays within ± this


def bounded_log_sd(raw: Tensor) -> Tensor:
    """Return a log standard deviation that is bounded, to keep the loss finite.

    Without the bound, a value that can be predicted exactly would drive the loss to minus infinity.
    """
    return LOG_SD_RANGE * (2 * raw.sigmoid() - 1)


def bernoulli(logits: Tensor, happened: Tensor) -> Tensor:
    """Return the log-likelihood of each binary outcome."""
    return -binary_cross_entropy_with_logits(logits, happened.to(logits.dtype), reduction="none")


@dataclass(frozen=True)
class Gaussian:
    """A normal distribution for each element of a tensor."""

    mean: Tensor
    log_sd: Tensor

    def log_density(self, value: Tensor) -> Tensor:
        """Return the log density of each element, without its constant term."""
        return -0.5 * ((value - self.mean) * (-self.log_sd).exp()).square() - self.log_sd


@dataclass(frozen=True)
class Values:
    """The distribution of the next standard values (..., M).

    A value is `mean + stretch · expand(sd · z)` for a standard normal z. The noise is symmetric in
    a variable's own units, so `mean` is also the mean in those units. Its tails are heavy, so that
    an outlier does not dominate the loss.
    """

    mean: Tensor
    stretch: Tensor  # larger where the last value is extreme; 0 for a variable that is not forecast
    sd: Tensor

    def value(self, z: Tensor) -> Tensor:
        """Return the value that the standard normal draw z gives."""
        return self.mean + self.stretch * expand(self.sd * z)

    def noise(self, value: Tensor) -> Tensor:
        """Return the z that gives this value."""
        return compress((value - self.mean) / self.stretch.clamp(min=1)) / self.sd

    def log_density(self, value: Tensor) -> Tensor:
        """Return the log density of the compressed error, without its constant term."""
        return -0.5 * self.noise(value).square() - self.sd.log()

    @property
    def width(self) -> Tensor:
        """The distance from the mean to the value at z = 1, about one standard deviation."""
        return self.stretch * expand(self.sd)


@dataclass(frozen=True)
class Care:
    """The distribution of usual care: whether each treatment (..., A) is given, and how much.

    Treatments that exclude each other, such as the levels of one category, are called rivals. They
    share one uniform draw, and each is given if the draw falls in its own span of (0, 1).
    """

    logit: Tensor
    dose: Gaussian
    lowest: Tensor  # (A,) the lowest dose in training; 0 for a treatment that was never given
    highest: Tensor  # (A,) the highest dose in training; also 0 if it was never given
    rivals: Tensor  # (A, A) 1 on the diagonal, and for two treatments that exclude each other

    def log_density(self, doses: Tensor) -> Tensor:
        """Return the log-likelihood of the scaled doses, including the choice to give none."""
        given, varies = doses != 0, self.highest > self.lowest
        return bernoulli(self.logit, given) + self.dose.log_density(doses) * (given & varies)

    def doses(self, u: Tensor, z: Tensor) -> Tensor:
        """Return the doses for the uniform draws `u` and the standard normal draws `z`.

        A group of rivals uses the uniform draw of its first member.
        """
        start, share = self._spans()
        u, dose = u @ self._first_rivals(), self.dose.mean + self.dose.log_sd.exp() * z
        return dose.clamp(self.lowest, self.highest) * ((start <= u) & (u < start + share))

    def span_of(self, doses: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start and length of the span of draws that gives these treatments."""
        start, share = self._spans()
        given, any_given = (doses != 0).to(share), share @ self.rivals
        none = (given @ self.rivals) == 0
        return (
            torch.where(none, any_given, (given * start) @ self.rivals),
            torch.where(none, 1 - any_given, (given * share) @ self.rivals),
        )

    def _spans(self) -> tuple[Tensor, Tensor]:
        """Return the start and length of each treatment's span. No two rivals' overlap."""
        chance = self.logit.sigmoid()
        share = chance / (chance @ self.rivals).clamp(min=1)
        return share @ self.rivals.triu(1), share

    def _first_rivals(self) -> Tensor:
        """Return the matrix (A, A) that selects, for each treatment, the first of its rivals."""
        return self.rivals * (self.rivals.cumsum(0) == 1)

    def chance(self, doses: Tensor) -> Tensor:
        """Return the probability that usual care does something like this, for each treatment.

        For no dose, that is the probability of giving none. Otherwise it is the probability of a
        dose at least as far from the expected one, and 0 outside the range of training.
        """
        given = self.logit.sigmoid() * (self.highest != 0)
        z = (doses - self.dose.mean).abs() * (-self.dose.log_sd).exp()
        as_extreme = torch.where(self.highest > self.lowest, torch.erfc(z / 2**0.5), 1)
        seen = (doses - doses.clamp(self.lowest, self.highest)).abs() < 1e-4
        return torch.where(doses == 0, 1 - given, given * as_extreme * seen)

"""Turn framed pixels into a backbone's input, as part of the network so that exports hold it."""

import math

import torch
from torch import Tensor, nn

from secondsite.learners.images.settings import ImageSettings

BLACK = 10.5 / 255  # a pixel that is no brighter lies outside the retina
CONTRAST_GAIN = 4.0
CONTRAST_BLUR, RIM_BLUR = 1 / 60, 1 / 112  # each Gaussian's sigma, as a share of the side


class Preprocessing(nn.Module):
    """Augments pictures in training, evens out their lighting if asked, and normalises them."""

    mean: Tensor
    std: Tensor
    wide: Tensor
    narrow: Tensor

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__()
        self.local_contrast, size = settings.local_contrast, settings.framing.size
        constants = {
            "mean": torch.tensor(settings.mean)[:, None, None],
            "std": torch.tensor(settings.std)[:, None, None],
            "wide": _blur(size, CONTRAST_BLUR * size),
            "narrow": _blur(size, RIM_BLUR * size),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input (B, 3, S, S) and the retina's mask (B, 1, S, S).

        The pixels are uint8 (B, S, S, 3). Without `local_contrast`, the mask is all ones.
        """
        x = pixels.permute(0, 3, 1, 2).float() / 255
        if self.training:  # convolutions are quicker with the channels last, as the pixels came
            x = _augmented(x).contiguous(memory_format=torch.channels_last)
        lit = torch.ones_like(x[:, :1])
        if self.local_contrast:
            # Subtract a blurred copy, which evens out the lighting. The blur covers only the
            # retina, so that the black border does not darken its rim.
            with torch.autocast(x.device.type, enabled=False):
                lit = (x.amax(1, keepdim=True) > BLACK).float()
                lit = ((self.narrow @ lit @ self.narrow - 0.96) / 0.02).clamp(0, 1)
                blur = self.wide @ (x * lit) @ self.wide / (self.wide @ lit @ self.wide + 1e-6)
            x = (0.5 + CONTRAST_GAIN * (x - blur) * lit).clamp(0, 1)
        return (x - self.mean) / self.std, lit


def _blur(size: int, sigma: float) -> Tensor:
    """Return the matrix that applies a Gaussian blur along one axis.

    The far tails are set to zero, since subnormal numbers are slow to multiply.
    """
    distance = (torch.arange(size)[:, None] - torch.arange(size)) / sigma
    weights = torch.exp(-(distance**2) / 2) * (distance.abs() < 5)
    return weights / weights[size // 2].sum()


def _augmented(x: Tensor) -> Tensor:
    """Randomly mirror and rotate each picture, and vary its brightness and colour a little."""
    count = len(x)
    angle, mirror = torch.rand(count) * 2 * math.pi, torch.randint(2, (count,)) * 2 - 1
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros(count)
    turn = torch.stack([mirror * cos, -sin, zero, mirror * sin, cos, zero], 1).view(count, 2, 3)
    gain = (0.8 + 0.4 * torch.rand(count, 1, 1, 1)) * (0.9 + 0.2 * torch.rand(count, 3, 1, 1))
    with torch.autocast(x.device.type, enabled=False):
        grid = nn.functional.affine_grid(turn.to(x), list(x.shape), align_corners=False)
        return (nn.functional.grid_sample(x, grid, align_corners=False) * gain.to(x)).clamp(0, 1)

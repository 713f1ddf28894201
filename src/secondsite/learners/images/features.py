"""Compute a backbone's features for photographs, running it at most once on each.

The same pass tells which photographs a model should not judge. docs/evidence/photographs.md has the
rates of those flags.
"""

import hashlib
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import PIL
import safetensors.numpy
import timm
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.images.backbones import probe
from secondsite.learners.images.feature_cache import FeatureCache
from secondsite.learners.images.network import ImageNetwork, Patches
from secondsite.parallel import MAX_THREADS, ahead
from secondsite.progress import progress
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.scanning import brightness, sharpness
from secondsite.sites.predictions.table import BLURRED, DARK, UNFAMILIAR
from secondsite.training.devices import device_of, full_precision, one_thread
from secondsite.version import __version__

CPU_BATCH, GPU_BATCH = 4, 16
_SETTINGS_IN_KEY = (
    "framing",
    "taps",
    "patch_taps",
    "local_contrast",
    "mean",
    "std",
    "tokens",
    "token_share",
)

Entry = dict[str, np.ndarray]  # what the cache holds of one photograph
DARKEST, SOFTEST = 25.0, 0.48  # the least brightness and sharpness, as `quality` measures them
FURTHEST = 2.9  # times the median distance of a training site's pictures from their mean
FEWEST_PICTURES, UNLIMITED = 20, 1e30  # a smaller site does not show what is far from it


@dataclass(frozen=True)
class Described:
    """What is known of one photograph once the backbone has run."""

    patches: Patches  # a batch of one, on the CPU
    bright: np.ndarray  # whether what stands out in each patch is brighter than its surroundings
    quality: np.ndarray  # the picture's brightness and sharpness, if the network chooses patches

    @classmethod
    def of(cls, entry: Entry) -> "Described":
        lit, kept = torch.tensor(entry["lit"]), torch.tensor(entry["values"])
        values = torch.zeros(len(lit), kept.shape[1])
        values[lit > 0] = kept.float()
        whole = torch.tensor(entry["whole"])
        return cls(Patches(values[None], lit[None], whole[None]), entry["bright"], entry["quality"])


def backbone_key(network: ImageNetwork) -> str:
    """Return a hash of everything but the image on which an entry of the cache depends."""
    settings, architecture = asdict(network.settings), asdict(network.architecture)
    made = [__version__, timm.__version__, PIL.__version__, architecture]
    digest = hashlib.sha256(
        json.dumps([*made, *(settings[key] for key in _SETTINGS_IN_KEY)]).encode()
    )
    for name, tensor in network.state_dict().items():
        if name.startswith(("backbone.", "reducer.")):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
    if network.architecture.custom:  # its name says nothing of its code
        digest.update(repr(network.backbone).encode())
        digest.update(probe(network.backbone, network.settings.framing.size).numpy().tobytes())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class DescribedPhotos:
    """Photographs as the backbone describes them. Each pass reads them from the cache one at a
    time, so memory does not grow with their number."""

    network: ImageNetwork
    photos: Photos
    cache: FeatureCache
    threads: int

    def __iter__(self) -> Iterator[Described]:
        names = self.photos.contents.tolist()
        first = np.sort(np.unique(self.photos.contents, return_index=True)[1]).tolist()
        absent = dict.fromkeys(index for index in first if not self.cache.has(names[index]))
        with (
            progress("Features", len(names)) as advance,
            closing(self._computed(list(absent))) as computed,
        ):
            for index, name in enumerate(names):
                if index in absent or not (stored := self.cache.get(name)):
                    (entry,) = [next(computed)] if index in absent else self._computed([index])
                    self.cache.put(name, safetensors.numpy.save(entry))
                else:
                    entry = safetensors.numpy.load(stored)
                yield Described.of(entry)
                advance(1)

    def _computed(self, indices: list[int]) -> Generator[Entry, None, None]:
        """Run the backbone. Each thread decodes and runs whole batches, which is quicker than
        splitting each layer."""
        network, device = self.network, device_of(self.network)
        settings = network.settings
        size = GPU_BATCH if device.type != "cpu" else 1 if settings.top_patches else CPU_BATCH
        size = 1 if settings.tokens == "ltmp" else size
        paths = [Path(path) for path in self.photos.paths.gather(indices)]

        def run(start: int) -> list[Entry]:
            pixels = np.stack([settings.framing.pixels(p) for p in paths[start : start + size]])
            return _entries(network, pixels)

        with quiet_decoders():
            for entries in ahead(run, range(0, len(paths), size), self.threads):
                yield from entries


@contextmanager
def described(
    network: ImageNetwork, photos: Photos, *, several_passes: bool = False
) -> Iterator[DescribedPhotos]:
    """Give the described photographs. With `several_passes`, the backbone runs only once on each
    even if the cache cannot hold them all."""
    on_mps = device_of(network.eval()).type == "mps"
    custom = network.architecture.custom  # a user's code may not be safe to call from two threads
    threads = 1 if on_mps or custom else min(torch.get_num_threads(), MAX_THREADS)
    with (
        FeatureCache(backbone_key(network), overflow=several_passes) as cache,
        nullcontext() if custom else one_thread(),
    ):
        yield DescribedPhotos(network, photos, cache, threads)


@torch.inference_mode()
def _describe(network: ImageNetwork, pixels: Tensor) -> tuple[Tensor, ...]:
    """Run the part of a network whose results are cached, because no head affects them.

    It gives the fields of `Patches`, and whether each patch is bright. A network that chooses no
    patches has none.
    """
    if not network.settings.top_patches:
        whole = network.pooled(pixels)
        return whole[:, None][:, :0], whole[:, :0], whole, whole[:, :0] > 0
    x, lit = network.intake(pixels)
    patches, _ = network.patches(x, lit)
    # A small spot skews its patch's contrast towards its own side. Lesions show best in green.
    contrast = x[:, 1:2] * network.intake.std[1] + network.intake.mean[1] - 0.5
    skew = nn.functional.avg_pool2d(contrast**3, network.backbone.patch_embed.patch_size)
    return *patches, skew.flatten(1) > 0


def _entries(network: ImageNetwork, pixels: np.ndarray) -> list[Entry]:
    """Return the entries of a batch. Patches are stored in 16 bits, and only those with retina."""
    chooses, entries = bool(network.settings.top_patches), []
    batch = torch.from_numpy(pixels).to(device_of(network))
    with full_precision(batch.device):
        parts = [part.cpu().numpy() for part in _describe(network, batch)]
    for picture, values, lit, whole, bright in zip(pixels, *parts, strict=True):
        with np.errstate(over="ignore"):
            values = values[lit > 0].astype(np.float16)
        if not (np.isfinite(values).all() and np.isfinite(whole).all()):
            raise InputError("The backbone gives NaN or infinity. Check its weights.")
        quality = np.array([brightness(picture), sharpness(picture)] if chooses else [])
        entry = {"values": values, "lit": lit, "whole": whole, "bright": bright, "quality": quality}
        entries.append({name: np.ascontiguousarray(array) for name, array in entry.items()})
    return entries


def pooled_features(
    network: ImageNetwork, photos: Photos, weight: np.ndarray | None = None
) -> np.ndarray:
    """Return the (N, L) float32 features, before they are standardised and masked.

    `weight` is a masked head that chooses the patches in place of the network's own.
    """
    found = np.empty((len(photos), len(network.mask)), np.float32)
    pool = network.pooling(weight)
    with described(network, photos) as each:
        for row, photo in zip(found, each, strict=True):
            row[:] = pool(photo.patches)[0]
    return found


@dataclass(frozen=True)
class TrainingSites:
    """Where the whole pictures of each of S training sites lie among the backbone's features."""

    centres: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (S, D)
    radii: np.ndarray = field(default_factory=lambda: np.empty(0))  # (S,)

    def plus(self, wholes: np.ndarray) -> Self:
        """Add a site, from the (N, D) features of its pictures."""
        centre = wholes.mean(0)
        radius = np.median(np.linalg.norm(wholes - centre, axis=1))
        radius = radius if len(wholes) >= FEWEST_PICTURES else UNLIMITED
        return type(self)(np.array([*self.centres, centre]), np.r_[self.radii, radius]).rounded()

    def rounded(self) -> Self:
        """Round each radius, which is one picture's distance, and clear the centres of the small
        sites, which decide no flag."""
        small = self.radii >= UNLIMITED
        radii = np.array([float(f"{radius:.3g}") for radius in self.radii])
        return type(self)(np.where(small[:, None], 0.0, self.centres), radii)

    def is_far(self, whole: np.ndarray) -> bool:
        if not len(self.radii):
            return False
        return bool((np.linalg.norm(self.centres - whole, axis=1) > FURTHEST * self.radii).all())


def flag_of(photo: Described, sites: TrainingSites) -> int:
    """Return the first reason not to judge the photograph, or 0 if there is none."""
    brightness, sharpness = photo.quality
    if brightness < DARKEST:
        return DARK
    if sharpness < SOFTEST:
        return BLURRED
    return UNFAMILIAR if sites.is_far(photo.patches.whole[0].numpy()) else 0

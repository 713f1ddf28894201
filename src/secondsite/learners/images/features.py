"""Compute a backbone's features for photographs, running it at most once on each.

The same pass tells which photographs a model should not judge. docs/evidence/photographs.md has the
rates of those flags.
"""

import hashlib
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL
import safetensors.numpy
import timm
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.images.backbones import probe
from secondsite.learners.images.bfloat16 import for_inference, suits_bfloat16
from secondsite.learners.images.feature_cache import FeatureCache
from secondsite.learners.images.network import ImageNetwork, Patches
from secondsite.parallel import MAX_THREADS, ahead
from secondsite.progress import progress
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.landmarks import Look, look_of
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.scanning import brightness, sharpness
from secondsite.sites.predictions.table import BLURRED, DARK, UNFAMILIAR, UNUSUAL
from secondsite.training.devices import device_of, full_precision, one_thread
from secondsite.version import __version__

CPU_BATCH, GPU_BATCH = 4, 16
MOST_IN_MEMORY = 10**9  # bytes of decoded entries, which is about 1,100 of the default model's
_SETTINGS_IN_KEY = (
    "framing",
    "taps",
    "patch_taps",
    "local_contrast",
    "green_contrast",
    "rings",
    "mean",
    "std",
    "tokens",
    "token_share",
)

Entry = dict[str, np.ndarray]  # what the cache holds of one photograph
DARKEST, SOFTEST = 25.0, 0.48  # the least brightness and sharpness, as `quality` measures them
SOFTEST_DISC = 0.36  # an enlarged disc has less fine detail
FURTHEST = 2.9  # times the median distance of a training site's pictures from their mean
FURTHEST_FAINT_CROP = 1.6  # for what may be a disc crop, in a model of whole photographs
FURTHEST_UNLIKE = 2.0  # for a picture that has neither a fundus's outline nor its colour
FEWEST_PICTURES, UNLIMITED = 20, 1e30  # a smaller site does not show what is far from it


@dataclass(frozen=True)
class Described:
    """What is known of one photograph once the backbone has run."""

    patches: Patches  # a batch of one, on the CPU
    bright: np.ndarray  # whether what stands out in each patch is brighter than its surroundings
    quality: np.ndarray  # the picture's brightness and sharpness, if the network reads patches
    look: Look  # of the picture before it was framed

    @classmethod
    def of(cls, entry: Entry) -> "Described":
        """Decode an entry. Its patches are still in 16 bits."""
        lit, kept = torch.tensor(entry["lit"]), entry["values"]
        values = np.zeros((len(lit), kept.shape[1]), np.float16)
        values[entry["lit"] > 0] = kept
        patches = Patches(
            torch.from_numpy(values)[None], lit[None], torch.tensor(entry["whole"])[None]
        )
        return cls(patches, entry["bright"], entry["quality"], Look(*entry["look"].tolist()))

    def in_float32(self) -> "Described":
        return replace(self, patches=self.patches._replace(values=self.patches.values.float()))


class Memory(dict[tuple[str, bytes], Described]):
    """Decoded entries by `backbone_key` and name, for work that reads them several times."""

    size = 0

    def keep(self, name: tuple[str, bytes], photo: Described) -> None:
        """Once it is full it takes no more. To drop the oldest would lose all in every pass."""
        if self.size < MOST_IN_MEMORY:
            self[name], self.size = photo, self.size + sum(part.nbytes for part in photo.patches)


def backbone_key(network: ImageNetwork) -> str:
    """Return a hash of everything but the image on which an entry of the cache depends."""
    settings, architecture = asdict(network.settings), asdict(network.architecture)
    versions = __version__, timm.__version__, PIL.__version__
    made = [*versions, architecture, {"bfloat16": suits_bfloat16(network)}]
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
    """Photographs as the backbone describes them. Each pass reads what is not in `memory` from the
    cache, one at a time, so memory does not grow with their number."""

    network: ImageNetwork
    photos: Photos
    key: str
    cache: FeatureCache
    memory: Memory | None
    threads: int

    def __iter__(self) -> Iterator[Described]:
        names, memory = self.photos.contents.tolist(), self.memory or Memory()
        first = np.sort(np.unique(self.photos.contents, return_index=True)[1]).tolist()
        unread = (index for index in first if (self.key, names[index]) not in memory)
        absent = dict.fromkeys(index for index in unread if not self.cache.has(names[index]))
        with (
            progress("Features", len(names)) as advance,
            closing(self._computed(list(absent))) as computed,
        ):
            for index, name in enumerate(names):
                if not (photo := memory.get((self.key, name))):
                    if index in absent or not (stored := self.cache.get(name)):
                        (entry,) = [next(computed)] if index in absent else self._computed([index])
                        self.cache.put(name, safetensors.numpy.save(entry))
                    else:
                        entry = safetensors.numpy.load(stored)
                    photo = Described.of(entry)
                    if self.memory is not None:
                        self.memory.keep((self.key, name), photo)
                yield photo.in_float32()
                advance(1)

    def _computed(self, indices: list[int]) -> Generator[Entry, None, None]:
        """Run the backbone. Each thread decodes and runs whole batches, which is quicker than
        splitting each layer."""
        if not indices:
            return
        network = for_inference(self.network)
        settings, device = network.settings, device_of(network)
        size = GPU_BATCH if device.type != "cpu" else 1 if settings.taps else CPU_BATCH
        size = 1 if settings.tokens == "ltmp" else size
        paths = [Path(path) for path in self.photos.paths.gather(indices)]

        def run(start: int) -> list[Entry]:
            pixels, looks = [], []
            for image, box in map(settings.framing.open, paths[start : start + size]):
                pixels.append(np.asarray(settings.framing.place(image, box)))
                looks.append({"look": np.array(look_of(image))})
            entries = _entries(network, np.stack(pixels))
            return [entry | look for entry, look in zip(entries, looks, strict=True)]

        with quiet_decoders():
            for entries in ahead(run, range(0, len(paths), size), self.threads):
                yield from entries


@contextmanager
def described(
    network: ImageNetwork,
    photos: Photos,
    memory: Memory | None = None,
    *,
    several_passes: bool = False,
) -> Iterator[DescribedPhotos]:
    """Give the described photographs. With `several_passes`, the backbone runs only once on each
    even if the cache cannot hold them all, and as many as memory allows are decoded only once."""
    on_mps = device_of(network.eval()).type == "mps"
    custom = network.architecture.custom  # a user's code may not be safe to call from two threads
    threads = 1 if on_mps or custom else min(torch.get_num_threads(), MAX_THREADS)
    with (
        FeatureCache(key := backbone_key(network), overflow=several_passes) as cache,
        nullcontext() if custom else one_thread(),
    ):
        memory = Memory() if several_passes and memory is None else memory
        yield DescribedPhotos(network, photos, key, cache, memory, threads)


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
    judged, entries = network.settings.reads_patches, []
    batch = torch.from_numpy(pixels).to(device_of(network))
    with full_precision(batch.device):
        parts = [part.cpu().numpy() for part in _describe(network, batch)]
    for picture, values, lit, whole, bright in zip(pixels, *parts, strict=True):
        with np.errstate(over="ignore"):
            values = values[lit > 0].astype(np.float16)
        if not (np.isfinite(values).all() and np.isfinite(whole).all()):
            raise InputError("The backbone gives NaN or infinity. Check its weights.")
        quality = np.array([brightness(picture), sharpness(picture)] if judged else [])
        entry = {"values": values, "lit": lit, "whole": whole, "bright": bright, "quality": quality}
        entries.append({name: np.ascontiguousarray(array) for name, array in entry.items()})
    return entries


def each_pooled(
    network: ImageNetwork,
    photos: Photos,
    weight: np.ndarray | None = None,
    memory: Memory | None = None,
    note: Callable[[bytes, Described], None] = lambda name, photo: None,
) -> Iterator[np.ndarray]:
    """Give each photograph's (1, L) float32 features, before they are standardised and masked.

    `weight` is a masked head that chooses the patches in place of the network's own. `note` is
    shown each photograph with its hash.
    """
    pool = network.pooling(weight)
    with described(network, photos, memory) as each:
        for name, photo in zip(photos.contents.tolist(), each, strict=True):
            note(name, photo)
            yield pool(photo.patches).numpy().copy()


def pooled_features(network: ImageNetwork, photos: Photos, *more: Any) -> np.ndarray:
    """Return all that `each_pooled` gives for the same arguments, as (N, L)."""
    found = np.empty((len(photos), len(network.mask)), np.float32)
    for row, features in zip(found, each_pooled(network, photos, *more), strict=True):
        row[:] = features[0]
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

    def distance(self, whole: np.ndarray) -> float:
        """Return how many radii a picture lies from the nearest site, or 0 if none is known."""
        if not len(self.radii):
            return 0.0
        return float((np.linalg.norm(self.centres - whole, axis=1) / self.radii.clip(1e-12)).min())


def flag_of(photo: Described, sites: TrainingSites, *, whole_photographs: bool, disc: bool) -> int:
    """Return the first reason not to judge the photograph, or 0 if there is none.

    `whole_photographs` says that the model has learned from no crops of the disc, and `disc` that
    it reads the disc alone. Disease can take a fundus far from the training pictures, as cataract
    does. So one with a fundus's outline and colour keeps its risk, unless a disc had to be found.
    """
    look = photo.look
    if whole_photographs and look.disc_crop:
        return UNFAMILIAR
    if not len(photo.quality):
        return 0
    brightness, sharpness = photo.quality
    if brightness < DARKEST:
        return DARK
    distance = sites.distance(photo.patches.whole[0].numpy())
    if whole_photographs and look.faint_crop and distance > FURTHEST_FAINT_CROP:
        return UNFAMILIAR
    like_a_fundus = look.disc_crop or look.round_field or look.warm
    far = distance > (FURTHEST if like_a_fundus else FURTHEST_UNLIKE)
    if far and not (look.warm and (look.disc_crop or (look.round_field and not disc))):
        return UNFAMILIAR
    if sharpness < (SOFTEST_DISC if disc else SOFTEST):
        return BLURRED
    unsure = disc and not (look.disc_crop or look.round_field)  # of where the disc is
    return UNUSUAL if far or unsure else 0

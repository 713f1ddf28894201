"""Learn detectors of lesions from a site's photographs, with or without masks.

A detector is Fisher's linear discriminant between some patches and ordinary ones: Σ⁻¹(m − m₀),
where Σ is the covariance of all patches. It is made once for each fold of the cross-fitting,
without that fold's patients, and once from all the patients. In shapes, F counts these fits, of
which the last is that of all patients. N counts the photographs, K the outcomes and D the values
of a patch.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from secondsite.errors import InputError
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.images.features import DescribedPhotos
from secondsite.learners.images.labels import learnable
from secondsite.learners.images.network import ON_RETINA, retina_mean
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import notice, status
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.lesions import lesion_share

SHRINKAGE = 5.0  # Σ gains this many times its own diagonal, which helps with another camera
COVARIANCE_PATCHES = 40_000  # about so many estimate Σ
MASKS = -1  # the source of a detector that was learned from masks


@dataclass(frozen=True)
class Detectors:
    """M detectors, in each of the F fits."""

    weights: np.ndarray  # (F, M, D)
    ordinary: np.ndarray  # (F, M, D) the mean patch m₀, at which a detector's score counts as 0
    source: np.ndarray  # (M,) the outcome from whose labels each was learned, or MASKS


@dataclass(frozen=True)
class Survey:
    """What a first pass over a site's photographs finds."""

    wholes: np.ndarray  # (N, D) the features of the whole pictures
    means: np.ndarray  # (N, D) the mean patch of each
    covariance: np.ndarray  # (D, D) of all patches; empty if the network chooses none


def survey(site: DescribedPhotos) -> Survey:
    """The arrays are made beforehand. Small ones that were kept from each photograph would lie
    between its large temporary ones, and keep the allocator from using that memory again."""
    network, size, rng = site.network, len(site.photos), np.random.default_rng(0)
    width = network.term_width
    count = -(-COVARIANCE_PATCHES // size) if network.settings.top_patches else 0
    wholes, means = np.empty((size, width)), np.empty((size, width))
    sample, filled = np.empty((count * size, width), np.float32), 0
    for index, (values, lit, whole) in enumerate(photo.patches for photo in site):
        wholes[index], means[index] = whole[0].numpy(), retina_mean(values, lit)[0].numpy()
        inside = np.flatnonzero(lit[0].numpy() > ON_RETINA)
        chosen = inside[rng.permutation(len(inside))[:count]]
        sample[filled : filled + len(chosen)] = values[0].numpy()[chosen]
        filled += len(chosen)
    patches, covariance = sample[:filled], np.empty((0, 0))
    if filled:
        patches -= patches.mean(0)
        covariance = (patches.T @ patches).astype(float) / filled
    return Survey(wholes, means, covariance)


def precision_of(covariance: np.ndarray) -> np.ndarray:
    """Return the inverse of the patches' covariance, after shrinking that to its diagonal."""
    spread = covariance.diagonal() + 1e-6 * covariance.diagonal().mean()
    return np.linalg.inv(covariance + SHRINKAGE * np.diag(spread))


def learn_detectors(site: DescribedPhotos, seen: Survey, used: np.ndarray) -> Detectors:
    """Return a detector of bright and of dark lesions for each outcome, and one for each kind of
    mask, if enough patients show it. `used` is (F, N), and says which photographs each fit may
    learn from."""
    labels, covariance = site.photos.labels, seen.covariance
    fits, width = len(used), site.network.term_width
    if not covariance.any() or site.network.reducer:  # pruned tokens have lost their places
        none = np.empty((fits, 0, width))
        return Detectors(none, none, np.empty(0, int))
    inverse = precision_of(covariance)
    outcomes = np.flatnonzero(learnable(site.photos))

    def mean_picture(chosen: np.ndarray) -> np.ndarray:
        weights = used[:, None] & chosen.T
        return weights @ seen.means / weights.sum(2, keepdims=True).clip(1)

    ill, well = (mean_picture(labels[:, outcomes] == value) for value in (1, 0))
    suspects, marked = _Means(fits, 2 * len(outcomes), width), _marked_patches(site, used, width)
    _add_suspects(suspects, site, (ill - well) @ inverse, labels[:, outcomes] == 1, used)
    everyone = mean_picture(np.ones((len(labels), 1), bool))
    ordinary = np.concatenate([well.repeat(2, 1), everyone.repeat(marked.counts.shape[1], 1)], 1)
    sums, counts = (
        np.concatenate(pair, 1)
        for pair in ((suspects.sums, marked.sums), (suspects.counts, marked.counts))
    )
    weights = (sums / counts.clip(1)[..., None] - ordinary) @ inverse * (counts > 0)[..., None]
    # Each score gets a variance of 1 among all patches, so that those of the folds are comparable.
    weights /= np.sqrt(((weights @ covariance) * weights).sum(2, keepdims=True)).clip(1e-12)
    source = np.r_[outcomes.repeat(2), np.full(marked.counts.shape[1], MASKS)]
    patients = np.array([len(each) for each in (*suspects.patients, *marked.patients)])
    found = patients >= site.photos.limits.min_patients
    return Detectors(weights[:, found], ordinary[:, found], source[found])


class _Means:
    """The sums and the counts of several sets of patches in each fit, and each set's patients."""

    def __init__(self, fits: int, sets: int, width: int) -> None:
        self.sums, self.counts = np.zeros((fits, sets, width)), np.zeros((fits, sets))
        self.patients: list[set[str]] = [set() for _ in range(sets)]  # in the last fit

    def add(self, fits: np.ndarray | int, which: int, patches: np.ndarray, patient: str) -> None:
        before = self.counts[-1, which]
        self.sums[fits, which] += patches.sum(0)
        self.counts[fits, which] += len(patches)
        if self.counts[-1, which] > before:
            self.patients[which].add(patient)


def _add_suspects(
    means: _Means, site: DescribedPhotos, first: np.ndarray, ill: np.ndarray, used: np.ndarray
) -> None:
    """Add the most suspicious patches of each photograph that has an outcome, the dark ones and
    the bright ones apart. `first` is (F, K, D), the discriminant of the mean patches."""
    detectors, count = torch.from_numpy(first).float(), site.network.settings.top_patches
    for photo, has, fits, patient in zip(site, ill, used.T, site.photos.patients, strict=True):
        values, (learning,) = photo.patches.values[0].numpy(), np.nonzero(fits)
        for outcome in np.flatnonzero(has).tolist():
            highest = photo.patches.highest(detectors[learning, outcome], count)[0].numpy()
            for fit, chosen in zip(learning.tolist(), highest, strict=True):
                bright = photo.bright[chosen]
                means.add(fit, 2 * outcome, values[chosen[~bright]], patient)
                means.add(fit, 2 * outcome + 1, values[chosen[bright]], patient)


def _marked_patches(site: DescribedPhotos, used: np.ndarray, width: int) -> _Means:
    """Return the means of the patches that touch a lesion, for each kind of mask."""
    masks, framing = site.photos.masks.to_list(), site.network.settings.framing
    photos, marked = site.photos, [{mask["kind"] for mask in each} for each in masks]
    patient, limit = patient_numbers(photos), photos.limits.min_patients
    kinds = [
        kind
        for kind in sorted(set().union(*marked))
        if count_patients(patient[[kind in each for each in marked]]) >= limit
    ]
    means = _Means(len(used), len(kinds), width)
    if not kinds:
        return means
    step = site.network.backbone.patch_embed.patch_size[0]
    each = zip(site, photos.paths, photos.patients, masks, used.T, strict=True)
    for photo, path, name, drawn, fits in each:
        if not drawn:
            continue
        with quiet_decoders():
            picture, box = framing.open(Path(path))
            for which, kind in enumerate(kinds):
                files = [Path(mask["path"]) for mask in drawn if mask["kind"] == kind]
                try:
                    lesions = torch.from_numpy(lesion_share(files, picture, framing, box))
                except InputError as fault:
                    notice("Some lesion masks cannot be used, and training goes on without them.")
                    status(str(fault))
                    continue
                touched = torch.nn.functional.max_pool2d(lesions[None], step).flatten(1) > 0
                touched &= photo.patches.lit > ON_RETINA
                means.add(fits, which, photo.patches.values[touched].numpy(), name)
    return means

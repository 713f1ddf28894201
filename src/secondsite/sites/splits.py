"""Split a site by patient, with a hash that is the same on every machine and in every release."""

import hashlib

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed

PARTS = ("train", "tune", "test")
TRAIN, TUNE, TEST = range(3)
PART_NAMES = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["tune", "tuning", "val", "valid", "validation"], TUNE),
    **dict.fromkeys(["test", "testing", "held_out"], TEST),
}
TRAIN_SHARE, TUNE_SHARE = 0.7, 0.1


def uniform_hash(patients: pl.Series, seed: int, purpose: str) -> np.ndarray:
    """Return a number in [0, 1) for each patient, from its id, the seed and the purpose alone."""
    digests = b"".join(
        hashlib.blake2b(f"{purpose}:{seed}:{patient}".encode(), digest_size=8).digest()
        for patient in patients
    )
    return (np.frombuffer(digests, ">u8") >> np.uint64(11)) / 2.0**53


def split(patients: pl.Series, seed: int, given: np.ndarray | None = None) -> np.ndarray:
    """Return TRAIN, TUNE or TEST for each entry, in the proportions 70, 10 and 20.

    If the site has a `given` split, that is kept. Where it has no tune part, one is taken from its
    train part.
    """
    draw = uniform_hash(patients, seed, "split")
    if given is None:
        return np.digitize(draw, [TRAIN_SHARE, TRAIN_SHARE + TUNE_SHARE])
    if (given == TUNE).any():
        return given
    return np.where(
        (given == TRAIN) & (draw < TUNE_SHARE / (TRAIN_SHARE + TUNE_SHARE)), TUNE, given
    )


def given_split(source: str, patients: pl.Series, names: pl.Series) -> np.ndarray:
    """Read a site's own split from its words for the parts. Each patient must be in one part."""
    names = names.fill_null("nothing").str.to_lowercase()
    if strays := set(names) - set(PART_NAMES):
        raise InputError(
            f"{source}: split holds {listed(sorted(strays))}. Make it train, tune or test."
        )
    parts = names.replace_strict(PART_NAMES)
    pairs = pl.DataFrame({"patient": patients, "part": parts}).unique()["patient"]
    if crossing := pairs.filter(pairs.is_duplicated()).n_unique():
        raise InputError(
            f"{source}: {crossing:,} patient(s) are in more than one part of the split. "
            "Keep each patient in one part, or remove the split."
        )
    return parts.to_numpy()


def fragment(patients: pl.Series, seed: int, count: int) -> np.ndarray:
    """Return which of `count` fragments each entry belongs to."""
    return (uniform_hash(patients, seed, "fragment") * count).astype(np.int64)

"""Mask each hospital's sums, so that only their total can be read.

This is the pairwise masking of Bonawitz et al. (CCS 2017). Two hospitals agree on a secret by
X25519, and expand it into a stream of numbers that one adds and the other subtracts. Among very
many, each does so with its neighbours on a ring, as in Bell et al. (CCS 2020). Those schemes' way
of recovering from a dropout is left out, so no mask can ever be taken off a part.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from secondsite.errors import InputError

NEIGHBOURS = 16  # on either side, so up to 33 hospitals all share secrets with each other
LARGEST = 2.0**51  # of one hospital's numbers, so that the total of 2,000 cannot overflow
WORD = np.dtype("<u8")  # a number is two of them: its whole part, and its fraction in 2⁻⁶⁴


class SumTooLarge(InputError, OverflowError):
    """A total is wrong, because a hospital's part was cut off. Newton's method steps back then."""


class Masks:
    """One hospital's secrets for one series of totals. They are never stored."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public_key = self._private.public_key().public_bytes_raw().hex()
        self._secrets: list[tuple[algorithms.AES, bool]] | None = None
        self._asked = set[bytes]()

    def agree(self, public_keys: Sequence[str]) -> None:
        """Make a secret with each neighbour among these keys, of which this hospital's is one."""
        ring = sorted(set(public_keys))
        if self._secrets is not None or len(ring) < len(public_keys):
            raise ValueError("the hospitals' keys are used once, and must all differ")
        place, everyone = ring.index(self.public_key), hashlib.sha256("".join(ring).encode())
        near = {ring[(place + step) % len(ring)] for step in range(-NEIGHBOURS, NEIGHBOURS + 1)}
        self._secrets = []
        for other in near - {self.public_key}:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other)))
            key = HKDF(hashes.SHA256(), 32, None, everyone.digest()).derive(shared)
            self._secrets.append((algorithms.AES(key), self.public_key < other))

    def masked(self, sums: np.ndarray, question: bytes) -> bytes:
        """Return the sums with their masks, which cancel only if all were asked this `question`.

        A question is answered once, since two answers under one mask would show their difference.
        One more number follows the sums, which is 1 if any of them was cut off at `LARGEST`.
        """
        nonce = hashlib.sha256(question).digest()[:16]
        if self._secrets is None or nonce in self._asked:
            raise ValueError("a question came twice, or before the hospitals' keys")
        if not np.isfinite(sums).all():
            raise ValueError("a sum is not finite")
        self._asked.add(nonce)
        numbers = _fixed_point(np.append(sums, (np.abs(sums) >= LARGEST).any()).astype(np.float64))
        zeros = bytes(numbers.nbytes)
        for secret, adds in self._secrets:
            mask = _numbers(Cipher(secret, modes.CTR(nonce)).encryptor().update(zeros))
            numbers = _plus(numbers, mask if adds else _negated(mask))
        return numbers.astype(WORD).tobytes()


def masked_size(shape: tuple[int, ...]) -> int:
    """Return how many bytes the masked sums of this shape take."""
    return 2 * WORD.itemsize * (math.prod(shape) + 1)


def total_of(parts: Iterable[bytes]) -> np.ndarray:
    """Return the total of all the hospitals' masked sums, unless a part was cut off."""
    numbers = unmasked(parts)
    if numbers[-1]:
        raise SumTooLarge(
            f"A hospital has a sum beyond {LARGEST:.0e}, which masked sums cannot carry. Have the "
            "hospitals look for a variable with huge values, and give it in a larger unit."
        )
    return numbers[:-1]


def unmasked(parts: Iterable[bytes]) -> np.ndarray:
    """Add up masked numbers. The result is noise unless every hospital's part is among them."""
    first, *others = map(_numbers, parts)
    for numbers in others:
        first = _plus(first, numbers)
    negative = first[0] >= 2**63
    whole, fraction = np.where(negative, _negated(first), first)
    return np.where(negative, -1.0, 1.0) * (whole + fraction / 2.0**64)


def _numbers(content: bytes) -> np.ndarray:
    return np.frombuffer(content, WORD).reshape(2, -1)


def _fixed_point(values: np.ndarray) -> np.ndarray:
    fraction, whole = np.modf(np.abs(values).clip(max=LARGEST))
    numbers = np.array([whole, fraction * 2.0**64]).astype(np.uint64)
    return np.where(values < 0, _negated(numbers), numbers)


def _plus(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add modulo 2¹²⁸."""
    total = one + other
    total[0] += total[1] < one[1]
    return total


def _negated(numbers: np.ndarray) -> np.ndarray:
    negated = -numbers
    negated[0] -= numbers[1] > 0
    return negated

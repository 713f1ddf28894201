"""Impute a patient's missing predictors from their other ones, as if all were jointly normal.

The model is a mean and a spread for each predictor, and their correlations. It needs no outcome and
no other patient, so it works for one patient at a new hospital.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secondsite.sites.records.levels import Name, category_numbers

MOST_IMPUTED = 250  # numbers and levels; the time for one patient grows with the cube of these
LEAST_SHRINKAGE = 0.02  # of the correlations towards 0, and so about their least eigenvalue
CHUNK_CELLS = 2**21


@dataclass(frozen=True)
class Imputer:
    """A multivariate normal distribution of L numbers and levels. A level is imputed as a share.

    An imputed value stays between its `lows` and `highs`, and a recorded one beyond them says no
    more about the others than one at their end.
    """

    names: tuple[Name, ...]
    means: tuple[float, ...]
    spreads: tuple[float, ...]
    correlations: tuple[tuple[float, ...], ...]
    lows: tuple[float, ...]
    highs: tuple[float, ...]

    def __post_init__(self) -> None:
        each = self.means, self.spreads, self.lows, self.highs, self.correlations
        if {len(one) for one in (*each, *self.correlations)} != {len(self.names)}:
            raise ValueError("its imputation model does not have one entry for each predictor")
        if not 0 < len(self.names) <= MOST_IMPUTED:
            raise ValueError(f"its imputation model must have 1 to {MOST_IMPUTED} predictors")
        matrix = np.array(self.correlations)
        in_order = min(self.spreads) > 0 and np.less_equal(self.lows, self.highs).all()
        if not (in_order and (matrix == matrix.T).all() and np.linalg.eigvalsh(matrix)[0] > 1e-6):
            raise ValueError("its imputation model is not that of a distribution")

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse of the correlations."""
        return np.linalg.inv(self.correlations)

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Return (N, L) values with each NaN replaced by its conditional mean.

        For standardised values z and the precision Λ, the missing ones are −Λ_mm⁻¹ Λ_mo z_o.
        """
        values = np.array(rows, np.float64)
        counts = np.isnan(values).sum(1)
        means, spreads, lows, highs = np.array([self.means, self.spreads, self.lows, self.highs])
        for count in np.unique(counts[counts > 0]).tolist():
            alike, size = np.flatnonzero(counts == count), max(1, CHUNK_CELLS // count**2)
            for at in np.split(alike, range(size, len(alike), size)):
                z = (values[at].clip(lows, highs) - means) / spreads
                lacking = np.nonzero(np.isnan(z))[1].reshape(-1, count)
                pull = np.take_along_axis(np.nan_to_num(z) @ self.precision, lacking, 1)
                among = self.precision[lacking[:, :, None], lacking[:, None, :]]
                z = -np.linalg.solve(among, pull[..., None])[..., 0]
                found = means[lacking] + spreads[lacking] * z
                values[at[:, None], lacking] = found.clip(lows[lacking], highs[lacking])
        return values

    def only(self, names: Sequence[str]) -> "Imputer":
        """Return the marginal distribution of these of its predictors, in their order."""
        place = {name.casefold(): at for at, name in enumerate(self.names)}
        kept = [place[name.casefold()] for name in names]
        means, spreads, lows, highs = (
            tuple(each[at] for at in kept)
            for each in (self.means, self.spreads, self.lows, self.highs)
        )
        matrix = np.array(self.correlations)[np.ix_(kept, kept)]
        return Imputer(tuple(names), means, spreads, _rows(matrix), lows, highs)


def usable_correlations(
    found: np.ndarray, rows: np.ndarray, names: Sequence[str]
) -> tuple[tuple[float, ...], ...]:
    """Make correlations that each rest on their own number of `rows` into those of a distribution.

    They are rounded, so that they do not give the sums away. They are then shrunk by the share of
    their squares that chance explains (Schäfer and Strimmer, Stat Appl Genet Mol Biol 2005;4:32).
    """
    found, variable = found.clip(-1, 1).round(2), category_numbers(names)
    between = (variable[:, None] != variable) & (rows > 0)
    chance = ((1 - found[between] ** 2) ** 2 / rows[between]).sum()
    shrinkage = np.clip(chance / ((found[between] ** 2).sum() + 1e-12), LEAST_SHRINKAGE, 1)
    matrix = found * (1 - np.where(variable[:, None] == variable, LEAST_SHRINKAGE, shrinkage))
    np.fill_diagonal(matrix, 1)
    values, vectors = np.linalg.eigh(matrix)
    matrix = vectors * values.clip(LEAST_SHRINKAGE) @ vectors.T
    matrix /= np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    return _rows(((matrix + matrix.T) / 2).round(5) + 0.0)


def _rows(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))

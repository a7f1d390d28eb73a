"""The outlying eigenvalues of a large Hessian, from its products with vectors.

This is the block Lanczos method (Golub and Underwood, 1977). Each block of products, less what is
known already, is the next block of an orthonormal basis. The directions of the largest and smallest
curvatures come into that basis first.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..memory import MOST_NUMBERS
from .mass_matrix import MOST_VECTORS
from .mass_matrix_fit import CUTOFF

_BLOCK = 16
"""The vectors of a block."""
_RECENT_BLOCKS = 3
"""It stops once the curvatures within so many blocks are all within the cutoff of one value."""


class Spectrum(NamedTuple):
    variances: np.ndarray
    """The inverse of each curvature's size."""
    directions: np.ndarray
    """A column for each."""
    typical: float
    """The variance in most directions, whether they are among those or not."""

    @property
    def is_whole(self) -> bool:
        return len(self.variances) == len(self.directions)


def spectrum(
    product: Callable[[np.ndarray], np.ndarray], size: int, random: np.random.Generator
) -> Spectrum | None:
    """Of the matrix whose ``product`` with a unit vector is given. None if one is not finite."""
    most = size if size**2 <= MOST_NUMBERS else MOST_VECTORS
    basis = np.zeros((most, size))
    products = np.zeros((most, size))
    block = random.standard_normal((_BLOCK, size))
    for start, stop in itertools.pairwise([*range(0, most, _BLOCK), most]):
        # The noise supplies new directions where the products have none left.
        block = block + 1e-6 * random.standard_normal(block.shape)
        basis[start:stop] = _orthonormal(block[: stop - start], basis[:start])
        block = np.array([product(vector) for vector in basis[start:stop]])
        if not np.isfinite(block).all():
            return None
        products[start:stop] = block
        # The latest blocks show the curvatures of what has not been found yet.
        first = max(stop - _RECENT_BLOCKS * _BLOCK, 0)
        rest = np.abs(np.linalg.eigvalsh(basis[first:stop] @ products[first:stop].T))
        if first >= _BLOCK and rest.max() < CUTOFF**2 * rest.min():
            break
    projected = basis[:stop] @ products[:stop].T
    curvatures, vectors = np.linalg.eigh((projected + projected.T) / 2)
    variances = 1 / np.maximum(np.abs(curvatures), 1e-10)
    typical = np.median(variances) if stop == size else 1 / np.median(rest)
    return Spectrum(variances, basis[:stop].T @ vectors, float(typical))


def _orthonormal(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Orthogonal to the ``known`` rows too. Twice is enough for that, in spite of rounding."""
    for _ in range(2):
        rows = rows - rows @ known.T @ known
        rows = np.linalg.qr(rows.T)[0].T
    return rows

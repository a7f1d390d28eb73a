"""What every fit of a covariance matrix needs."""

import numpy as np

_SPARE_DRAWS = 8
"""Beyond two for each coordinate, which alone would be very few in one or two dimensions."""


def draws_for_a_covariance(size: int) -> int:
    """The fewest independent draws that show one roughly, in so many dimensions."""
    return 2 * size + _SPARE_DRAWS


def cholesky_from_root(root: np.ndarray) -> np.ndarray:
    """That of ``root @ root.T``, which may span more digits than a matrix holds.

    A QR factorisation gives it without forming that product.
    """
    factor = np.linalg.qr(root.T)[1].T
    return factor * np.sign(np.diagonal(factor))

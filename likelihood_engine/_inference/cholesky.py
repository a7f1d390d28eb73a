"""A Cholesky factor, for a covariance that may span more digits than a matrix holds."""

import numpy as np


def cholesky_from_root(root: np.ndarray) -> np.ndarray:
    """That of ``root @ root.T``, by a QR factorisation, which never forms the product."""
    factor = np.linalg.qr(root.T)[1].T
    return factor * np.sign(np.diagonal(factor))

"""A mass matrix from draws and their gradients (Seyboldt, Carlson and Carpenter's nutpie).

For a normal posterior, the draws' covariance is the inverse of the gradients' covariance. Chains
that have not mixed make the first too narrow and the second too wide, and by the same amount. So
the geometric mean of the two is exact in every direction that the draws span, however few they are.

``deviations`` are draws less their chain's mean, and ``gradients`` are those at the same draws.
"""

import numpy as np

from ..covariance import cholesky_from_root
from .factors import shortened
from .mass_matrix import MOST_VECTORS, MassMatrix

_REGULARISATION = 1e-5
CUTOFF = 2.0
"""Both are nutpie's defaults. See ``_geometric_mean`` and ``MassMatrix.low_rank``."""
_FAIR_FIT = 4.0
"""The misfit below which a low-rank mass matrix is corrected, and not fitted afresh."""
_BOLDNESS = 1.25
"""A noisy coordinate's step, in its own widths. See ``with_longer_steps``."""
_MOST_SLOWING = 0.125
"""What all such steps may add to the sum that sets the step size, as a share of it."""
_ABSURD = 1e100
"""A coordinate's variance times its gradient's, which is about 1 in the posterior."""


def fit_mass_matrix(
    deviations: np.ndarray, gradients: np.ndarray, previous: MassMatrix
) -> MassMatrix:
    """Of the same form as the ``previous`` one."""
    # The chains take turns in the rows. An odd stride keeps them all, if there are 2, 4 or 8.
    stride = 1 if previous.is_dense else -(-len(deviations) // MOST_VECTORS) | 1
    deviations = deviations[::stride].astype(float)
    gradients = gradients[::stride].astype(float)
    if not deviations.any(axis=0).all():
        return previous._replace(factor=shortened(previous.factor))
    with np.errstate(over="ignore", invalid="ignore"):
        mismatch = np.mean(deviations**2, axis=0) * np.mean(gradients**2, axis=0)
    if not (mismatch < _ABSURD).all():  # The chains are still falling, and the fit would overflow.
        return previous
    if not previous.is_dense and previous.misfit(deviations, gradients) < _FAIR_FIT:
        return _corrected(deviations, gradients, previous)
    return _afresh(deviations, gradients, previous)


def with_longer_steps(
    mass_matrix: MassMatrix, is_noisy: np.ndarray, gradients: np.ndarray
) -> MassMatrix:
    """In a few coordinates among very many whose gradients are noisy, such as a field's roughness.

    The geometric mean takes that noise for narrowness. It leaves such a coordinate's whitened width
    as far above 1 as its whitened slope, and so the coordinate mixes slowly. The step size follows
    the sum of the fourth powers of all those slopes (Langmore et al., 2019), in which a few steep
    ones hardly count.
    """
    if mass_matrix.is_dense or not is_noisy.any():
        return mass_matrix
    factor = mass_matrix.factor.copy()
    stretched = 1 + mass_matrix.directions[is_noisy] ** 2 @ (mass_matrix.stretches**2 - 1)
    slopes = gradients[:, is_noisy].std(axis=0) * factor[is_noisy] * np.sqrt(stretched)
    steepest = (_MOST_SLOWING * len(is_noisy) / is_noisy.sum()) ** 0.25
    with np.errstate(all="ignore"):
        factor[is_noisy] *= np.fmax(np.minimum(_BOLDNESS * slopes, steepest / slopes), 1)
    return mass_matrix._replace(factor=factor)


def _afresh(deviations: np.ndarray, gradients: np.ndarray, previous: MassMatrix) -> MassMatrix:
    diagonal = _diagonal_fit(deviations, gradients)
    size = len(diagonal)
    guess = MassMatrix(diagonal, directions=np.zeros((size, 0)), stretches=np.zeros(0))
    variances, directions = _geometric_mean(deviations, gradients, guess, _REGULARISATION)
    if previous.is_dense:
        root = np.eye(size) + (directions * (np.sqrt(variances) - 1)) @ directions.T
        return MassMatrix(diagonal[:, None] * cholesky_from_root(root))
    # The diagonal is a compromise between the widest directions and the rest. Those get their own
    # stretches, so it is scaled to suit the rest.
    typical = np.median(variances)
    diagonal = diagonal * np.sqrt(typical)
    rank = len(previous.stretches)
    return MassMatrix.low_rank(diagonal, directions, variances / typical, rank, CUTOFF)


def _corrected(deviations: np.ndarray, gradients: np.ndarray, previous: MassMatrix) -> MassMatrix:
    """Few draws in many dimensions know less than a fair mass matrix, so they only correct it."""
    z = previous.whitened(deviations)
    slopes = previous.whitened_gradients(gradients)
    scales = _diagonal_fit(z, slopes)
    guess = _rescaled(previous, scales)
    # These would cancel if the posterior were normal and the guess right. What is left in a typical
    # direction is noise, so the draws must show twice as much to overrule the guess.
    residuals = z / scales + slopes * scales
    noise = np.median(np.linalg.svdvals(residuals)) ** 2 / len(z)
    weight = max(2 * noise, _REGULARISATION)
    variances, directions = _geometric_mean(deviations, gradients, guess, weight)
    # Noise has been allowed for, so the cutoff can be nearer.
    rank = len(previous.stretches)
    return MassMatrix.low_rank(guess.factor, directions, variances, rank, CUTOFF**0.5)


def _rescaled(mass_matrix: MassMatrix, scales: np.ndarray) -> MassMatrix:
    """With its diagonal times those scales, as far as its directions can bear.

    Unequal scales turn the directions. One that follows a narrow ridge would then cut across it.
    """
    common = np.median(np.log(scales))
    unequal = np.log(scales) - common
    squared_angles = unequal**2 @ mass_matrix.directions**2
    elongations = np.maximum(mass_matrix.stretches, 1 / mass_matrix.stretches)
    harm = np.max(squared_angles * elongations**2)
    bearable = unequal / np.sqrt(1 + 2 * harm)
    return mass_matrix._replace(factor=mass_matrix.factor * np.exp(common + bearable))


def _diagonal_fit(deviations: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Each coordinate's width, as the geometric mean of what its draws and its gradients give."""
    of_draws = np.sqrt(np.mean(deviations**2, axis=0))
    steepness = np.sqrt(np.mean(gradients**2, axis=0))
    steepness = np.where(steepness > 0, steepness, 1 / of_draws)
    return np.sqrt(of_draws / steepness)


def _geometric_mean(
    deviations: np.ndarray, gradients: np.ndarray, guess: MassMatrix, weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Its variances and their directions, in coordinates scaled by the diagonal of the ``guess``.

    The guess is added to both covariances with that ``weight``, and so decides where the draws are
    silent. All happens in the span of the draws, the gradients and the guess's own directions.
    """
    deviations = deviations / guess.factor
    gradients = gradients * guess.factor
    in_use = guess.directions[:, guess.stretches != 1].T
    basis, _ = np.linalg.qr(np.concatenate([deviations, gradients, in_use]).T)
    guessed_directions = basis.T @ guess.directions

    def covariance(rows: np.ndarray, guessed_variances: np.ndarray) -> np.ndarray:
        rows = rows @ basis
        guessed = guessed_directions * (guessed_variances - 1) @ guessed_directions.T
        return rows.T @ rows / len(rows) + weight * (np.eye(len(guessed)) + guessed)

    of_draws = covariance(deviations, guess.stretches**2)
    of_gradients = covariance(gradients, guess.stretches**-2)
    # This solves ``mean @ of_gradients @ mean == of_draws``.
    root = _power(of_gradients, 0.5)
    inverse_root = _power(of_gradients, -0.5)
    mean = inverse_root @ _power(root @ of_draws @ root, 0.5) @ inverse_root
    variances, vectors = np.linalg.eigh(mean)
    return np.maximum(variances, 1e-12), basis @ vectors


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-14) ** exponent) @ vectors.T

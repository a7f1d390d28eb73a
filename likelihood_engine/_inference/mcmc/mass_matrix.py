"""The mass matrix of all chains, kept as a change of coordinates.

Chains move with a unit mass in whitened coordinates ``z``, where the posterior is nearly a standard
normal. A step of ``z`` moves the position by ``L z``, which is the same as to use the inverse of
``L L'`` for the mass matrix (Neal, 2011, section 4.1).

With few coordinates ``L`` is a Cholesky factor. With many it is ``D (I + U (S - I) U')``: a
diagonal ``D``, stretched by the diagonal ``S`` along a few orthonormal directions ``U``.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .factors import MOST_DENSE, stretch, unit_factor

USUAL_RANK = MOST_DENSE
LARGE_RANK = 256
"""The directions that there is room for. Each number of them is a program to compile, so there are
few choices, and the unused ones have a stretch of 1."""
MOST_VECTORS = 768
"""The draws, or products with a Hessian, that directions come from. A fit's time is their cube."""


class MassMatrix(NamedTuple):
    """Its methods take one vector, or many as rows. ``xp`` is NumPy or JAX's."""

    factor: Any
    """The Cholesky factor, or the entries of ``D``."""
    directions: Any = None
    """The columns of ``U``."""
    stretches: Any = None
    """The entries of ``S``."""

    @classmethod
    def unit(cls, size: int, rank: int = USUAL_RANK) -> "MassMatrix":
        if size <= MOST_DENSE:
            return cls(unit_factor(size))
        if size <= LARGE_RANK:
            rank = size
        return cls(np.ones(size), np.zeros((size, rank)), np.ones(rank))

    @classmethod
    def low_rank(
        cls,
        diagonal: np.ndarray,
        directions: np.ndarray,
        variances: np.ndarray,
        rank: int,
        cutoff: float,
    ) -> "MassMatrix":
        """With the directions whose variances, under that diagonal, are furthest from 1.

        One that is within the factor ``cutoff`` of 1 may be noise, and is left out.
        """
        departures = np.abs(np.log(variances))
        count = min(rank, np.sum(departures > np.log(cutoff)))
        chosen = np.argsort(-departures)[:count]
        mass_matrix = cls.unit(len(diagonal), rank)
        mass_matrix.directions[:, :count] = directions[:, chosen]
        mass_matrix.stretches[:count] = np.sqrt(variances[chosen])
        return mass_matrix._replace(factor=diagonal)

    @property
    def is_dense(self) -> bool:
        return self.directions is None

    def _stretched(self, rows: Any, power: int, xp: Any) -> Any:
        """The rows times ``I + U (S ** power - I) U'``."""
        if self.is_dense or (xp is np and (self.stretches == 1).all()):
            return rows
        with jax.default_matmul_precision("highest"):
            along = xp.dot(rows, self.directions) * (self.stretches**power - 1)
            return rows + xp.inner(along, self.directions)

    def displacement(self, z: Any, xp: Any = jnp) -> Any:
        """``L z``, the change of position that a step of ``z`` makes."""
        return stretch(self.factor, self._stretched(z, 1, xp))

    def whitened(self, deviations: Any, xp: Any = np) -> Any:
        """The inverse of ``displacement``."""
        if self.is_dense:
            return xp.linalg.solve(self.factor, deviations.T).T
        return self._stretched(deviations / self.factor, -1, xp)

    def whitened_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients with respect to ``z``, from some with respect to the position."""
        if self.is_dense:
            return gradients @ self.factor
        return self._stretched(gradients * self.factor, 1, np)

    def unwhitened_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """The inverse of ``whitened_gradients``."""
        if self.is_dense:
            return np.linalg.solve(self.factor.T, gradients.T).T
        return self._stretched(gradients, -1, np) / self.factor

    @np.errstate(all="ignore")
    def misfit(self, deviations: np.ndarray, gradients: np.ndarray) -> float:
        """How far the whitened posterior is from a standard normal, for which this is 1.

        A standard normal's gradient points straight back to its centre. This is the median of
        ``1 / cos ** 2`` of the angle by which these miss that.
        """
        z = self.whitened(deviations)
        slopes = self.whitened_gradients(gradients)
        squared_lengths = np.sum(z**2, axis=1) * np.sum(slopes**2, axis=1)
        return float(np.median(squared_lengths / np.sum(z * slopes, axis=1) ** 2))

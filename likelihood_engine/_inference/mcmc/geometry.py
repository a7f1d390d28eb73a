"""The coordinates in which chains move, and what they learn about them from points and gradients.

The prior's coordinates are ``x``. A centring turns them into ``y``, where the mass matrix acts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._posterior import Amplitudes, Centring, Prior, quick_jit
from ..memory import IN_THE_CACHE
from .factors import fit_factor, unit_factor
from .mass_matrix import LARGE_RANK, MassMatrix
from .mass_matrix_fit import fit_mass_matrix, with_longer_steps

_LARGEST_BATCH = 64
"""Points are converted a batch at a time, so that one compiled program serves every count."""
_CLEARLY_LESS = 0.85
"""The non-centred form is taken if the widths' gradients vary by less than this share under it."""


class Converted(NamedTuple):
    y: Any
    amplitudes: Amplitudes
    in_y: Any
    """The gradient in ``y``, if the one that was given is in ``x``."""
    in_x: Any
    """The converse."""


class Fit(NamedTuple):
    geometry: "Geometry"
    misfit_before: float
    misfit: float
    """See ``MassMatrix.misfit``."""


class Geometry(NamedTuple):
    """Its methods take arrays with the coordinates last, and any axes before them."""

    prior: Prior
    moved: np.ndarray
    mass_matrix: MassMatrix
    centring: Centring | None

    def converted(self, x: np.ndarray, gradients: np.ndarray) -> Converted:
        flat = np.reshape([x, gradients], (2, -1, x.shape[-1]))
        size = int(np.clip(IN_THE_CACHE // flat[:, 0].size, 1, _LARGEST_BATCH))
        parts = []
        for start in range(0, flat.shape[1], size):
            batch = flat[:, np.minimum(start + np.arange(size), flat.shape[1] - 1)]
            arrays = jax.tree.map(lambda a: a.astype(self.prior.dtype), (self.centring, *batch))
            parts.append(_convert(self.prior, *arrays))
        return jax.tree.map(
            lambda *a: np.concatenate(a, dtype=float)[: flat.shape[1]].reshape(x.shape), *parts
        )

    def y_of(self, x: np.ndarray) -> np.ndarray:
        return self.converted(x, x).y if self.centring else x

    def gradients_in_x(self, x: np.ndarray, in_y: np.ndarray) -> np.ndarray:
        return self.converted(x, in_y).in_x if self.centring else in_y

    def unwhitened(self, x: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        """The gradients in ``x``, from those that chains have recorded there."""
        in_y = np.zeros(x.shape)
        if len(self.moved):
            rows = self.mass_matrix.unwhitened_gradients(whitened.reshape(-1, len(self.moved)))
            in_y[..., self.moved] = rows.reshape(whitened.shape)
        in_y[~np.isfinite(in_y)] = 0
        return self.gradients_in_x(x, in_y)

    def recentred(
        self, x: np.ndarray, in_x: np.ndarray, are_draws: bool = False
    ) -> tuple["Geometry", Any, Any]:
        """With a centring that suits those points. Also their ``y``, and the gradients in that."""
        if not self.centring:
            return self, x, in_x
        before = self.converted(x, in_x)
        size = self.prior.size
        flat = jax.tree.map(lambda a: a.reshape(-1, size), before)
        centring = self.centring.refitted(flat.amplitudes, flat.in_y, self.prior.is_centred)
        after = self._replace(centring=centring).converted(x, in_x)
        # The fit has noise, and the data may be unlike a normal measurement, as in the empty parts
        # of a field. With more coordinates than the mass matrix has directions to mend that, the
        # non-centred form may leave the widths freer.
        if are_draws and size > LARGE_RANK and (widths := self.prior.sets_a_width).any():
            other = self._replace(centring=Centring.none(size)).converted(x, in_x)
            if (_stiffness(other, widths) < _CLEARLY_LESS * _stiffness(after, widths)).all():
                centring = Centring.none(size)
                after = other
        # The mass matrix goes on meaning the same steps, at the usual widths of the prior.
        variances = np.median(flat.amplitudes.scale, axis=0) ** 2
        ratios = (1 + centring.precision * variances) / (1 + self.centring.precision * variances)
        factor = (self.mass_matrix.factor.T * np.sqrt(ratios[self.moved])).T
        mass_matrix = self.mass_matrix._replace(factor=factor)
        return self._replace(mass_matrix=mass_matrix, centring=centring), after.y, after.in_y

    def refitted(self, x: np.ndarray, in_x: np.ndarray) -> Fit:
        """To points of the shape ``(draws, chains, size)``, and the gradients there."""
        if not len(self.moved):
            return Fit(self, 1.0, 1.0)
        in_x = np.nan_to_num(in_x, posinf=0, neginf=0)
        old_y, _, in_old_y, _ = self.converted(x, in_x) if self.centring else (x, None, in_x, None)
        misfit_before = self.mass_matrix.misfit(self._rows(old_y), self._rows(in_old_y))

        geometry, y, in_y = self.recentred(x, in_x, are_draws=True)
        deviations = self._rows(y)
        gradients = self._rows(in_y)
        finite = np.where(np.isfinite(gradients), gradients, 0)
        fitted = fit_mass_matrix(deviations, finite, geometry.mass_matrix)
        misfit = fitted.misfit(deviations, gradients)
        fitted = with_longer_steps(fitted, self.prior.sets_a_width[self.moved], gradients)
        return Fit(geometry._replace(mass_matrix=fitted), misfit_before, misfit)

    def with_the_widths_of(self, x: np.ndarray) -> "Geometry":
        """With Stan's mass matrix, the inverse of the draws' covariance, if it is a dense one."""
        mass_matrix = self.mass_matrix
        if not mass_matrix.is_dense:
            return self
        # The fit is shrunk towards the present one, so that it does not fill in a narrow ridge.
        z = mass_matrix.whitened(self._rows(self.y_of(x)))
        correction = fit_factor(z, unit_factor(len(self.moved)))
        return self._replace(mass_matrix=MassMatrix(mass_matrix.factor @ correction))

    def _rows(self, values: np.ndarray) -> np.ndarray:
        """Each less its own chain's mean, so that chains in different modes do not widen a fit."""
        moved = values[..., self.moved]
        return (moved - moved.mean(axis=0)).reshape(-1, len(self.moved))


def _stiffness(converted: Converted, chosen: np.ndarray) -> np.ndarray:
    """The more a coordinate is tied to the others, the more its gradient varies."""
    return converted.in_y[..., chosen].reshape(-1, chosen.sum()).std(axis=0)


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _convert(prior: Prior, centring: Centring, x: jax.Array, gradients: jax.Array) -> Converted:
    def one(x: jax.Array, gradient: jax.Array) -> Converted:
        def of_x(x: jax.Array) -> tuple[jax.Array, Any]:
            y, log_jacobian, amplitudes = prior.to_centring(x, centring)
            return jnp.sum(gradient * y) - log_jacobian, (y, amplitudes)

        def of_y(y: jax.Array) -> jax.Array:
            x, log_jacobian = prior.from_centring(y, centring)
            return jnp.sum(gradient * x) + log_jacobian

        in_x, (y, amplitudes) = jax.grad(of_x, has_aux=True)(x)
        return Converted(y, amplitudes, jax.grad(of_y)(y), in_x)

    return jax.vmap(one)(x, gradients)

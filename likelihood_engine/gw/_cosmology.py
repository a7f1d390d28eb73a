"""Flat cosmologies, for the readers in NumPy and for the models in JAX."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._messages import choices
from ._densities import Number
from ._quadrature import unit_rule

FURTHEST = 100.0
_LIGHT_SPEED = 299792.458
_PHOTONS = 5.38915e-5
_DEGREE, _TABLE = 24, 2048


def namespace(*values: Any) -> Any:
    """NumPy, unless JAX is tracing. A reader must not start JAX, which fixes its devices."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


@functools.cache
def _series_rule() -> tuple[np.ndarray, np.ndarray]:
    """Values of ``log(1 + z)``, and the matrix from a function there to its Chebyshev series."""
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(_DEGREE + 1)
    return (points + 1) / 2 * np.log1p(FURTHEST), np.linalg.inv(
        chebyshev.chebvander(points, _DEGREE)
    )


@dataclasses.dataclass(frozen=True)
class Cosmology:
    """Flat, with dark energy whose equation of state is constant. Any field may be a parameter.

    Args:
        H0: In km/s/Mpc.
        Om0: The share of matter today.
        w0: It is -1 for a cosmological constant.
    """

    H0: Number
    Om0: Number
    w0: Number

    def expansion_rate(self, z: Any) -> Any:
        """``H(z) / H0``."""
        xp = namespace(z, self.Om0, self.w0)
        dark = (1 - self.Om0) * xp.exp(3 * (1 + self.w0) * xp.log1p(z))
        return xp.sqrt(self.Om0 * (1 + z) ** 3 + dark)

    def _at_nodes(self) -> tuple[np.ndarray, Any]:
        """The series' redshifts, and the comoving distance over the redshift there, in Mpc."""
        reach, (points, weights) = _series_rule()[0], unit_rule(64)
        z, along = np.expm1(reach), np.expm1(reach[:, None] * points)
        integral = reach * ((1 + along) / self.expansion_rate(along) * weights[None]).sum(axis=1)
        return z, _LIGHT_SPEED / self.H0 * integral / z

    def _interpolate(self, at_nodes: Any, z: Any) -> Any:
        """A series, unlike a table, needs no lookups when the cosmology is a parameter."""
        xp = namespace(z, at_nodes)
        first, *rest = (_series_rule()[1] * at_nodes[None]).sum(axis=1)
        if isinstance(at_nodes, np.ndarray):  # Python's floats take the precision of z.
            first, rest = float(first), list(map(float, rest))
        x = 2 / float(np.log1p(FURTHEST)) * xp.log1p(xp.clip(z, 0, FURTHEST)) - 1
        current = previous = 0.0
        for coefficient in reversed(rest):
            current, previous = coefficient + 2 * x * current - previous, current
        return first + x * current - previous

    def _comoving_over_z(self, z: Any) -> Any:
        ratio = self._at_nodes()[1]
        return namespace(z, ratio).exp(self._interpolate(namespace(ratio).log(ratio), z))

    def luminosity_distance(self, z: Any) -> Any:
        """In Mpc, up to a redshift of 100, and to better than 1e-6."""
        return (1 + z) * z * self._comoving_over_z(z)

    def distance_derivative(self, z: Any) -> Any:
        """``ddL/dz``, in Mpc."""
        return z * self._comoving_over_z(z) + (
            1 + z
        ) * _LIGHT_SPEED / self.H0 / self.expansion_rate(z)

    def log_comoving_volume(self, z: Any) -> Any:
        """``log(dVc/dz)``, in Gpc^3."""
        nodes, ratio = self._at_nodes()
        volume = 4e-9 * np.pi * _LIGHT_SPEED / self.H0 * ratio**2 / self.expansion_rate(nodes)
        xp = namespace(z, volume)
        tiny = float(np.finfo(np.float32 if xp is jnp else float).tiny)
        return self._interpolate(namespace(volume).log(volume), z) + 2 * xp.log(xp.maximum(z, tiny))

    def redshift(self, distance: Any) -> Any:
        """At a luminosity distance in Mpc. In JAX a table gives it, to about 1e-6."""
        grid = np.geomspace(1e-6, FURTHEST, _TABLE)
        table = self.luminosity_distance(grid)
        xp = namespace(distance, table)
        z = xp.exp(xp.interp(xp.log(distance), xp.log(table), np.log(grid)))
        if xp is jnp:
            return z
        z = z - (self.luminosity_distance(z) - distance) / self.distance_derivative(z)
        return np.where((distance > 0) & (distance <= table[-1]), z, np.nan)


@dataclasses.dataclass(frozen=True)
class _WithNeutrinos(Cosmology):
    """Planck's, with photons, two massless neutrinos and one of 0.06 eV."""

    def expansion_rate(self, z: Any) -> Any:
        def radiation(z: Any) -> Any:
            massive = (1 + (0.3173 * 357.912 / (1 + z)) ** 1.83) ** (1 / 1.83)
            return _PHOTONS * (1 + 0.22710731766 * 3.046 / 3 * (2 + massive))

        vacuum = 1 - self.Om0 - radiation(0.0)
        return namespace(z).sqrt(self.Om0 * (1 + z) ** 3 + radiation(z) * (1 + z) ** 4 + vacuum)


OF_THE_LVK = "Planck15_LAL"
"""That of the LVK's parameter estimation and injections."""
NAMED = {"Planck15": _WithNeutrinos(67.74, 0.3075, -1.0), OF_THE_LVK: Cosmology(67.9, 0.3065, -1.0)}


def cosmology_of(given: "Cosmology | str") -> Cosmology:
    if isinstance(given, Cosmology):
        return given
    if not isinstance(given, str) or given not in NAMED:
        raise ValueError(
            f"cosmology is {given!r}. Give a gw.Cosmology or a name. {choices(given, NAMED)}"
        )
    return NAMED[given]

"""The effective spins of isotropic spins with uniform magnitudes.

For a unit greatest magnitude, one spin's aligned part ``x`` has the density ``-log|x| / 2``, and
with its part ``r`` in the plane, ``r / (2 (x^2 + r^2))``. ``(1 + q) chi_eff`` is ``x1 + q x2``, so
each density here is one integral over ``x2``. It is split where the integrand has a spike or a
kink, and the tanh-sinh rule crowds its points towards those places.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._cosmology import namespace
from ._quadrature import tanh_sinh_rule

_TOGETHER = 2**12


def _over_the_second(
    xp: Any, integrand: Callable[..., Any], total: Any, q: Any, splits: list[Any], half: int
) -> Any:
    """The integral over ``x2`` of ``integrand(x1^2, x2^2)``, for arrays with two spare axes."""
    low, high = xp.clip((total - 1) / q, -1, 1), xp.clip((total + 1) / q, -1, 1)
    edges = xp.concatenate(
        [xp.clip(x, low, high) for x in (low, high, 0 * q, total / q, *splits)], -2
    )
    edges, (points, weights) = xp.sort(edges, axis=-2), tanh_sinh_rule(half)
    lengths = xp.diff(edges, axis=-2)
    second = edges[..., :-1, :] + lengths * points
    squares = (xp.clip(x**2, 1e-30, 1) for x in (total - q * second, second))
    return (lengths * weights * integrand(*squares)).sum(axis=(-2, -1))


def _in_pieces(function: Callable[..., Any], *given: Any) -> Any:
    """The log of a density, for any shape of arrays and in bounded memory."""
    xp = namespace(*given)
    arrays = xp.broadcast_arrays(*(xp.asarray(x, float) for x in given))
    flat = [x.reshape(-1, 1, 1) for x in arrays]
    step = _TOGETHER if xp is np else max(len(flat[0]), 1)
    with np.errstate(all="ignore"):
        parts = [
            function(xp, *(x[i : i + step] for x in flat)) for i in range(0, len(flat[0]), step)
        ]
        return xp.log(xp.concatenate([xp.zeros(0), *parts])).reshape(arrays[0].shape)[()]


def _require_a_magnitude(a_max: float) -> None:
    if not 0 < a_max <= 1:
        raise ValueError(f"a_max is {a_max}. Give a spin magnitude above 0 and up to 1.")


def chi_eff_prior(chi_eff: Any, q: Any, a_max: float = 1.0) -> Any:
    """``log p(chi_eff | q)`` for isotropic spins, uniform in magnitude up to ``a_max``."""
    _require_a_magnitude(a_max)

    def density(xp: Any, chi: Any, q: Any) -> Any:
        def both(first: Any, second: Any) -> Any:
            return xp.log(first) * xp.log(second) / 16

        return (
            _over_the_second(xp, both, (1 + q) * chi / a_max, q, [], 14) * (1 + q[:, 0, 0]) / a_max
        )

    return _in_pieces(density, chi_eff, q)


def precession_factor(q: Any) -> Any:
    return q * (3 + 4 * q) / (4 + 3 * q)


def chi_eff_chi_p_prior(chi_eff: Any, chi_p: Any, q: Any, a_max: float = 1.0) -> Any:
    """``log p(chi_eff, chi_p | q)`` for isotropic spins, uniform in magnitude up to ``a_max``."""
    _require_a_magnitude(a_max)

    def density(xp: Any, chi: Any, plane: Any, q: Any) -> Any:
        total, factor = (1 + q) * chi / a_max, precession_factor(q)
        radii = plane / a_max, plane / a_max / factor

        def either(*squares: Any) -> Any:
            """One spin sets ``chi_p``, and the other's part in the plane is anything less."""
            sizes = [x + r**2 for x, r in zip(squares, radii)]
            at = [xp.where(size < 1, r / (2 * size), 0) for size, r in zip(sizes, radii)]
            below = [xp.log(xp.minimum(size, 1) / x) / 4 for size, x in zip(sizes, squares)]
            return at[0] * below[1] + at[1] * below[0] / factor

        first, second = (xp.sqrt(xp.maximum(1 - r**2, 0)) for r in radii)
        splits = [second, -second, (total + first) / q, (total - first) / q]
        found = _over_the_second(xp, either, total, q, splits, 14) * (1 + q[:, 0, 0]) / a_max**2
        return xp.where(plane[:, 0, 0] > 0, found, 0)

    return _in_pieces(density, chi_eff, chi_p, q)

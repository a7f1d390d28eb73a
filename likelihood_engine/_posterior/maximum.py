"""The maximum of the posterior, and the normal that has its curvature."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import optimize

from .. import _distributed
from .._arguments import whole_number
from .._data.params import Params
from .._messages import listing
from .density import Density
from .faults import require_no_fault_in_the_prior
from .initial import find_starts, key_numbers
from .points import to_params
from .posterior import Posterior, density_of

_MOST_WITHOUT_GRADIENTS = 30
_STATIONARY = 0.05
"""Newton's step is shorter than this at a true maximum, in standard deviations and in probits."""


@dataclasses.dataclass(frozen=True)
class Maximum:
    params: Params
    log_density: float
    """The log likelihood plus the log prior of the parameters themselves, with no Jacobian."""
    names: tuple[str, ...]
    """Each element of each sampled parameter, such as ``"mu"`` and ``"weights[0]"``."""
    covariance: np.ndarray
    """Laplace's, in the order of ``names``. It is NaN for what is ``at_an_edge``."""
    at_an_edge: tuple[str, ...]
    """Parameters whose maximum is on a bound, a hard edge or a flat. The others' covariance is
    given with these held still."""


def maximise(posterior: Posterior, *, key: jax.Array, starts: int = 4) -> Maximum:
    """The highest of the maxima that are reached from that many starting points.

    It is the maximum in your own parameters, so under a uniform prior it is the likelihood's.
    """
    density = density_of(posterior)
    places = density.prior.places
    objective = _Objective(density)

    def gradients(points: np.ndarray) -> np.ndarray:
        return np.array([np.where(np.isfinite(f), g, np.nan) for f, g in map(objective, points)])

    require_no_fault_in_the_prior(density, np.random.default_rng(key_numbers(key)))
    points = find_starts(
        density, key_numbers(key), whole_number(starts, "starts", least=1), gradients
    )[0]
    ends = _distributed.lead(
        objective, lambda: [_descend(objective, x) for x in points.astype(float)]
    )
    x = min(ends, key=lambda x: objective(x)[0])
    density.require_enough_digits(x)
    hessian, jacobian, free = _curvature(density, x, objective(x)[1])
    if not free.all() and len(x) <= _MOST_WITHOUT_GRADIENTS:
        # A gradient cannot see a hard edge, and so stops at the first one that it meets.
        x = _distributed.lead(objective, functools.partial(_polish, objective, x))
        hessian, jacobian, free = _curvature(density, x, objective(x)[1])

    stuck = tuple(name for name, place in places.items() if not free[place].all())
    covariance = jacobian[:, free] @ np.linalg.solve(
        hessian[np.ix_(free, free)], jacobian[:, free].T
    )
    shapes = {leaf.name: leaf.shape for leaf in density.prior.structure.leaves}
    entries = [(name, index) for name in places for index in np.ndindex(shapes[name])]
    lost = np.array([name in stuck for name, _ in entries]) & (jacobian[:, ~free] != 0).any(axis=1)
    covariance[lost] = np.nan
    covariance[:, lost] = np.nan
    if stuck and _distributed.is_leader():
        warnings.warn(
            f"The posterior has no smooth peak in {listing(stuck)}: its maximum is on a bound, a "
            "hard edge or a flat. The covariance is NaN there. Sample it for their errors.",
            stacklevel=2,
        )
    names = tuple(f"{name}{list(index) or ''}" for name, index in entries)
    return Maximum(to_params(density.prior, x), -objective(x)[0], names, covariance, stuck)


@dataclasses.dataclass
class _Objective:
    density: Density

    @_distributed.announced
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log density, and its gradient. It is infinite where either is not finite."""
        point = self.density.everywhere(x.astype(self.density.likelihood.dtype))
        both = jax.device_get(_value_and_gradient(self.density, point))
        value, gradient = _distributed.from_leader(both)
        if np.isfinite(value) and np.isfinite(gradient).all():
            return float(value), gradient.astype(float)
        return np.inf, np.zeros(len(x))


def _polish(objective: _Objective, x: np.ndarray) -> np.ndarray:
    options = {"adaptive": True, "xatol": 1e-8, "fatol": 1e-8}
    for _ in range(3):
        minimum = optimize.minimize(
            lambda x: objective(x)[0], x, method="Nelder-Mead", options=options
        )
        x = _descend(objective, minimum.x)
    return x


def _descend(objective: _Objective, x: np.ndarray) -> np.ndarray:
    """L-BFGS, begun afresh for as long as that helps."""
    value = objective(x)[0]
    for _ in range(20):
        # The line search can back away from a high wall, but not from an infinite one.
        def walled(x: np.ndarray, wall: float = value + 1 + abs(value)) -> tuple[float, np.ndarray]:
            there, gradient = objective(x)
            return (there if there < np.inf else wall), gradient

        options = {"ftol": 1e-15, "gtol": 1e-9, "maxcor": 30, "maxiter": 2000}
        end = optimize.minimize(walled, x, jac=True, method="L-BFGS-B", options=options).x
        gain = value - objective(end)[0]
        if gain > 0:
            x = end
            value = value - gain
        if not gain > 1e-6:
            break
    return x


def _curvature(density: Density, x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, ...]:
    """The Hessian, the parameters' derivatives by ``x``, and the coordinates at a smooth peak."""
    point = density.everywhere(x.astype(density.likelihood.dtype))
    hessian, jacobian = (np.asarray(a, float) for a in _second_order(density, point))
    diagonal = np.diagonal(hessian)
    with np.errstate(all="ignore"):
        # Towards a bound the density levels off as a normal's tail, where Newton's step is 1 / x.
        reach = np.where(density.prior.is_unbounded, np.inf, _STATIONARY * diagonal)
        free = np.abs(gradient) < np.minimum(_STATIONARY * np.sqrt(diagonal), reach)
    free &= np.isfinite(diagonal) & (np.abs(jacobian).max(axis=0) > 0)
    while free.any():
        scale = np.sqrt(diagonal[free])
        scaled = np.nan_to_num(hessian[np.ix_(free, free)]) / np.outer(scale, scale)
        values, vectors = np.linalg.eigh(scaled)
        if values[0] > 100 * np.finfo(density.likelihood.dtype).eps:
            break
        free[np.flatnonzero(free)[np.abs(vectors[:, 0]) > np.abs(vectors[:, 0]).max() / 3]] = False
    return _distributed.from_leader((hessian, jacobian, free))


def _minus_log_density(density: Density, x: jax.Array) -> jax.Array:
    params = density.prior.constrain(x)[0]
    log_prior = density.prior.unconstrain(density.prior.structure.by_name(params))[1].sum()
    return -(log_prior + density.likelihood.log_likelihood(params))


_value_and_gradient = jax.jit(jax.value_and_grad(_minus_log_density, argnums=1))


@jax.jit
def _second_order(density: Density, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def flat(x: jax.Array) -> jax.Array:
        values = density.prior.structure.by_name(density.prior.constrain(x)[0])
        return jnp.concatenate([values[name].ravel() for name in density.prior.places])

    def column(direction: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(lambda x: _minus_log_density(density, x)), (x,), (direction,))[1]

    return lax.map(column, jnp.eye(len(x), dtype=x.dtype)), jax.jacfwd(flat)(x)

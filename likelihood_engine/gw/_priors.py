"""The priors of the standard models. Their regions are built in, so samplers meet no wall."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

_LEAST_VARIANCE = 0.005


def _greatest_variance(mean: Any) -> Any:
    """The variance at which the smaller shape parameter of a Beta with this mean reaches 1."""
    nearer = 0.5 - abs(mean - 0.5)
    return nearer**2 * (1 - nearer) / (1 + nearer)


class _SpinMean(dist.Distribution):
    """The Beta's mean, weighted by the range of variance that it leaves."""

    _least = float(np.sort(np.roots([-1, 1, -_LEAST_VARIANCE, -_LEAST_VARIANCE]))[1])
    _grid = np.linspace(_least, 1 - _least, 2001)
    _mass = np.cumsum(np.r_[0, _greatest_variance((_grid[1:] + _grid[:-1]) / 2) - _LEAST_VARIANCE])
    support = dist.constraints.interval(_least, 1 - _least)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        area = self._mass[-1] * (self._grid[1] - self._grid[0])
        return jnp.log(jnp.maximum(_greatest_variance(value) - _LEAST_VARIANCE, 0) / area)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        quantiles = jax.random.uniform(key, sample_shape)
        return jnp.interp(quantiles, self._mass / self._mass[-1], self._grid)


def _uniform(**ranges: tuple[float, float]) -> dict[str, Any]:
    return {name: dist.Uniform(float(low), float(high)) for name, (low, high) in ranges.items()}


def gwtc3_prior() -> dict[str, Any]:
    """Uniform over the standard ranges, where both Beta shape parameters exceed 1."""
    return {
        **_uniform(alpha=(-4, 12), beta=(-2, 7), mmin=(2, 10), mmax=(30, 100), lam=(0, 1)),
        **_uniform(mpp=(20, 50), sigpp=(1, 10), delta_m=(0, 10)),
        "mu_chi": _SpinMean(),
        "sigma_chi": lambda p: dist.Uniform(_LEAST_VARIANCE, _greatest_variance(p["mu_chi"])),
        **_uniform(xi_spin=(0, 1), sigma_spin=(0.1, 4), lamb=(-10, 10)),
    }


def gwtc4_prior() -> dict[str, Any]:
    """Uniform over the standard ranges, the mixture's simplex and ``3 < mlow_2 < mlow_1 < 10``."""
    to_masses = dist.transforms.AffineTransform(3.0, 7.0, domain=dist.constraints.unit_interval)
    return {
        **_uniform(alpha_1=(-4, 12), alpha_2=(-4, 12), break_mass=(20, 50)),
        **_uniform(mpp_1=(5, 20), sigpp_1=(0, 10), mpp_2=(25, 60), sigpp_2=(0, 10)),
        "lam_0": dist.Beta(1.0, 2.0),
        "lam_1": lambda p: dist.Uniform(0.0, 1 - p["lam_0"]),
        "mlow_1": dist.TransformedDistribution(dist.Beta(2.0, 1.0), to_masses),
        "mlow_2": lambda p: dist.Uniform(3.0, p["mlow_1"]),
        **_uniform(delta_m_1=(0, 10), delta_m_2=(0, 10), beta=(-2, 7)),
        **_uniform(mu_chi=(0, 1), sigma_chi=(0.005, 1), xi_spin=(0, 1), mu_spin=(-1, 1)),
        **_uniform(sigma_spin=(0.1, 4), lamb=(-10, 10)),
    }

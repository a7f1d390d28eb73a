"""A likelihood and a prior, in the forms that samplers take."""

import functools
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._arguments import whole_number
from .._likelihood import Likelihood
from .density import Density
from .initial import find_starts
from .prior import Prior

_DATA_KEY = "likelihood"


class Posterior:
    """The posterior density on a flat, unconstrained vector.

    Args:
        likelihood: The likelihood.
        prior: For each parameter a NumPyro distribution, a fixed value, or a function of the
            earlier parameters that returns either. It has the parameters' own structure.
    """

    def __init__(self, likelihood: Likelihood, prior: Any) -> None:
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood is a {type(likelihood).__name__}. Give a Likelihood.")
        self.likelihood = likelihood
        self._density = Density(likelihood._program, Prior(likelihood._program.structure, prior))

    @property
    def dim(self) -> int:
        """The length of the unconstrained vector."""
        return self._density.prior.size

    @property
    def data(self) -> dict[str, Any]:
        """What flowMC's ``Sampler.sample`` takes as data: the placed samples."""
        return {_DATA_KEY: self.likelihood._rows}

    def logpdf(self, x: jax.Array, data: Mapping[str, Any]) -> jax.Array:
        """The log density of ``x``, Jacobian included, in flowMC's signature."""
        if not isinstance(data, Mapping) or _DATA_KEY not in data:
            raise ValueError("data does not hold the samples. Give posterior.data.")
        return self._density(jnp.asarray(x, float), data[_DATA_KEY])

    def potential_fn(self, x: jax.Array) -> jax.Array:
        """Minus the log density of ``x``, for NumPyro's ``NUTS(potential_fn=...)``."""
        return -self.logpdf(x, self.data)

    def initial(self, key: jax.Array, chains: int) -> jax.Array:
        """``(chains, dim)`` points with finite value and gradient, within the variance limit."""
        count = whole_number(chains, "chains", least=1)
        return jnp.asarray(find_starts(self._density, self.likelihood._rows, key, count))

    def to_params(self, x: jax.Array) -> Any:
        """The parameters at ``x``, which may have leading batch axes."""
        convert: Any = lambda point: self._density.prior.constrain(point)[0]  # noqa: E731
        points = jnp.asarray(x, float)
        return functools.reduce(lambda f, _: eqx.filter_vmap(f), points.shape[:-1], convert)(points)

    def __repr__(self) -> str:
        return f"Posterior of {', '.join(self._density.prior.places)} on a {self.likelihood!r}"

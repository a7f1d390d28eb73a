"""A likelihood and a prior, in the forms that samplers take."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from .._arguments import whole_number
from .._likelihood import Likelihood, core_of
from .._snapshots import Snapshot, require_unchanged, unseal
from .density import Density
from .initial import find_starts
from .prior import Prior

_DATA_KEY = "likelihood"


class Posterior:
    """The posterior density on a flat, unconstrained vector.

    Like a likelihood, it is fixed when it is built, and can be pickled and copied.

    Args:
        likelihood: The likelihood.
        prior: For each parameter a NumPyro distribution, a fixed value, or a function of the
            earlier parameters that returns either. It has the parameters' own structure.
    """

    def __init__(self, likelihood: Likelihood, prior: Any) -> None:
        core = core_of(likelihood)
        with jax.enable_x64(bool(core.dtype == jnp.float64)):
            self._density = Density(core, Prior(core.structure, prior))
            self._likelihood, self._prior = likelihood, Snapshot(prior)

    @property
    def likelihood(self) -> Likelihood:
        return self._likelihood

    @property
    def dim(self) -> int:
        """The length of the unconstrained vector."""
        return self._density.prior.size

    @property
    def data(self) -> dict[str, Any]:
        """What flowMC's ``Sampler.sample`` takes as data: the placed samples."""
        return {_DATA_KEY: self._density.likelihood}

    def logpdf(self, x: jax.Array, data: Mapping[str, Any]) -> jax.Array:
        """The log density of ``x``, Jacobian included, in flowMC's signature."""
        if not isinstance(data, Mapping) or _DATA_KEY not in data:
            raise ValueError("data does not hold the samples. Give posterior.data.")
        return Density(data[_DATA_KEY], self._density.prior)(jnp.asarray(x, float))

    def potential_fn(self, x: jax.Array) -> jax.Array:
        """Minus the log density of ``x``, for NumPyro's ``NUTS(potential_fn=...)``."""
        return -self.logpdf(x, self.data)

    def initial(self, key: jax.Array, chains: int) -> jax.Array:
        """``(chains, dim)`` points with finite value and gradient, within the variance limit."""
        count = whole_number(chains, "chains", least=1)
        return jnp.asarray(find_starts(self._density, key, count))

    def to_params(self, x: jax.Array) -> Any:
        """The parameters at ``x``, which may have leading batch axes."""
        convert: Any = lambda point: self._density.prior.constrain(point)[0]  # noqa: E731
        points = jnp.asarray(x, float)
        return functools.reduce(lambda f, _: eqx.filter_vmap(f), points.shape[:-1], convert)(points)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._prior.sealed(self._density.prior.fingerprint, self._likelihood),)

    def __repr__(self) -> str:
        return f"Posterior of {', '.join(self._density.prior.places)} on a {self.likelihood!r}"


def density_of(posterior: Posterior) -> Density:
    """What the layers above work with. It is no part of the public interface."""
    if not isinstance(posterior, Posterior):
        raise TypeError("This needs a Posterior. Build one with Posterior(likelihood, prior).")
    return posterior._density  # noqa: SLF001


def _unpickle(sealed: dict[str, Any]) -> Posterior:
    with jax.enable_x64(bool(core_of(sealed["rest"]).dtype == jnp.float64)):
        prior, likelihood = unseal(sealed, "posterior")
    built = Posterior(likelihood, prior)
    require_unchanged(sealed, density_of(built).prior.fingerprint, "posterior")
    return built

"""A likelihood and a prior, in the forms that samplers take."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from .._arguments import whole_number
from .._likelihood import Likelihood, core_of
from .._snapshots import Snapshot, require_unchanged, unseal
from . import points
from .density import Density
from .initial import find_starts, key_numbers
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
        return jnp.asarray(find_starts(self._density, key, count)[0])

    def to_params(self, x: jax.Array) -> Any:
        """The parameters at ``x``, which may have leading batch axes."""
        return points.to_params(self._density.prior, x)

    def from_params(self, params: Any) -> jax.Array:
        """The inverse of ``to_params``. The parameters may have leading batch axes."""
        return points.from_params(self._density.prior, params)

    def log_prior(self, params: Any) -> jax.Array:
        """The log prior density of the parameters themselves, with no Jacobian.

        It is ``-inf`` outside the prior's support. The parameters may have leading batch axes.
        """
        return points.log_prior(self._density.prior, params)

    def sample_prior(self, key: jax.Array, n: int) -> Any:
        """``n`` draws from the prior, as parameters with a leading axis."""
        key_numbers(key)
        return points.sample_prior(self._density.prior, key, whole_number(n, "n", least=1))

    def from_unit_cube(self, u: jax.Array) -> Any:
        """The parameters for ``dim`` numbers in [0, 1]. Uniform numbers give draws of the prior.

        This is what nested samplers call the prior transform. ``u`` may have leading batch axes.
        """
        return points.from_unit_cube(self._density.prior, u)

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

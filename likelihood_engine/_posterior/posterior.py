"""A likelihood and a prior, in the forms that samplers take."""

import dataclasses
import functools
import inspect
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from .._arguments import whole_number
from .._data.params import Params, Structure
from .._engine import offer_all_cores
from .._likelihood import Likelihood, core_of
from .._messages import listing
from .._store.pickles import Snapshot, require_unchanged, unseal
from . import points
from .density import Density
from .entries import Entries, hyperparameter_leaves
from .initial import find_starts, key_numbers
from .numpyro_model import Converted, convert
from .observations import Observed
from .prior import Prior
from .product import Product, by_name
from .sites import SiteEntries, as_a_prior

Factor: TypeAlias = Likelihood | Callable[[Params], jax.typing.ArrayLike]
Priors: TypeAlias = Distribution | Callable[..., Any] | Params
"""One prior, a NumPyro model, or a pytree of priors that is like the parameters."""
_DATA_KEY = "likelihood"


class Posterior:
    """The posterior density on a flat, unconstrained vector.

    Like a likelihood, it is fixed when it is built, and can be pickled and copied.

    Args:
        likelihood: A likelihood. Or a list or dict of likelihoods and of plain functions
            ``params -> log factor``, which are multiplied. A dict's keys name them in the result.
        prior: For each parameter a NumPyro distribution, a fixed value, or a function of the
            earlier parameters that returns either. It has the parameters' own structure. Or a
            NumPyro model of no arguments, which returns the parameters.
        hyperparameters: The priors of further parameters, by name. They are sampled and stored,
            and entries of ``prior`` may depend on them, but no model or factor sees them.
    """

    _plates: Mapping[str, list[str | None]] = types.MappingProxyType({})
    _converted: Converted | None = None

    def __init__(
        self,
        likelihood: Likelihood | Sequence[Factor] | Mapping[str, Factor],
        prior: Priors,
        *,
        hyperparameters: Mapping[str, Priors] | None = None,
    ) -> None:
        named = by_name(likelihood)
        hyperparameters = hyperparameters or {}
        self._likelihoods = {n: x for n, x in named.items() if isinstance(x, Likelihood)}
        self._is_alone = isinstance(likelihood, Likelihood)
        with _precision_of(self._likelihoods):
            product = Product.of(named, [], not self._is_alone)
            if _is_a_model(prior):
                if hyperparameters:
                    raise ValueError(
                        "prior is a NumPyro model. Make the hyperparameters its sites."
                    )
                sites, leaves, rest = as_a_prior(prior, product.structure)
            else:
                leaves = hyperparameter_leaves(hyperparameters, product.structure)
                if isinstance(prior, Mapping) and (twice := [x for x in leaves if x in prior]):
                    raise ValueError(f"{listing(twice)} is in prior and hyperparameters. Keep one.")
            product = dataclasses.replace(product, hyperparameters=tuple(leaves))
            whole = Structure.from_tree(
                product.beside_hyperparameters(leaves, product.structure.as_tree())
            )
            if _is_a_model(prior):
                entries: Entries = SiteEntries(whole, sites, rest)
                self._plates = sites.dims
            else:
                entries = Entries(whole, product.beside_hyperparameters(hyperparameters, prior))
            self._density = Density(product, Prior(whole, entries))
        factors = {name: x for name, x in named.items() if name not in self._likelihoods}
        self._functions = Snapshot((prior, factors, hyperparameters))

    @classmethod
    def from_numpyro(cls, model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self:
        """The posterior of a NumPyro model that is called with those arguments.

        Its latent sites are the prior. An observed site whose terms are independent becomes
        ``Rows`` on the devices, and any other a plain factor. Printing it says which went where.
        """
        if not callable(model):
            raise TypeError(f"model is a {type(model).__name__}. Give a NumPyro model's function.")
        offer_all_cores()
        built = object.__new__(cls)
        bound = functools.partial(model, *args, **kwargs)
        built._functions = Snapshot(bound)
        with jax.set_mesh(None):
            built._converted = converted = convert(bound)
        built._density = converted.density
        built._likelihoods = converted.likelihoods
        built._plates = converted.dims
        built._is_alone = len(built._likelihoods) < 2
        return built

    @property
    def likelihood(self) -> Any:
        """The likelihood. In a joint analysis it is a dict of them by name, without the factors.

        Of a NumPyro model it is what went onto the devices: None, one likelihood, or such a dict.
        """
        return (
            next(iter(self._likelihoods.values()), None)
            if self._is_alone
            else dict(self._likelihoods)
        )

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
        return jnp.asarray(find_starts(self._density, key_numbers(key), count)[0])

    def to_params(self, x: jax.Array) -> Params:
        """The parameters at ``x``, which may have leading batch axes.

        Here and below, any hyperparameters are further entries of the parameters' dict.
        Parameters that are no dict then stand beside them, under ``"params"``.
        """
        return points.to_params(self._density.prior, x)

    def from_params(self, params: Params) -> jax.Array:
        """The inverse of ``to_params``. The parameters may have leading batch axes."""
        return points.from_params(self._density.prior, params)

    def log_likelihood(self, params: Params) -> jax.Array:
        """The sum of all the log likelihoods and factors, for one set of parameters."""
        product = self._density.likelihood
        if product.hyperparameters and isinstance(params, Mapping):
            params = dict.fromkeys(product.hyperparameters) | dict(params)
        return product.log_likelihood(params)

    def log_prior(self, params: Params) -> jax.Array:
        """The log prior density of the parameters themselves, with no Jacobian.

        It is ``-inf`` outside the prior's support. The parameters may have leading batch axes.
        """
        return points.log_prior(self._density.prior, params)

    def sample_prior(self, key: jax.Array, n: int) -> Params:
        """``n`` draws from the prior, as parameters with a leading axis."""
        key_numbers(key)
        return points.sample_prior(self._density.prior, key, whole_number(n, "n", least=1))

    def from_unit_cube(self, u: jax.Array) -> Params:
        """The parameters for ``dim`` numbers in [0, 1]. Uniform numbers give draws of the prior.

        This is what nested samplers call the prior transform. ``u`` may have leading batch axes.
        """
        return points.from_unit_cube(self._density.prior, u)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._converted:
            is_x64 = bool(self._density.likelihood.dtype == jnp.float64)
            return _unpickle_numpyro, (self._functions.sealed(self._density.fingerprint, is_x64),)
        return _unpickle, (self._functions.sealed(self._density.fingerprint, self.likelihood),)

    def __repr__(self) -> str:
        if self._converted:
            return "\n".join(["Posterior of a NumPyro model", *self._converted.account])
        lead = f"Posterior of {', '.join(self._density.prior.places)} on"
        if not self._density.likelihood.is_joint:
            return f"{lead} a {self.likelihood!r}"
        factors = [f"{name}: a factor" for name, _ in self._density.likelihood.factors]
        return "\n".join([lead, *(f"{n}: {x!r}" for n, x in self._likelihoods.items()), *factors])


def density_of(posterior: Posterior) -> Density:
    """What the layers above work with. It is no part of the public interface."""
    if not isinstance(posterior, Posterior):
        raise TypeError("This needs a Posterior. Build one with Posterior(likelihood, prior).")
    return posterior._density  # noqa: SLF001


def likelihoods_of(posterior: Posterior) -> dict[str, Likelihood]:
    """By the names that a result gives them."""
    return posterior._likelihoods  # noqa: SLF001


def plates_of(posterior: Posterior) -> Mapping[str, list[str | None]]:
    return posterior._plates  # noqa: SLF001


def observed_sites_of(posterior: Posterior) -> dict[str, Observed]:
    converted = posterior._converted  # noqa: SLF001
    return converted.observed if converted else {}


def require_agreement_at(posterior: Posterior, points: np.ndarray) -> None:
    """With NumPyro, for a model whose build found no point at which to compare the two."""
    if converted := posterior._converted:  # noqa: SLF001
        converted.agreement.require_at(converted.density, points)


def _is_a_model(prior: Any) -> bool:
    """A prior that depends on earlier parameters is a function too, but takes an argument."""
    if not callable(prior) or isinstance(prior, Distribution | eqx.Module):
        return False
    try:
        inspect.signature(prior).bind()
    except TypeError:
        return False
    return True


def _unpickle_numpyro(sealed: dict[str, Any]) -> Posterior:
    function, is_x64 = unseal(sealed, "posterior")
    with jax.enable_x64(is_x64):
        built = Posterior.from_numpyro(pickle.loads(function))
    require_unchanged(sealed, density_of(built).fingerprint, "posterior")
    return built


def _precision_of(likelihoods: Mapping[str, Likelihood]) -> Any:
    return jax.enable_x64(bool(core_of(next(iter(likelihoods.values()))).dtype == jnp.float64))


def _unpickle(sealed: dict[str, Any]) -> Posterior:
    functions, likelihoods = unseal(sealed, "posterior")
    with _precision_of(by_name(likelihoods)):
        prior, factors, hyperparameters = pickle.loads(functions)
    given = likelihoods | factors if isinstance(likelihoods, dict) else likelihoods
    built = Posterior(given, prior, hyperparameters=hyperparameters)
    require_unchanged(sealed, density_of(built).fingerprint, "posterior")
    return built

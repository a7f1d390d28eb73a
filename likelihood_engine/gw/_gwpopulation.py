"""Model functions that were written for gwpopulation."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._likelihood import mark_rate_volume
from ._quadrature import unit_rule
from ._redshift import LOCAL_RATE

_NODES = 32


def from_gwpopulation(*factors: Callable[..., Any]) -> Callable[[Any, Any], jax.Array]:
    """A model from gwpopulation's ``density(dataset, **parameters)`` functions, multiplied.

    Call ``gwpopulation.set_backend("jax")`` first, and build its classes with ``cache=False``.
    As in gwpopulation, each factor gets the parameters that it names, and the dataset has
    ``mass_1`` for the source-frame primary mass. A factor may also be a whole ``Model`` or
    ``CosmoModel``, which takes ``luminosity_distance`` and columns that end in ``_detector``.
    """
    if not factors:
        raise ValueError("Give at least one of gwpopulation's model functions.")
    for factor in (part for whole in factors for part in getattr(whole, "models", [whole])):
        if getattr(factor, "cache", False):
            raise ValueError(
                f"{type(factor).__name__} caches by array shape. Build it with cache=False."
            )

    def model(params: Mapping[str, Any], sample: Mapping[str, Any]) -> jax.Array:
        library = sys.modules.get("gwpopulation.utils")
        if library is not None and library.xp is not jnp:
            raise ValueError('gwpopulation is not using JAX. Call gwpopulation.set_backend("jax").')
        dataset = {name: value[None] for name, value in sample.items()}
        if "mass_1_source" in dataset:
            dataset["mass_1"] = dataset["mass_1_source"]
        quick = list(map(_with_quadrature, factors))
        densities = [_density(factor, dataset, params) for factor in quick]
        total = jnp.sum(jnp.log(jnp.stack([jnp.reshape(density, ()) for density in densities])))
        for whole in quick:
            for law in (x for x in getattr(whole, "models", [whole]) if hasattr(x, "psi_of_z")):
                _mark_its_volume(law, whole, dataset, params)
        return total

    return model


def _mark_its_volume(
    law: Any, whole: Any, dataset: dict[str, Any], params: Mapping[str, Any]
) -> None:
    if hasattr(whole, "detector_frame_to_source_frame"):
        dataset = whole.detector_frame_to_source_frame(dataset, **params)[0]
    own = _arguments(law, params)
    # Its normaliser is in Mpc^3.
    volume = 1e-9 * law.normalisation(own) / law.psi_of_z(redshift=jnp.zeros(()), **own)
    mark_rate_volume(dataset["redshift"], jnp.log(law(dataset, **own)), jnp.log(volume), LOCAL_RATE)


class _Distances:
    """One of wcosmo's flat cosmologies, with its distances by quadrature of its own ``1 / E(z)``.

    wcosmo's continued fraction is written out in thousands of operations for each use, which take
    a minute to compile. The two agree to 1e-10, except where there is very little matter and the
    fraction loses digits.
    """

    def __init__(self, cosmology: Any) -> None:
        self._cosmology = cosmology

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cosmology, name)

    def comoving_distance(self, z: Any) -> jax.Array:
        (points, weights), reach = unit_rule(_NODES), jnp.log1p(z)
        along = jnp.expm1(reach[..., None] * points)
        integral = reach * jnp.sum((1 + along) * self.inv_efunc(along) * weights, axis=-1)
        return self.hubble_distance * integral

    def luminosity_distance(self, z: Any) -> jax.Array:
        return (1 + z) * self.comoving_distance(z)

    def dDLdz(self, z: Any) -> jax.Array:
        return self.comoving_distance(z) + (1 + z) * self.hubble_distance * self.inv_efunc(z)

    def differential_comoving_volume(self, z: Any) -> jax.Array:
        return self.comoving_distance(z) ** 2 * self.hubble_distance * self.inv_efunc(z)


def _with_quadrature(factor: Any) -> Any:
    """A copy that has ``_Distances``, if its cosmology is wcosmo's own and has parameters."""
    if not (hasattr(factor, "models") or getattr(factor, "cosmology_names", None)):
        return factor

    def cosmology(parameters: Any) -> Any:
        found = factor.cosmology(parameters)
        return _Distances(found) if type(found).__module__ == "wcosmo.astropy" else found

    own = copy.copy(factor)
    if getattr(factor, "cosmology_names", None):
        own.cosmology = cosmology
    if hasattr(factor, "models"):
        own.models = list(map(_with_quadrature, factor.models))
    return own


def _density(factor: Any, dataset: dict[str, Any], params: Mapping[str, Any]) -> Any:
    if hasattr(factor, "prob"):
        return factor.prob(dataset, **params)
    return factor(dataset, **_arguments(factor, params))


def _arguments(factor: Callable[..., Any], params: Mapping[str, Any]) -> dict[str, Any]:
    if names := getattr(factor, "variable_names", None):
        return {name: params[name] for name in names}
    _, *rest = inspect.signature(factor).parameters.values()
    if any(argument.kind is argument.VAR_KEYWORD for argument in rest):
        return dict(params)
    return {x.name: params[x.name] for x in rest if x.name in params or x.default is x.empty}

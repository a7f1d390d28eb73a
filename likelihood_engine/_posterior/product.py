"""The likelihoods and plain factors that a posterior multiplies, and the parameters of them all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .._data.params import Flat, Structure
from .._engine import CHAINS, DATA, FEW_CHAINS, FrozenFunction, freeze, trace_scalar
from .._likelihood import Core, Likelihood, core_of
from .._messages import listing

ALONE = "events"
"""The name of a likelihood that was given by itself."""
_PARAMS = "params"
"""Where parameters that are no dict go, once hyperparameters stand beside them."""


def by_name(given: Any) -> dict[str, Any]:
    """The user's likelihoods and factors."""
    if isinstance(given, Likelihood):
        return {ALONE: given}
    if isinstance(given, Mapping):
        named = dict(given)
    elif isinstance(given, Sequence) and not isinstance(given, str):
        kinds = ("likelihood" if isinstance(x, Likelihood) else "factor" for x in given)
        named = {f"{kind}_{index}": x for index, (kind, x) in enumerate(zip(kinds, given))}
    else:
        raise TypeError(
            f"likelihood is a {type(given).__name__}. Give a Likelihood, or a list or dict of "
            "likelihoods and functions of the parameters."
        )
    for name, factor in named.items():
        if not isinstance(name, str) or not name.strip() or "/" in name:
            raise ValueError(f"A likelihood cannot be named {name!r}. Give text without a slash.")
        if not callable(factor):
            raise TypeError(
                f"{name!r} is a {type(factor).__name__}. Give a Likelihood, or a function "
                "params -> log factor."
            )
    if not any(isinstance(factor, Likelihood) for factor in named.values()):
        raise ValueError("There is no Likelihood to fix the parameters. Give at least one.")
    return named


class Product(eqx.Module):
    """Its methods take all the parameters, hyperparameters included."""

    cores: tuple[Core, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    factors: tuple[tuple[str, FrozenFunction], ...] = eqx.field(static=True)
    structure: Structure = eqx.field(static=True)
    """Of the parameters that the models and the factors see."""
    hyperparameters: tuple[str, ...] = eqx.field(static=True)
    is_joint: bool = eqx.field(static=True)
    """Whether the user gave a list or a dict, so that results and messages show the names."""

    adapters: tuple[FrozenFunction | None, ...] = eqx.field(static=True)
    """For a likelihood whose parameters are others, the map from the flat form of these."""
    dtype: np.dtype = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        named: Mapping[str, Any],
        hyperparameters: Sequence[str],
        is_joint: bool,
        structure: Structure | None = None,
        adapters: Mapping[str, Callable[[Any], Flat]] | None = None,
    ) -> "Product":
        """With a ``structure`` there need be no likelihood."""
        cores = {name: core_of(x) for name, x in named.items() if isinstance(x, Likelihood)}
        if len({core.dtype for core in cores.values()}) > 1:
            raise ValueError(
                f"{listing(cores)} were built in different precisions. Set jax_enable_x64 first."
            )
        common = structure or _common_structure(cores)
        placed = list(cores.values())
        if len(placed) > 1:
            largest = max(placed, key=lambda core: (core.mesh.size, core.host.plan.work))
            placed = [core.beside(largest) for core in placed]
        factors = tuple(
            (name, trace_scalar(f"The factor {name!r}", function, common))
            for name, function in named.items()
            if name not in cores
        )

        def frozen(adapter: Any) -> FrozenFunction:
            return freeze(lambda *flat: adapter(common.unflatten(Flat(*flat))), *common.abstract())

        maps = tuple(frozen(adapters[x]) if adapters and x in adapters else None for x in cores)
        mesh = placed[0].mesh if placed else _one_device_of_each_process()
        names = tuple(cores), factors, common, tuple(hyperparameters)
        return cls(tuple(placed), *names, is_joint, maps, np.dtype(jnp.result_type(float)), mesh)

    @property
    def has_a_limit(self) -> bool:
        return any(core.formula.max_variance is not None for core in self.cores)

    def seen_by_models(self, params: Any) -> Any:
        if not self.hyperparameters:
            return params
        if not self.structure.is_a_dict:
            return params[_PARAMS]
        return {name: x for name, x in params.items() if name not in self.hyperparameters}

    def beside_hyperparameters(self, hyperparameters: Mapping[str, Any], rest: Any) -> Any:
        """The inverse of ``seen_by_models``, for any pytree that is like the parameters."""
        if not hyperparameters:
            return rest
        is_spread = self.structure.is_a_dict and isinstance(rest, Mapping)
        return {**hyperparameters, **(rest if is_spread else {_PARAMS: rest})}

    def own(self, core: Core, params: Any) -> Any:
        """The parameters that one of the likelihoods takes."""
        params = self.seen_by_models(params)
        if adapter := next((y for x, y in zip(self.cores, self.adapters) if x is core), None):
            return core.structure.unflatten(adapter(*self.structure.flatten(params)))
        if core.structure == self.structure:
            return params
        return {name: params[name] for name in core.structure.as_tree()}

    def log_factors(self, params: Any) -> dict[str, jax.Array]:
        """A factor that is ``+inf`` is a fault, as a model's is."""
        flat = self.structure.flatten(self.seen_by_models(params)) if self.factors else ()
        values = {name: function(*flat) for name, function in self.factors}
        return {name: jnp.where(x == jnp.inf, jnp.nan, x) for name, x in values.items()}

    def log_likelihood(self, params: Any) -> jax.Array:
        terms = [core.log_likelihood(self.own(core, params)) for core in self.cores]
        return sum([*terms, *self.log_factors(params).values()], jnp.zeros((), self.dtype))

    def gains_from_a_batch(self, chains: int) -> bool:
        if not self.cores:
            return chains > FEW_CHAINS or self.mesh.devices.flat[0].platform != "cpu"
        return all(core.gains_from_a_batch(chains) for core in self.cores)

    def keyed(self, name: str, facts: Mapping[str, Any]) -> dict[str, Any]:
        """One likelihood's facts, under keys that tell them from the others'."""
        return {f"likelihoods/{name}/" * self.is_joint + key: x for key, x in facts.items()}

    def facts(self) -> dict[str, Any]:
        """What identifies the data and the settings, whatever the mesh."""
        facts: dict[str, Any] = {"data/sets": sorted(self.names) if self.is_joint else []}
        facts["factors"] = sorted(name for name, _ in self.factors)
        for name, core in zip(self.names, self.cores):
            facts |= self.keyed(name, core.facts())
        return facts

    def settings(self) -> dict[str, Any]:
        """For a result's attributes. ``_store.result`` reads them."""
        each = {name: core.settings for name, core in zip(self.names, self.cores)}
        return {"likelihoods": each} if self.is_joint else each[ALONE]


def _one_device_of_each_process() -> Mesh:
    devices = {device.process_index: device for device in reversed(jax.devices())}
    return Mesh(np.array([[devices[x] for x in sorted(devices)]]), (CHAINS, DATA))


def _common_structure(cores: Mapping[str, Core]) -> Structure:
    """Likelihoods whose parameters are dicts may each have only some of the names."""
    first, *others = (core.structure for core in cores.values())
    if all(other == first for other in others):
        return first
    if not all(structure.is_a_dict for structure in (first, *others)):
        raise ValueError(
            f"The example params of {listing(cores)} differ in structure. Give all the same "
            "example, or give each a dict of the parameters that it uses."
        )
    merged: dict[str, tuple[str, Any]] = {}
    for owner, core in cores.items():
        for name, leaves in core.structure.as_tree().items():
            earlier, known = merged.setdefault(name, (owner, leaves))
            if known != leaves:
                raise ValueError(
                    f"Parameter {name!r} differs in shape or type between {earlier!r} and "
                    f"{owner!r}. Make them equal, or give them different names."
                )
    return Structure.from_tree({name: leaves for name, (_, leaves) in merged.items()})

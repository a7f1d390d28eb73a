"""The prior as the user wrote it: a distribution, a value or a function for each parameter."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
from numpyro import distributions as dist

from .._data.params import Leaf, Structure
from .._messages import choices


class Entries:
    def __init__(self, structure: Structure, prior: Any) -> None:
        self.structure = structure
        try:
            self._entries = structure.tree.flatten_up_to(prior)
        except (TypeError, ValueError) as error:
            raise ValueError(structure.mismatch(prior, "The prior")) from error
        numbered = jax.tree.unflatten(structure.tree, range(len(structure.leaves)))
        # "Earlier" means earlier in the prior as written, though JAX sorts a dict's keys.
        written = [numbered[name] for name in prior] if isinstance(prior, Mapping) else numbered
        self._order = jax.tree.leaves(written)

    def visit(self, choose: Callable[[Leaf, dist.Distribution], jax.Array]) -> dict[str, jax.Array]:
        """All parameters by name, where ``choose`` gives the value of each that is sampled."""
        values: list[Any] = [None] * len(self._entries)
        for index in self._order:
            leaf, entry = self.structure.leaves[index], self._entries[index]
            if leaf.dtype is None:
                values[index] = leaf.value
                continue
            if callable(entry) and not isinstance(entry, dist.Distribution):
                entry = self._given_earlier(leaf, entry, values)
            if isinstance(entry, dist.Distribution):
                values[index] = choose(leaf, _shaped(leaf, entry))
            else:
                values[index] = _fixed(leaf, entry)
        return self.structure.by_name(jax.tree.unflatten(self.structure.tree, values))

    def _given_earlier(self, leaf: Leaf, function: Callable[[Any], Any], values: list[Any]) -> Any:
        earlier = jax.tree.unflatten(self.structure.tree, values)
        if isinstance(earlier, Mapping):
            earlier = {name: value for name, value in earlier.items() if value is not None}
        try:
            return function(earlier)
        except KeyError as error:
            raise ValueError(
                f"The prior of {leaf.name!r} asks for {error.args[0]!r}, which is not an earlier "
                f"parameter. List it first. {choices(error.args[0], earlier)}"
            ) from error


def _fixed(leaf: Leaf, value: Any) -> jax.Array:
    if not eqx.is_array_like(value):
        raise TypeError(
            f"The prior of {leaf.name!r} is {value!r}. Give a NumPyro distribution, a fixed "
            "value, or a function of the earlier parameters."
        )
    return leaf.convert(value)


def _shaped(leaf: Leaf, law: dist.Distribution) -> dist.Distribution:
    if law.is_discrete or not leaf.is_real:
        raise ValueError(
            f"Parameter {leaf.name!r} is discrete, and the samplers are continuous. Fix its value, "
            "or make it a float in the example params and give it a continuous prior."
        )
    try:
        expanded = law.expand(leaf.shape[: len(leaf.shape) - law.event_dim])
    except ValueError:
        expanded = law
    if expanded.shape() != leaf.shape:
        raise ValueError(
            f"The prior of {leaf.name!r} has shape {law.shape()}, but the parameter has "
            f"{leaf.shape}. Make them equal."
        )
    return expanded

"""The prior as the user wrote it: a distribution, a value or a function for each parameter."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._data.params import Leaf, Structure, default_dtype
from .._messages import choices
from .supports import with_whole_mixtures


def hyperparameter_leaves(hyperparameters: Any, taken: Structure) -> dict[str, Leaf]:
    """They are in no example, so each takes its shape from its prior."""
    if not isinstance(hyperparameters, Mapping):
        raise TypeError("hyperparameters must be a dict from each name to its prior.")
    in_use = {
        *(taken.as_tree() if taken.is_a_dict else ["params"]),
        *(x.name for x in taken.leaves),
    }
    for name in hyperparameters:
        if not isinstance(name, str) or name in in_use:
            raise ValueError(
                f"A hyperparameter cannot be named {name!r}. Give a name that no parameter has."
            )

    def examples() -> dict[str, Any]:
        earlier: dict[str, Any] = {}
        for name, entry in hyperparameters.items():
            entry = _resolved(name, entry, dict(earlier))
            is_law = isinstance(entry, dist.Distribution)
            earlier[name] = jnp.ones(entry.shape()) if is_law else _array(name, entry)
        return earlier

    shapes = jax.eval_shape(examples)
    return {n: Leaf(n, shapes[n].shape, default_dtype(shapes[n].dtype)) for n in hyperparameters}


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
            leaf = self.structure.leaves[index]
            entry = self._entries[index]
            if leaf.dtype is None:
                values[index] = leaf.value
                continue
            if callable(entry) and not isinstance(entry, dist.Distribution):
                entry = _resolved(leaf.name, entry, self._earlier(values))
            if isinstance(entry, dist.Distribution):
                values[index] = choose(leaf, shaped(leaf, with_whole_mixtures(entry)))
            else:
                values[index] = leaf.convert(_array(leaf.name, entry))
        return self.structure.by_name(jax.tree.unflatten(self.structure.tree, values))

    def _earlier(self, values: list[Any]) -> Any:
        earlier = jax.tree.unflatten(self.structure.tree, values)
        if isinstance(earlier, Mapping):
            return {name: value for name, value in earlier.items() if value is not None}
        return earlier


def _resolved(name: str, entry: Any, earlier: Any) -> Any:
    if not callable(entry) or isinstance(entry, dist.Distribution):
        return entry
    try:
        return entry(earlier)
    except KeyError as error:
        raise ValueError(
            f"The prior of {name!r} asks for {error.args[0]!r}, which is not an earlier "
            f"parameter. List it first. {choices(error.args[0], earlier)}"
        ) from error


def _array(name: str, value: Any) -> Any:
    if not eqx.is_array_like(value):
        raise TypeError(
            f"The prior of {name!r} is {value!r}. Give a NumPyro distribution, a fixed "
            "value, or a function of the earlier parameters."
        )
    return value


def shaped(leaf: Leaf, law: dist.Distribution) -> dist.Distribution:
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

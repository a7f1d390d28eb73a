"""Parameters of any pytree structure, as the two flat vectors that the engine works on."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._messages import choices, listing

Params: TypeAlias = Any
"""Any pytree of numbers and arrays, such as a dict, with the structure that the model takes."""


class Flat(NamedTuple):
    """One parameter set, or a batch of them along a leading axis."""

    reals: jax.Array
    integers: jax.Array


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of the example. One that is not numeric has no dtype, and keeps its value."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    value: Any = None

    @property
    def is_real(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"

    def convert(self, value: Any) -> jax.Array:
        if not eqx.is_array_like(value):
            raise TypeError(f"Parameter {self.name!r} is {value!r}. Give a number or an array.")
        if jnp.shape(value) != self.shape:
            raise ValueError(
                f"Parameter {self.name!r} has shape {jnp.shape(value)}, but {self.shape} in the "
                "example. For a batch of parameters, use jax.vmap."
            )
        if not self.is_real and jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(
                f"Parameter {self.name!r} is an integer in the example, but got a float. "
                "Write the example with a decimal point, as in 30.0."
            )
        return jnp.asarray(value, self.dtype)


def default_dtype(dtype: Any) -> np.dtype:
    """The type that JAX's x64 setting gives to numbers of this kind."""
    kind = float if jnp.issubdtype(dtype, jnp.floating) else bool if dtype == np.bool_ else int
    return np.dtype(jax.dtypes.canonicalize_dtype(kind))


def _leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "params"


def _leaf(path: Any, value: Any) -> Leaf:
    if not eqx.is_array_like(value):
        return Leaf(_leaf_name(path), value=value)
    if jnp.iscomplexobj(value):
        raise TypeError(f"Parameter {_leaf_name(path)!r} is complex. Split it into real parts.")
    return Leaf(_leaf_name(path), jnp.shape(value), default_dtype(jnp.result_type(value)))


@dataclasses.dataclass(frozen=True)
class Structure:
    """What an example fixes: the tree, and each leaf's name, shape and type."""

    tree: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, example: Any) -> "Structure":
        pairs, tree = jax.tree.flatten_with_path(example)
        leaves = tuple(_leaf(path, value) for path, value in pairs)
        if all(leaf.dtype is None for leaf in leaves):
            raise TypeError(
                f"params holds no numbers that JAX can see: {example!r}. Use a dict, an array, "
                "a NamedTuple, an Equinox module or jax.tree_util.register_dataclass."
            )
        return cls(tree, leaves)

    @classmethod
    def from_tree(cls, tree_of_leaves: Any) -> "Structure":
        leaves, tree = jax.tree.flatten(tree_of_leaves)
        return cls(tree, tuple(leaves))

    def as_tree(self) -> Any:
        """The example, with a ``Leaf`` in the place of each value."""
        return jax.tree.unflatten(self.tree, self.leaves)

    @property
    def is_a_dict(self) -> bool:
        return (self.tree.node_data() or [None])[0] is dict

    def flatten(self, params: Any) -> Flat:
        values, tree = jax.tree.flatten(params)
        if tree != self.tree:
            raise ValueError(self.mismatch(params, "params"))
        reals, integers = [jnp.zeros(0, float)], [jnp.zeros(0, int)]
        for leaf, value in zip(self.leaves, values):
            if leaf.is_real:
                reals.append(leaf.convert(value).ravel())
            elif leaf.dtype is not None:
                integers.append(leaf.convert(value).ravel().astype(int))
            elif value != leaf.value:
                raise ValueError(
                    f"Parameter {leaf.name!r} is {value!r}, but {leaf.value!r} in the example. "
                    "Only numbers can change: build another Likelihood for the new value."
                )
        return Flat(jnp.concatenate(reals), jnp.concatenate(integers))

    def flatten_on_host(self, params: Any) -> Flat:
        """By NumPy and without checks, so that nothing is compiled."""
        pairs = [
            (x, y) for x, y in zip(self.leaves, jax.tree.leaves(params)) if x.dtype is not None
        ]
        vectors = [
            np.concatenate(
                [
                    np.zeros(0, kind),
                    *(np.ravel(y) for x, y in pairs if x.is_real == (kind is float)),
                ]
            )
            for kind in (float, int)
        ]
        return Flat._make(x.astype(default_dtype(kind)) for x, kind in zip(vectors, (float, int)))

    def unflatten(self, flat: Flat) -> Any:
        def parts(vector: jax.Array, real: bool) -> Iterator[jax.Array]:
            # The gradient of one split compiles to much less than that of many slices.
            own = [x for x in self.leaves if x.dtype is not None and x.is_real == real]
            sizes = [math.prod(leaf.shape) for leaf in own]
            pieces = jax.lax.split(vector, sizes) if own else []
            return (x.reshape(leaf.shape).astype(leaf.dtype) for leaf, x in zip(own, pieces))

        numbers = {True: parts(flat.reals, True), False: parts(flat.integers, False)}
        values = [x.value if x.dtype is None else next(numbers[x.is_real]) for x in self.leaves]
        return jax.tree.unflatten(self.tree, values)

    def by_name(self, params: Any) -> dict[str, jax.Array]:
        pairs = zip(self.leaves, jax.tree.leaves(params))
        return {leaf.name: leaf.convert(value) for leaf, value in pairs if leaf.dtype is not None}

    def from_names(self, values: Mapping[str, Any]) -> Any:
        leaves = [leaf.value if leaf.dtype is None else values[leaf.name] for leaf in self.leaves]
        return jax.tree.unflatten(self.tree, leaves)

    def abstract(self) -> Flat:
        """The shapes and types of the flat form."""
        zeros = {x.name: np.zeros(x.shape, x.dtype) for x in self.leaves if x.dtype is not None}
        return jax.eval_shape(lambda: self.flatten(self.from_names(zeros)))

    def mismatch(self, given: Any, what: str) -> str:
        """Say how the structure of ``given`` differs from the example's."""
        expected = self.as_tree()
        if isinstance(given, Mapping) and isinstance(expected, Mapping):
            for name in given:
                if name not in expected:
                    return f"{what} has the unknown name {name!r}. {choices(name, expected)}"
            if missing := [name for name in expected if name not in given]:
                return f"{what} lacks {listing(missing)}. Give every parameter of the example."
        return (
            f"{what} has the structure {jax.tree.structure(given)}, but the example has "
            f"{self.tree}. Make them the same; for a list of parameter sets, use stack and vmap."
        )


def stack(list_of_params: Sequence[Params]) -> Params:
    """Turn a list of parameter objects into the one batched object that ``vmap`` needs."""
    if len(list_of_params) == 0:
        raise ValueError("There is nothing to stack. Give at least one parameter set.")
    structure = Structure.of(list_of_params[0])
    for index, params in enumerate(list_of_params):
        if jax.tree.structure(params) != structure.tree:
            raise ValueError(structure.mismatch(params, f"Parameter set {index}"))

    def join(path: Any, *values: Any) -> Any:
        numeric = eqx.is_array_like(values[0])
        if len({jnp.shape(value) if numeric else value for value in values}) > 1:
            raise ValueError(
                f"Parameter {_leaf_name(path)!r} differs in shape or kind between the sets. "
                "Only numbers of one shape can be stacked."
            )
        return jnp.stack([jnp.asarray(value) for value in values]) if numeric else values[0]

    return jax.tree.map_with_path(join, *list_of_params)


def unstack(batch: Params) -> list[Params]:
    """Turn a batched parameter object back into a list."""
    arrays, rest = eqx.partition(batch, eqx.is_array_like)
    sizes = {_leaf_name(p): jnp.shape(x)[:1] for p, x in jax.tree.flatten_with_path(arrays)[0]}
    if len(set(sizes.values())) != 1 or () in sizes.values():
        raise ValueError(f"A batch needs one leading axis on every parameter, but has {sizes}.")
    (count,) = next(iter(sizes.values()))
    return [eqx.combine(jax.tree.map(lambda x, i=i: x[i], arrays), rest) for i in range(count)]

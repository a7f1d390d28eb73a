"""A prior over a parameter structure, as a density on one unconstrained vector."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._data.params import Leaf, Structure
from .._engine import Function, freeze
from .._messages import choices

Choose = Callable[[Leaf, dist.Distribution, Any, tuple[int, ...]], jax.Array]


class Prior:
    """Frozen when it is built, and equal to another that has the same density and draws."""

    def __init__(self, structure: Structure, prior: Any) -> None:
        self.structure, entries = structure, _Entries(structure, prior)
        self.places: dict[str, slice] = {}
        """Where each sampled parameter is in the vector."""
        self.size = 0

        def measure(leaf: Leaf, _: Any, __: Any, shape: tuple[int, ...]) -> jax.Array:
            self.places[leaf.name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
            return jnp.zeros(shape)

        def constrain(x: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            params, log_density = entries.visit(
                lambda leaf, _, __, shape: x[self.places[leaf.name]].reshape(shape)
            )
            return structure.by_name(params), log_density

        jax.eval_shape(lambda: entries.visit(measure)[1])
        if self.size == 0:
            raise ValueError("The prior fixes every parameter. Give one of them a distribution.")
        self._dtype = jnp.result_type(float)
        self._constrain = freeze(constrain, jax.ShapeDtypeStruct((self.size,), self._dtype))
        self._draw: Function | str
        try:
            self._draw = freeze(entries.draw, jax.ShapeDtypeStruct((2,), jnp.uint32))
        except Exception as error:  # The density is of use without draws, so this can wait.
            self._draw = f"{type(error).__name__}: {error}"
        self._identity = (structure, self._constrain, self._draw, tuple(self.places))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prior) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._constrain)

    @property
    def fingerprint(self) -> str:
        return self._constrain.fingerprint + getattr(self._draw, "fingerprint", "")

    def constrain(self, x: jax.Array) -> tuple[Any, jax.Array]:
        """The parameters, and the log prior density of ``x``, Jacobian included."""
        if jnp.shape(x) != (self.size,):
            raise ValueError(
                f"x has shape {jnp.shape(x)}, but the posterior has {self.size} coordinates. "
                "Give one point, such as a row of posterior.initial(key, chains)."
            )
        with jax.enable_x64(bool(self._dtype == jnp.float64)):
            values, log_density = self._constrain(jnp.asarray(x, self._dtype))
        return self.structure.from_names(values), log_density

    def draw(self, key: jax.Array) -> jax.Array:
        """A draw of the vector. A prior that cannot be drawn from gives one in ``[-2, 2]``."""
        if isinstance(self._draw, str):
            raise ValueError(
                f"Drawing from the prior failed. {self._draw}. Mend its sample method."
            )
        words = jax.random.key_data(key)
        return self._draw(words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32))


class _Entries:
    """The prior as the user wrote it: an entry for each leaf of the parameters."""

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

    def draw(self, words: jax.Array) -> jax.Array:
        key, drawn = jax.random.wrap_key_data(words, impl="threefry2x32"), list[jax.Array]()

        def choose(_: Leaf, law: dist.Distribution, transform: Any, shape: Any) -> jax.Array:
            own = jax.random.fold_in(key, len(drawn))
            try:
                drawn.append(transform.inv(law.sample(own)))
            except NotImplementedError:
                drawn.append(jax.random.uniform(own, shape, minval=-2, maxval=2))
            return drawn[-1]

        self.visit(choose)
        return jnp.concatenate([x.ravel() for x in drawn])

    def visit(self, choose: Choose) -> tuple[Any, jax.Array]:
        """The parameters and the log density, where ``choose`` gives each unconstrained value."""
        values: list[Any] = [None] * len(self._entries)
        log_density = jnp.zeros(())
        for index in self._order:
            leaf, entry = self.structure.leaves[index], self._entries[index]
            if leaf.dtype is None:
                values[index] = leaf.value
                continue
            if callable(entry) and not isinstance(entry, dist.Distribution):
                entry = self._given_earlier(leaf, entry, values)
            if not isinstance(entry, dist.Distribution):
                values[index] = _fixed(leaf, entry)
                continue
            law = _shaped(leaf, entry)
            transform = dist.biject_to(law.support)
            free = choose(leaf, law, transform, transform.inverse_shape(leaf.shape))
            values[index] = value = transform(free)
            jacobian = transform.log_abs_det_jacobian(free, value)
            log_density += jnp.sum(law.log_prob(value)) + jnp.sum(jacobian)
        return jax.tree.unflatten(self.structure.tree, values), log_density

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

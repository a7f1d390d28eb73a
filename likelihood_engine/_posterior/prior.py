"""A prior over a parameter structure, as a density on one unconstrained vector."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import log_ndtr, ndtri
from jax.scipy.stats import norm
from numpyro import distributions as dist

from .._data.params import Leaf, Structure
from .._engine import FrozenFunction, freeze
from .._messages import choices
from .bounds import constrained, drawn, is_partly_flat
from .centring import Amplitudes, Centring, Hierarchy, modes_of
from .entries import Entries
from .quantiles import from_uniform
from .supports import CIRCLE, coordinates_of, is_inside, is_narrower_than_declared

Named = dict[str, jax.Array]
_REAL = type(dist.constraints.real)
_FARTHEST = 30.0
"""Where a value on the edge of its support is put, in place of infinity."""


class Prior:
    """Frozen when it is built, and equal to another that has the same density and draws.

    A parameter with two bounds is a probit. A uniform prior is then a standard normal, and so is
    nearly the posterior of a parameter that the data say little about. As the logit that NumPyro's
    transforms take, it would have long, straight tails.
    """

    def __init__(self, structure: Structure, entries: Entries) -> None:
        self.structure = structure
        self.entries = entries
        self.places: dict[str, slice] = {}
        """Where each sampled parameter is in the vector."""
        self.size = 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.is_probit: list[bool] = []
        """Whether each coordinate is the probit of a parameter with two bounds."""
        self.is_unbounded: list[bool] = []
        """Whether each coordinate is a parameter on the whole real line."""
        self.angles: tuple[int, ...] = ()
        """The coordinates whose two bounds are one point of a circle."""
        self.improper: list[str] = []
        """The parameters whose prior has no ``sample`` method, or is flat under a mask."""

        named = jax.eval_shape(lambda: entries.visit(self._measure))
        if self.size == 0:
            raise ValueError("The prior fixes every parameter. Give one of them a distribution.")
        self.dtype = jnp.result_type(float)
        vector = jax.ShapeDtypeStruct((self.size,), self.dtype)
        self._constrain = freeze(lambda x: self._constrained(entries, x), vector)
        hierarchy = Hierarchy(entries, self._part, vector, {x: named[x] for x in self.places})
        self._centring_maps = hierarchy.functions
        self.is_centred = self._marked(hierarchy.names)
        """Whether a ``Centring`` changes each coordinate."""
        self.sets_a_width = self._marked(hierarchy.setting_widths)
        """Whether the prior of one of those has a width that depends on it."""
        self._optional = {
            "Drawing from the prior": _attempt(
                lambda words: self._drawn(entries, words), jax.ShapeDtypeStruct((2,), jnp.uint32)
            ),
            "Inverting the prior": _attempt(
                lambda *values: self._inverted(entries, dict(zip(self.places, values))),
                *(named[name] for name in self.places),
            ),
            "The map from the unit cube": _attempt(lambda u: self._from_cube(entries, u), vector),
        }

    @property
    def _identity(self) -> tuple[Any, ...]:
        functions = self._constrain, *self._optional.values(), *self._centring_maps
        return self.structure, *functions, tuple(self.places), self.angles

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prior) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._constrain)

    @property
    def fingerprint(self) -> str:
        functions = self._constrain, *self._optional.values()
        return "".join(getattr(function, "fingerprint", "") for function in functions)

    @property
    def density_fingerprint(self) -> str:
        return self._constrain.fingerprint

    def coordinates_of_edges(self, hard_edges: Sequence[str]) -> tuple[int, ...]:
        names = [hard_edges] if isinstance(hard_edges, str) else hard_edges
        for name in (name for name in names if name not in self.places):
            raise ValueError(
                f"hard_edges has {name!r}, which is not sampled. {choices(name, self.places)}"
            )
        return tuple(sorted({i for name in names for i in range(self.size)[self.places[name]]}))

    def names_at(self, coordinates: Sequence[int]) -> list[str]:
        return [name for name, place in self.places.items() if place.start in coordinates]

    def _marked(self, names: set[str]) -> np.ndarray:
        return np.isin(np.arange(self.size), self.coordinates_of_edges(list(names)))

    def from_centring(self, y: jax.Array, centring: Centring | None) -> tuple[jax.Array, Any]:
        """The point in this prior's coordinates, and the log Jacobian of that change."""
        if centring is None:
            return y, 0.0
        x, log_jacobian, _ = self._centring_maps[0](self._to_logits(y)[0], *centring)
        return jnp.where(self.is_centred, x, y), log_jacobian

    def to_centring(self, x: jax.Array, centring: Centring) -> tuple[jax.Array, Any, Amplitudes]:
        """The inverse of ``from_centring``, with the log Jacobian of that."""
        y, log_jacobian, amplitudes = self._centring_maps[1](self._to_logits(x)[0], *centring)
        return jnp.where(self.is_centred, y, x), log_jacobian, amplitudes

    def constrain(self, x: jax.Array) -> tuple[Any, jax.Array]:
        """The parameters, and the log prior density of ``x``, Jacobian included."""
        if jnp.shape(x) != (self.size,):
            raise ValueError(
                f"x has shape {jnp.shape(x)}, but the posterior has {self.size} coordinates. "
                "Give one point, such as a row of posterior.initial(key, chains)."
            )
        with self._precision():
            logits, jacobian = self._to_logits(jnp.asarray(x, self.dtype))
            values, log_density = self._constrain(logits)
            return self.structure.from_names(values), log_density + jacobian

    def unconstrain(self, values: Named) -> tuple[jax.Array, jax.Array]:
        """The vector, and each sampled parameter's log prior density, without a Jacobian."""
        with self._precision():
            given = (jnp.asarray(values[name], self.dtype) for name in self.places)
            logits, log_densities = self._call("Inverting the prior", *given)
            return self._from_logits(logits), log_densities

    def from_unit_cube(self, u: jax.Array) -> Any:
        with self._precision():
            values = self._call("The map from the unit cube", jnp.asarray(u, self.dtype))
        return self.structure.from_names(values)

    def draw(self, key: jax.Array) -> jax.Array:
        """A draw of the vector. An ``improper`` parameter's coordinates are within 2 of zero."""
        words = jax.random.key_data(key)
        return self.draw_with(
            words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        )

    def draw_with(self, words: jax.Array) -> jax.Array:
        """From two random words of 32 bits."""
        with self._precision():
            return self._from_logits(self._call("Drawing from the prior", words))

    def _precision(self) -> Any:
        return jax.enable_x64(bool(self.dtype == jnp.float64))

    def _call(self, task: str, *arrays: jax.Array) -> Any:
        function = self._optional[task]
        if isinstance(function, str):
            raise ValueError(f"{task} failed. {function}. Mend that prior, or choose another.")
        return function(*arrays)

    def _to_logits(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """The logits, and the log Jacobian of the change."""
        if not any(self.is_probit):
            return x, 0.0
        bounded = np.array(self.is_probit)
        probits = jnp.where(bounded, x, 0)
        below, above = log_ndtr(jnp.stack([probits, -probits]))
        jacobians = jnp.where(bounded, norm.logpdf(probits) - below - above, 0)
        return jnp.where(bounded, below - above, x), jacobians.sum()

    def _from_logits(self, x: jax.Array) -> jax.Array:
        x = jnp.nan_to_num(x, nan=jnp.nan, posinf=_FARTHEST, neginf=-_FARTHEST)
        if not any(self.is_probit):
            return x
        # The nearer bound's share keeps its digits, where the farther one's would round to 1.
        size = jnp.abs(x)
        far = 2 * _FARTHEST
        probits = -ndtri(jax.nn.sigmoid(-jnp.minimum(size, far)))
        # Further out that share underflows, and the normal's tail is exp(-z^2 / 2) / (2.5 z).
        twice = 2 * jnp.maximum(size, far)
        squares = twice - jnp.log(2 * np.pi * (twice - jnp.log(2 * np.pi * twice)))
        probits = jnp.where(size > far, jnp.sqrt(squares), probits)
        return jnp.where(np.array(self.is_probit), jnp.sign(x) * probits, x)

    def may_have_rounded(self, x: np.ndarray) -> np.ndarray:
        """Whether each point is so near to a bound that its parameters hardly tell it."""
        least_share = np.sqrt(np.finfo(self.dtype).eps)
        reach = np.where(self.is_probit, -scipy.special.ndtri(least_share), -np.log(least_share))
        return ((np.abs(x) > reach) & ~np.array(self.is_unbounded)).any(axis=-1)

    # The rest runs only at the build, while it is traced.

    def _measure(self, leaf: Leaf, law: dist.Distribution) -> jax.Array:
        transform, support = coordinates_of(law)
        self._shapes[leaf.name] = shape = transform.inverse_shape(leaf.shape)
        start = self.size
        self.size = self.size + math.prod(shape)
        self.places[leaf.name] = slice(start, self.size)
        is_unbounded = isinstance(support, _REAL) and not is_narrower_than_declared(law)
        is_bounded = isinstance(support, dist.constraints.interval | CIRCLE)
        self.is_probit += [is_bounded] * math.prod(shape)
        self.is_unbounded += [is_unbounded] * math.prod(shape)
        if isinstance(support, CIRCLE):
            self.angles += tuple(range(start, self.size))
        return transform(jnp.zeros(shape))

    def _part(self, vector: jax.Array, leaf: Leaf) -> jax.Array:
        return vector[self.places[leaf.name]].reshape(self._shapes[leaf.name])

    def _constrained(self, entries: Entries, x: jax.Array) -> tuple[Named, jax.Array]:
        terms = []

        def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
            value, log_density = constrained(law, free := self._part(x, leaf))
            if (modes := modes_of(law)) and modes.are_coordinates:
                # The way back from the value, and two logarithms for each entry, would all cancel.
                log_density = jnp.where((modes.scale > 0).all(), norm.logpdf(free).sum(), jnp.nan)
            terms.append(log_density)
            return value

        return entries.visit(choose), sum(terms, jnp.zeros(()))

    def _inverted(self, entries: Entries, values: Named) -> tuple[jax.Array, jax.Array]:
        parts = []
        terms = []

        def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
            value = values[leaf.name]
            parts.append(coordinates_of(law).transform.inv(value).ravel())
            terms.append(jnp.where(is_inside(law, value), jnp.sum(law.log_prob(value)), -jnp.inf))
            return value

        entries.visit(choose)
        return jnp.concatenate(parts), jnp.stack(terms)

    def _drawn(self, entries: Entries, words: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        parts = list[jax.Array]()
        # Each separate use of the generator is a loop of its own for XLA to compile.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(self.places)))

        def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
            part_key = keys[len(parts)]
            shape = self._shapes[leaf.name]
            try:
                parts.append(drawn(law, part_key, shape))
                self.improper += [leaf.name] * is_partly_flat(law)
            except NotImplementedError:
                self.improper.append(leaf.name)
                parts.append(jax.random.uniform(part_key, shape, minval=-2, maxval=2))
            return constrained(law, parts[-1])[0]

        entries.visit(choose)
        return jnp.concatenate([part.ravel() for part in parts])

    def _from_cube(self, entries: Entries, u: jax.Array) -> Named:
        def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
            try:
                return from_uniform(law, self._part(u, leaf))
            except NotImplementedError as error:
                raise NotImplementedError(f"in the prior of {leaf.name!r}, {error}") from error

        return entries.visit(choose)


def _attempt(function: Callable[..., Any], *examples: Any) -> FrozenFunction | str:
    """The frozen function, or why there is none. The density is of use without it."""
    try:
        return freeze(function, *examples)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

"""Coordinates for a hierarchical prior that are centred, non-centred or between, as suits the data.

Take a normal prior whose mean and width are parameters, and a measurement with a normal error.
Given those parameters the posterior is normal too. Less its mean and over its width, the value is a
standard normal whatever they are, so there is no funnel (Osmundsen, Kleppe and Liesenfeld, 2021).
With no measurement that is the non-centred form, and with a sharp one the centred form.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from scipy.fft import dct

from .._data.params import Leaf
from .._engine import freeze
from .bounds import constrained
from .entries import Entries

Part = Callable[[jax.Array, Leaf], jax.Array]
"""Takes one parameter's coordinates out of a vector."""
_BLOCK = 32
_LEAST_PRECISION = 0.1
"""In units of the squared slope. A slope with no curvature would pull a wide prior without end."""


class Modes(NamedTuple):
    """A prior as independent normal amplitudes, each ``loc + scale * z``."""

    loc: Any
    scale: Any
    to_coordinates: Callable[[jax.Array], jax.Array]
    """From the standard normals ``z``."""
    to_z: Callable[[jax.Array], jax.Array]
    log_jacobian: Any
    """Of ``to_coordinates``, for each amplitude."""
    always_helps: bool = False
    """Whether its coordinates are so correlated that even a fixed prior is better in this form."""
    are_coordinates: bool = False
    """Whether ``z`` is what the law's support makes the sampler's coordinates."""


@functools.singledispatch
def modes_of(law: dist.Distribution) -> Modes | None:
    return None


@modes_of.register
def _(law: dist.ExpandedDistribution | dist.Independent) -> Modes | None:
    return modes_of(law.base_dist)


@modes_of.register
def _(law: dist.Normal | dist.LogNormal) -> Modes:
    loc = law.loc
    scale = law.scale
    return Modes(loc, scale, lambda z: loc + scale * z, lambda x: (x - loc) / scale, jnp.log(scale))


@modes_of.register
def _(law: dist.GaussianRandomWalk) -> Modes:
    """Data pin a walk's long waves and leave its ripples free, so it is split into waves."""
    scale = jnp.asarray(law.scale)[..., None]

    def to_walk(z: jax.Array) -> jax.Array:
        return scale * jnp.cumsum(_from_waves(z), axis=-1)

    def to_z(walk: jax.Array) -> jax.Array:
        return _to_waves(jnp.diff(walk, prepend=0.0)) / scale

    return Modes(0.0, scale, to_walk, to_z, jnp.log(scale), law.num_steps > _BLOCK)


def _cosines(x: jax.Array, is_inverse: bool = False) -> jax.Array:
    basis = dct(np.eye(x.shape[-1]), norm="ortho", axis=0)
    return jnp.matmul(x, basis if is_inverse else basis.T, precision="highest")


def _to_waves(x: jax.Array) -> jax.Array:
    """A rotation to the cosines of each block, and then to the waves of the blocks' means.

    Small products are several times quicker than XLA's FFT.
    """
    if (whole := (x.shape[-1] - 1) // _BLOCK) == 0:
        return _cosines(x)
    blocks = _cosines(x[..., : whole * _BLOCK].reshape(*x.shape[:-1], whole, _BLOCK))
    last = _cosines(x[..., whole * _BLOCK :])
    means = _to_waves(jnp.append(blocks[..., 0], last[..., :1], axis=-1))
    return jnp.concatenate([means, blocks[..., 1:].reshape(*x.shape[:-1], -1), last[..., 1:]], -1)


def _from_waves(z: jax.Array) -> jax.Array:
    if (whole := (z.shape[-1] - 1) // _BLOCK) == 0:
        return _cosines(z, True)
    waves, blocks, last = jnp.split(z, [whole + 1, whole * _BLOCK + 1], axis=-1)
    means = _from_waves(waves)
    blocks = blocks.reshape(*z.shape[:-1], whole, _BLOCK - 1)
    blocks = _cosines(jnp.append(means[..., :-1, None], blocks, axis=-1), True)
    last = _cosines(jnp.append(means[..., -1:], last, axis=-1), True)
    return jnp.append(blocks.reshape(*z.shape[:-1], -1), last, axis=-1)


class Amplitudes(NamedTuple):
    """For each coordinate. One that is no amplitude has a ``scale`` of 1, and zeros."""

    loc: Any
    scale: Any
    z: Any


class Centring(NamedTuple):
    """For each amplitude, the normal measurement that is most like all the data together."""

    value: Any
    precision: Any

    @classmethod
    def none(cls, size: int) -> "Centring":
        return cls(np.zeros(size), np.zeros(size))

    def refitted(self, at: Amplitudes, gradients: np.ndarray, is_used: np.ndarray) -> "Centring":
        """A straight line through the data's slopes. The gradients are in the present form."""
        narrowing = 1 + self.precision * at.scale**2
        values = at.loc + at.scale * at.z
        weights = at.scale**2 / narrowing + 1e-300
        slopes = (gradients * np.sqrt(narrowing) + at.z) / at.scale
        mean = functools.partial(np.average, axis=0, weights=weights)
        value = mean(values)
        slope = mean(slopes)
        with np.errstate(all="ignore"):
            precision = -mean((values - value) * (slopes - slope)) / mean((values - value) ** 2)
            precision = np.fmax(precision, _LEAST_PRECISION * slope**2)
            measurement = np.array([value + slope / precision, precision])
        return Centring(
            *np.where(is_used & np.isfinite(measurement).all(axis=0), measurement, self)
        )


class Hierarchy:
    """The parameters of a prior that have such coordinates. It is frozen, as the prior is.

    Its vectors have logits where the prior's have probits.

    Attributes:
        names: Those parameters.
        setting_widths: The parameters on which their widths depend.
    """

    def __init__(self, entries: Entries, part: Part, vector: Any, examples: dict[str, Any]) -> None:
        self._entries = entries
        self._part = part
        self.names = set[str]()

        def moments(*values: jax.Array) -> dict[str, Any]:
            def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
                if modes := modes_of(law):
                    moments_of[leaf.name] = modes.loc, modes.scale
                    self.names |= {leaf.name} if modes.always_helps else set()
                return dict(zip(examples, values))[leaf.name]

            moments_of: dict[str, Any] = {}
            entries.visit(choose)
            return moments_of

        behind = freeze(moments, *examples.values()).inputs_used()
        self.setting_widths = set[str]()
        for name, (of_loc, of_scale) in behind.items():
            self.names |= {name} if of_loc or of_scale else set()
            self.setting_widths |= {list(examples)[index] for index in of_scale}
        self.functions = tuple(
            freeze(functools.partial(self._mapped, is_inverse), *[vector] * 3)
            for is_inverse in (False, True)[: 2 * bool(self.names)]
        )
        """To the prior's coordinates, and back."""

    def _mapped(self, is_inverse: bool, vector: jax.Array, *centring: jax.Array) -> Any:
        """The other vector, the log Jacobian of the way to the prior's, and the ``Amplitudes``."""
        rows = []
        terms = []

        def choose(leaf: Leaf, law: dist.Distribution) -> jax.Array:
            given, value, precision = (self._part(x, leaf) for x in (vector, *centring))
            mapped = given
            at = Amplitudes(0.0, 1.0, 0.0)
            if leaf.name in self.names and (modes := modes_of(law)):
                narrowing = jnp.sqrt(1 + precision * modes.scale**2)
                mean = precision * modes.scale * (value - modes.loc) / narrowing**2
                z = modes.to_z(given) if is_inverse else mean + given / narrowing
                mapped = (z - mean) * narrowing if is_inverse else modes.to_coordinates(z)
                terms.append(jnp.sum(modes.log_jacobian - jnp.log(narrowing)))
                at = Amplitudes(modes.loc, modes.scale, z)
            rows.append([jnp.broadcast_to(x, given.shape).ravel() for x in (mapped, *at)])
            return constrained(law, given if is_inverse else mapped)[0]

        self._entries.visit(choose)
        mapped, *at = map(jnp.concatenate, zip(*rows))
        return mapped, sum(terms), Amplitudes(*at)

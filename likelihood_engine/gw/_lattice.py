"""A normal field on a grid whose cosine modes are independent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import distributions as dist
from scipy.fft import dct

from .._posterior import Modes, modes_of


def _transformed(x: jax.Array, dimensions: int, to_modes: bool) -> jax.Array:
    """As products with small matrices, which compile and differentiate better than an FFT."""
    for axis in range(-dimensions, 0):
        basis = dct(np.eye(x.shape[axis]), norm="ortho", axis=0)
        moved = jnp.matmul(
            jnp.moveaxis(x, axis, -1), basis.T if to_modes else basis, precision="highest"
        )
        x = jnp.moveaxis(moved, -1, axis)
    return x


class _FromModes(dist.transforms.Transform):
    """From independent standard normals to the field."""

    def __init__(self, level: Any, widths: jax.Array) -> None:
        self.level, self.widths = level, widths

    @property
    def domain(self) -> Any:
        return dist.constraints.independent(dist.constraints.real, self.widths.ndim)

    codomain = domain

    def __call__(self, x: Any) -> jax.Array:
        return self.level + _transformed(x * self.widths, self.widths.ndim, to_modes=False)

    def _inverse(self, y: Any) -> jax.Array:
        return _transformed(y - self.level, self.widths.ndim, to_modes=True) / self.widths

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.broadcast_to(jnp.log(self.widths).sum(), x.shape[: x.ndim - self.widths.ndim])

    def tree_flatten(self) -> Any:
        return (self.level, self.widths), (("level", "widths"), {})


class _Fields(dist.constraints.Constraint):
    """Every field is allowed. A support sets a sampler's coordinates, here to the modes."""

    def __init__(self, transform: _FromModes) -> None:
        self.transform, self._event_dim = transform, transform.widths.ndim

    def __call__(self, x: Any) -> Any:
        return self.transform.domain(x)

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (self.transform,), (("transform",), {"_event_dim": self._event_dim})


dist.biject_to.register(_Fields, lambda support: support.transform)


class Lattice(dist.Distribution):
    pytree_data_fields = ("level", "widths")

    def __init__(self, level: Any, widths: jax.Array) -> None:
        self.level, self.widths = level, widths
        super().__init__(event_shape=widths.shape)

    @property
    def support(self) -> _Fields:  # type: ignore[override]
        return _Fields(_FromModes(self.level, self.widths))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.support.transform(jax.random.normal(key, (*sample_shape, *self.event_shape)))

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        terms = norm.logpdf(self.support.transform.inv(value)) - jnp.log(self.widths)
        return terms.sum(axis=tuple(range(-self.widths.ndim, 0)))


@modes_of.register
def _(law: Lattice) -> Modes:
    level = _transformed(jnp.broadcast_to(law.level, law.widths.shape), law.widths.ndim, True)
    return Modes(level, law.widths, lambda z: z, lambda z: z, 0.0, are_coordinates=True)

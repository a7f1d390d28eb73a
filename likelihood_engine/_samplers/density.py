"""The posterior density as a hashable function of a point and the placed samples."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .._diagnostics import Diagnostics
from .._engine import processes
from .._engine.stream import Rows
from .._program import Program
from .prior import Prior

BATCH = 32
"""Points are surveyed this many at a time, so that one compiled program serves every count."""


class Survey(NamedTuple):
    diagnostics: Diagnostics
    log_prior: Any
    values: dict[str, Any]
    """The parameters by name."""


@dataclasses.dataclass(frozen=True)
class Density:
    program: Program
    prior: Prior

    @property
    def mesh(self) -> Mesh:
        return self.program.reducer.mesh

    def __call__(self, x: jax.Array, rows: Rows) -> jax.Array:
        params, log_prior = self.prior.constrain(x)
        total = log_prior + self.program.log_likelihood(params, rows)
        return jnp.where(log_prior == -jnp.inf, -jnp.inf, total)

    def surveys(self, points: np.ndarray, rows: Rows) -> Iterator[Survey]:
        """Everything about each of the points, on the host, a batch at a time."""
        for start in range(0, len(points), BATCH):
            batch = points[start : start + BATCH]
            padded = processes.replicate(np.resize(batch, (BATCH, self.prior.size)), self.mesh)
            survey = jax.device_get(_survey(self, padded, rows))
            yield jax.tree.map(operator.itemgetter(slice(len(batch))), survey)

    def survey(self, points: np.ndarray, rows: Rows) -> Survey:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.surveys(points, rows))

    def gradients(self, points: np.ndarray, rows: Rows) -> np.ndarray:
        return np.asarray(gradients(self, processes.replicate(points, self.mesh), rows))

    def prior_draws(self, key: jax.Array) -> np.ndarray:
        return np.asarray(_prior_draws(self.prior, key))


@functools.partial(jax.jit, static_argnums=0)
def _survey(density: Density, points: jax.Array, rows: Rows) -> Survey:
    def one(x: jax.Array) -> Survey:
        params, log_prior = density.prior.constrain(x)
        values = density.prior.structure.by_name(params)
        return Survey(density.program.diagnostics(params, rows), log_prior, values)

    return jax.vmap(one)(points)


@functools.partial(jax.jit, static_argnums=0)
def gradients(density: Density, points: jax.Array, rows: Rows) -> jax.Array:
    return jax.vmap(jax.grad(density), (0, None))(points, rows)


@functools.partial(jax.jit, static_argnums=0)
def _prior_draws(prior: Prior, key: jax.Array) -> jax.Array:
    return jax.vmap(prior.draw)(jax.random.split(key, BATCH))

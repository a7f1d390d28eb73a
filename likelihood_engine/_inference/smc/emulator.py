"""A small network that guesses the log posterior, for a thousandth of a likelihood call.

It only chooses which points are worth a call. The weights allow for that choice exactly, so a
poor guess costs time and never changes the answer.

The variance limit puts a cliff in the posterior, which a network would blur. So it learns two
smooth things, the density without the limit and the variance, and the cliff is put back after.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..mixture import Mixture
from .particles import Particles

TRAINING_POINTS = 2**16
_WIDTH, _DEPTH, _CHUNK = 64, 3, 4096
_BATCH, _STEPS, _RATE, _DECAY = 128, 6000, 1.5e-2, 0.1
_SCALE = 4.0
"""The size of the network's outputs."""
_FLOOR = -12.0
"""Where the posterior is this far below the base in the log, it is enough to know that it is."""
_VARIANCE_UNITS, _CLIFF_WIDTH = 8.0, 0.03
"""The log of the variance counts this much in training, and is taken to be known this well."""


class Emulator(NamedTuple):
    base: Mixture
    """One component. The network sees points on its scale, and corrects its log density."""
    network: np.ndarray

    @classmethod
    def untrained(cls, base: Mixture, random: np.random.Generator) -> "Emulator":
        layers = [random.normal(0, rows**-0.5, (rows, n)) for rows, n in _shapes(base.size)]
        layers[-1] *= 0
        return cls(base, np.concatenate([layer.ravel() for layer in layers], dtype=np.float32))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The log density of the posterior, normalised as well as the evidence is known."""
        chunks = np.resize(self._inputs(x), (-(-len(x) // _CHUNK), _CHUNK, x.shape[1]))
        correction, variance = np.concatenate([_guess(self.network, c) for c in chunks])[: len(x)].T
        beyond = variance.astype(np.float64) / (_VARIANCE_UNITS * _CLIFF_WIDTH)
        # The chance of being within the limit, for an error with the long tails of a Student-t.
        within = np.log1p(-beyond / np.sqrt(2 + beyond**2)) - np.log(2) - np.maximum(beyond, 0) / 8
        return self.base.log_density(x) + correction + within

    def trained(
        self,
        seen: Particles,
        priorities: np.ndarray,
        log_evidence: float,
        random: np.random.Generator,
    ) -> "Emulator":
        correction = seen.log_prior + seen.unlimited - log_evidence - self.base.log_density(seen.x)
        columns = [
            self._inputs(seen.x),
            np.maximum(correction, _FLOOR),
            _VARIANCE_UNITS * np.clip(seen.log_variance, -2, 1),
            correction > _FLOOR,
            seen.log_variance < 1,
        ]
        table = np.column_stack(columns).astype(np.float32)
        table = np.resize(table, (TRAINING_POINTS, table.shape[1]))
        batches = random.choice(len(seen.x), (_STEPS, _BATCH), p=priorities / priorities.sum())
        return self._replace(
            network=np.asarray(_train(self.network, table, batches.astype(np.int32)))
        )

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        widths = np.linalg.norm(self.base.factors[0], axis=1)
        return np.clip((x - self.base.means[0]) / widths, -12, 12).astype(np.float32)


def _shapes(size: int) -> list[tuple[int, int]]:
    """Each layer's last row is its bias. A hidden layer has a gate for each of its units."""
    sizes = [size, *[_WIDTH] * _DEPTH]
    return [*((a + 1, 2 * b) for a, b in itertools.pairwise(sizes)), (_WIDTH + 1, 2)]


def _layers(network: jax.Array, size: int) -> list[jax.Array]:
    pieces = lax.split(network, [rows * columns for rows, columns in _shapes(size)])
    return [piece.reshape(shape) for piece, shape in zip(pieces, _shapes(size))]


def _forward(layers: list[jax.Array], state: jax.Array) -> jax.Array:
    for index, layer in enumerate(layers[:-1]):
        # Products of units make the quadratics and funnels of a log density easy to learn.
        gate, value = jnp.split(state @ layer[:-1] + layer[-1], 2, axis=1)
        state = jax.nn.silu(gate) * jnp.tanh(value) + (state if index else 0)
    return _SCALE * (state @ layers[-1][:-1] + layers[-1][-1])


@jax.jit
def _guess(network: jax.Array, inputs: jax.Array) -> jax.Array:
    return _forward(_layers(network, inputs.shape[1]), inputs)


@jax.jit
def _train(network: jax.Array, table: jax.Array, batches: jax.Array) -> jax.Array:
    def loss(layers: list[jax.Array], rows: jax.Array) -> jax.Array:
        excess, is_exact = _forward(layers, rows[:, :-4]) - rows[:, -4:-2], rows[:, -2:]
        # A target that was cut off is only a bound: from above for the density, and from below for
        # the variance. And where one of the two rules a point out, the other matters less.
        counts = jnp.where(excess * np.array([1, -1], np.float32) > 0, 1, is_exact)
        counts *= 0.1 + 0.9 * is_exact[:, ::-1]
        return jnp.mean(counts * optax.huber_loss(excess, delta=0.5))

    def step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
        layers, moments = carry
        updates, moments = optimiser.update(jax.grad(loss)(layers, table[batch]), moments, layers)
        return (optax.apply_updates(layers, updates), moments), None

    schedule = optax.warmup_cosine_decay_schedule(0, _RATE, _STEPS // 20, _STEPS)
    optimiser = optax.adamw(schedule, weight_decay=_DECAY)
    layers = _layers(network, table.shape[1] - 4)
    layers = lax.scan(step, (layers, optimiser.init(layers)), batches)[0][0]
    return jnp.concatenate([layer.ravel() for layer in layers])

"""A masked autoregressive flow (Papamakarios, Pavlakou and Murray, 2017).

It is fitted to the log density's values, and only slightly to draws. Every call of the likelihood
then tells it something, even at a point of no weight. A fit to draws alone would need many times
the calls, and could not tell the end of the posterior from the end of the draws.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..._posterior import quick_jit
from .maps import DEGREES, log_student
from .mixture import Mixture

_LAYERS = 5
"""As in the paper."""
_UNITS = 64
"""The hidden ones of a layer."""
_WIDEST = 8.0
"""One layer changes the log of a width by less than this."""
_RIDGE = 0.25
"""A coordinate is decorrelated first if the earlier ones leave it this share of its width."""
_GAIN = 0.15
"""Of a hidden unit. It is small, so that each of Adam's steps changes the flow but little."""
_STEPS = 250
"""Those of one compiled call."""
_VALUES = 112
_DRAWS = 16
"""The points of each kind in a step."""
_RATE = 8e-3
_RISING_STEPS = 100
"""Adam's rate rises to its highest over these, and then falls as a cosine."""
_LONGEST_GRADIENT = 3.0
_WEIGHT_DECAY = 0.05
_SQUARES_FADE = 0.01
"""One less Adam's beta 2. It is above the usual, as a training is short."""
_TOO_HIGH = 0.25
"""What a value counts for that the flow puts too high, beside one that it puts too low."""
_OF_DRAWS = 0.01
"""What the draws count for, beside the values."""


class Flow(NamedTuple):
    """A ``Map``."""

    centre: np.ndarray
    whitening: np.ndarray
    orders: np.ndarray
    """How each layer first shuffles the coordinates."""
    inner: np.ndarray
    outer: np.ndarray
    """Each layer's weights, for its hidden units and for its shifts and log widths."""
    breadth: float = 0.0

    @classmethod
    def untrained(cls, broad: Mixture, random: np.random.Generator) -> "Flow":
        """Like one component, but with its coordinates kept apart where they can be."""
        factor = broad.factors[0]
        size = broad.size
        widths = np.linalg.norm(factor, axis=1)
        is_ridge = np.diag(factor) < _RIDGE * widths
        whitening = np.where(is_ridge[:, None], np.linalg.inv(factor), np.diag(1 / widths))
        # Every second layer reverses the order of the one before.
        orders = [
            np.arange(size)[::-1] if x % 2 else random.permutation(size) for x in range(_LAYERS)
        ]
        inner, outer = _masks(size)
        scales = np.append(1.0, np.full(size, np.sqrt(2 / size)))
        weights = inner * scales * random.standard_normal((_LAYERS, *inner.shape))
        blank = np.zeros((_LAYERS, *outer.shape))
        return cls(broad.means[0], whitening, np.array(orders), weights, blank)

    @property
    def degrees(self) -> np.ndarray:
        return np.full(len(self.centre), DEGREES)

    @property
    def _log_scale(self) -> float:
        return float(np.log(np.diag(self.whitening)).sum())

    def _white(self, x: np.ndarray) -> np.ndarray:
        return self.whitening @ (x - self.centre).T

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = self._white(x)
        log_jacobian = np.full(len(x), self._log_scale)
        for order, inner, outer in zip(self.orders, self.inner, self.outer):
            u, log_widths = _layer(np, u[order], inner, outer)
            log_jacobian -= log_widths
        return u, log_jacobian

    def inverse(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, count = z.shape
        log_jacobian = np.full(z.shape[1], self._log_scale)
        for order, inner, outer in zip(self.orders[::-1], self.inner[::-1], self.outer[::-1]):
            each = len(inner) // size
            u = np.ones((1 + size, count))
            units = np.empty((len(inner), count))
            for index in range(size):  # Each coordinate needs only those before it.
                rows = outer[[index, size + index]]
                known = each * index
                outputs = rows[:, : 1 + index] @ u[: 1 + index]
                shift, free = outputs + rows[:, 1 + size : 1 + size + known] @ units[:known]
                u[1 + index] = shift + np.exp(log_width := _bounded(np, free)) * z[index]
                known_units = slice(known, known + each)
                units[known_units] = _rectified(
                    np, inner[known_units, : 2 + index] @ u[: 2 + index]
                )
                log_jacobian -= log_width
            z = u[1:][np.argsort(order)]
        return np.linalg.solve(self.whitening, z).T + self.centre, log_jacobian

    def trained(
        self,
        values: tuple[np.ndarray, np.ndarray, np.ndarray],
        priorities: np.ndarray,
        draws: np.ndarray,
        steps: int,
        random: np.random.Generator,
    ) -> "Flow":
        """After that many more steps of Adam.

        Args:
            values: Points, the log density that the flow should have at each, and a floor. Where
                the density is below its floor, the flow need only be below that too.
            priorities: How often to train on each of those.
            draws: Of the posterior, with equal weights.
        """
        x, wanted, floors = values
        size = len(self.centre)
        # The bounds keep the squares of far points and low values within float32.
        rows = [*self._white(x).clip(-1e3, 1e3), wanted - self._log_scale, floors - self._log_scale]
        table, drawn = (
            np.maximum(x, -1e6).T.astype(np.float32) for x in (np.array(rows), self._white(draws))
        )
        weights = [self.inner.astype(np.float32), self.outer.astype(np.float32)]
        blank = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(_adam().init, weights)
        )
        state: Any = weights, blank
        shuffles = np.eye(size, dtype=np.float32)[self.orders]
        done = np.arange(1, 1 + -(-steps // _STEPS) * _STEPS)
        rates = _RATE * np.minimum(done / _RISING_STEPS, np.cos(np.pi / 2 * done / len(done)) ** 2)
        for some_rates in rates.astype(np.float32).reshape(-1, _STEPS):
            chosen = random.choice(len(x), (_STEPS, _VALUES), p=priorities / priorities.sum())
            batches = table[chosen], random.choice(drawn, (_STEPS, _DRAWS))
            state = _train(state, shuffles, some_rates, *batches)
        inner, outer = (np.asarray(x, np.float64) * y for x, y in zip(state[0], _masks(size)))
        return self._replace(inner=inner, outer=outer)


def _adam() -> optax.GradientTransformation:
    """At a rate of 1, which each step scales."""
    adam = optax.adamw(1.0, b2=1 - _SQUARES_FADE, eps_root=1e-16, weight_decay=_WEIGHT_DECAY)
    return optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), adam)


def _masks(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Which weights may differ from zero. Each coordinate has some units, which see up to it."""
    inputs = np.arange(-1, size)
    units = np.repeat(np.arange(size), max(_UNITS // size, 2))
    outputs = np.tile(np.arange(size), 2)
    return inputs <= units[:, None], np.append(inputs, units) < outputs[:, None]


def _rectified(xp: Any, x: Any) -> Any:
    """A smooth ``max(x, 0)``. It goes on as a straight line, which is a sober guess far out."""
    return _GAIN * (x + xp.sqrt(x * x + 1))


def _bounded(xp: Any, x: Any) -> Any:
    return x / xp.sqrt(1 + x * x / _WIDEST**2)


def _layer(xp: Any, u: Any, inner: Any, outer: Any) -> tuple[Any, Any]:
    """Each coordinate less its shift, over its width. Also the sum of the log widths.

    ``xp`` is NumPy or JAX's. The units see the coordinates, and the outputs see both.
    """
    size = len(u)
    units = _rectified(xp, inner[:, :1] + inner[:, 1:] @ u)
    outputs = outer[:, :1] + outer[:, 1:] @ xp.concatenate([u, units])
    log_widths = _bounded(xp, outputs[size:])
    return (u - outputs[:size]) * xp.exp(-log_widths), log_widths.sum(axis=0)


def _loss(weights: list[jax.Array], shuffles: jax.Array, table: Any, draws: Any) -> jax.Array:
    def layer(u: jax.Array, matrices: Any) -> tuple[jax.Array, jax.Array]:
        shuffle, inner, outer = matrices
        return _layer(jnp, shuffle @ u, inner, outer)

    masked = [x * mask for x, mask in zip(weights, _masks(draws.shape[1]))]
    z, log_widths = lax.scan(layer, jnp.concatenate([table[:, :-2], draws]).T, [shuffles, *masked])
    log_base = log_student(
        jnp, jnp.clip(z, -1e6, 1e6), np.full(1, DEGREES, np.float32)
    ) - log_widths.sum(axis=0)
    wanted, floors = table[:, -2:].T
    lack = jnp.maximum(wanted, floors) - log_base[:_VALUES]
    # Where the flow is too low the importance weights are large, which is the worse fault.
    counts = jnp.where(lack < 0, jnp.float32(_TOO_HIGH), wanted > floors)
    return jnp.mean(counts * jnp.sqrt(1 + lack**2)) - _OF_DRAWS * log_base[_VALUES:].mean()


@functools.partial(quick_jit, effort=1)
def _train(state: Any, shuffles: jax.Array, *schedule: jax.Array) -> Any:
    def step(state: Any, scheduled: Any) -> tuple[Any, None]:
        weights, moments = state
        rate, *batches = scheduled
        gradients = list(map(jnp.nan_to_num, jax.grad(_loss)(weights, shuffles, *batches)))
        moves, moments = _adam().update(gradients, moments, weights)
        return ([x + rate * y for x, y in zip(weights, moves)], moments), None

    with jax.default_matmul_precision("highest"):
        return lax.scan(step, state, schedule)[0]

"""A masked autoregressive flow (Papamakarios, Pavlakou and Murray, 2017).

A layer shuffles the coordinates. It then takes from each a shift, and divides it by a width, both
of which a small network makes of the coordinates before it:

    units = rectified(hidden @ [1, u])
    shifts, log widths = output @ [1, u, units]

The masks put zeros in those two matrices, so that no output depends on its own coordinate or on a
later one. The Jacobian is then triangular. ``flow_fit.py`` trains the weights.
"""

from typing import Any, NamedTuple

import numpy as np

from .maps import DEGREES, MOST_LOG_WIDTH
from .mixture import Mixture

_LAYERS = 5
"""As in the paper."""
_UNITS = 64
"""The hidden ones of a layer."""
_RIDGE = 0.25
"""A coordinate is decorrelated first if the earlier ones leave it this share of its width."""
_GAIN = 0.15
"""Of a hidden unit. It is small, so that each of Adam's steps changes the flow but little."""


class Flow(NamedTuple):
    """A ``Map``."""

    centre: np.ndarray
    whitening: np.ndarray
    """These two standardise the points before the first layer."""
    orders: np.ndarray
    hidden: np.ndarray
    output: np.ndarray
    """Each layer's shuffle, and its two matrices."""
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
        backwards = np.arange(size)[::-1]
        orders = [
            backwards if number % 2 else random.permutation(size) for number in range(_LAYERS)
        ]
        # With no output the layers change nothing. The hidden weights are He et al.'s (2015).
        hidden_mask, output_mask = masks(size)
        scales = np.append(1.0, np.full(size, np.sqrt(2 / size)))
        hidden = hidden_mask * scales * random.standard_normal((_LAYERS, *hidden_mask.shape))
        output = np.zeros((_LAYERS, *output_mask.shape))
        return cls(broad.means[0], whitening, np.array(orders), hidden, output)

    @property
    def degrees(self) -> np.ndarray:
        return np.full(len(self.centre), DEGREES)

    @property
    def log_scale(self) -> float:
        """The log Jacobian of ``standardised``."""
        return float(np.log(np.diag(self.whitening)).sum())

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return self.whitening @ (x - self.centre).T

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = self.standardised(x)
        log_jacobian = np.full(len(x), self.log_scale)
        for order, hidden, output in zip(self.orders, self.hidden, self.output):
            u, log_volumes = layer(np, u[order], hidden, output)
            log_jacobian -= log_volumes
        return u, log_jacobian

    def inverse(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_jacobian = np.full(z.shape[1], self.log_scale)
        for order, hidden, output in zip(self.orders[::-1], self.hidden[::-1], self.output[::-1]):
            u, log_volumes = _layer_undone(z, hidden, output)
            log_jacobian -= log_volumes
            z = u[np.argsort(order)]
        return np.linalg.solve(self.whitening, z).T + self.centre, log_jacobian


def masks(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Which entries of ``hidden`` and ``output`` may differ from zero (Germain et al., 2015).

    Each input, unit and output has the number of a coordinate, and the constant 1 has -1. A unit
    sees the inputs up to its number. An output sees the inputs and the units below its own.
    """
    inputs = np.arange(-1, size)
    units = np.repeat(np.arange(size), max(_UNITS // size, 2))
    outputs = np.tile(np.arange(size), 2)
    return inputs <= units[:, None], np.append(inputs, units) < outputs[:, None]


def layer(xp: Any, u: Any, hidden: Any, output: Any) -> tuple[Any, Any]:
    """The images, and the sum of each one's log widths. ``xp`` is NumPy or JAX's."""
    units = _rectified(xp, _affine(hidden, u))
    shifts, log_widths = xp.split(_affine(output, xp.concatenate([u, units])), 2)
    log_widths = _bounded(xp, log_widths)
    return (u - shifts) * xp.exp(-log_widths), log_widths.sum(axis=0)


def _layer_undone(
    images: np.ndarray, hidden: np.ndarray, output: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One coordinate at a time, as each needs only the coordinates and the units before it."""
    size, count = images.shape
    units_each = len(hidden) // size
    on_coordinates, on_units = np.split(output, [1 + size], axis=1)
    u = np.empty((size, count))
    units = np.empty((len(hidden), count))
    log_volumes = np.zeros(count)
    for index in range(size):
        rows = [index, size + index]
        known = units_each * index
        from_coordinates = _affine(on_coordinates[rows], u[:index])
        shift, log_width = from_coordinates + on_units[rows, :known] @ units[:known]
        log_width = _bounded(np, log_width)
        u[index] = shift + np.exp(log_width) * images[index]
        log_volumes += log_width
        its_units = slice(known, known + units_each)
        units[its_units] = _rectified(np, _affine(hidden[its_units], u[: index + 1]))
    return u, log_volumes


def _affine(matrix: Any, inputs: Any) -> Any:
    """The matrix times ``[1, inputs]``. Any columns for later inputs are left out."""
    return matrix[:, :1] + matrix[:, 1 : 1 + len(inputs)] @ inputs


def _rectified(xp: Any, x: Any) -> Any:
    """A smooth ``max(x, 0)``. It goes on as a straight line, which is a sober guess far out."""
    return _GAIN * (x + xp.sqrt(x * x + 1))


def _bounded(xp: Any, log_widths: Any) -> Any:
    """Small ones stay as they are, and large ones level off."""
    return log_widths / xp.sqrt(1 + (log_widths / MOST_LOG_WIDTH) ** 2)

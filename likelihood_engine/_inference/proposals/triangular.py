"""A Knothe-Rosenblatt map that straightens funnels and curves (Marzouk et al., 2016).

Each coordinate ``u`` loses its mean and its width given the earlier ones, and so becomes

    z = (u - centre - pull * width ** 2) / width.

The centre, the pull and the log of the width are sums of features of the earlier coordinates. The
pull is there because a mean moves with the squared width where a normal prior of varying width
meets a normal likelihood. For such a hierarchy the map finds the non-centred form.

Every feature goes on as a straight line. So from a funnel's mouth the map knows its neck, where
there are no draws yet. ``triangular_fit.py`` fits it to draws, and ``refinement.py`` to values.
"""

from typing import NamedTuple

import numpy as np

from .maps import DEGREES

PARTS = CENTRE, LOG_WIDTH, PULL = 0, 1, 2
"""The second axis of the coefficients."""
_KNOTS = np.arange(-1.0, 2)
"""The mean, and a standard deviation to each side."""
FEATURES = 1 + len(_KNOTS)
"""Those of one coordinate: itself, and a hyperbola about each knot."""
_HEAVY_TAILED = 3
"""Degrees of freedom. They are the fewest that leave a variance."""


def features_of(u: np.ndarray) -> np.ndarray:
    """A row of ones, and then ``FEATURES`` rows for each row of ``u``."""
    curves = np.sqrt(1 + (u[:, None] - _KNOTS[:, None]) ** 2)
    rows = np.concatenate([u[:, None], curves], axis=1).reshape(FEATURES * len(u), u.shape[1])
    return np.concatenate([np.ones_like(rows[:1]), rows])


def features_before(coordinate: int) -> int:
    """How many of the first features it may depend on."""
    return 1 + FEATURES * coordinate


def are_lines(count: int) -> np.ndarray:
    """Which of the first so many features are coordinates themselves."""
    return np.arange(count) % FEATURES == 1


class TriangularMap(NamedTuple):
    """A ``Map``."""

    order: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    """These two standardise the coordinates, once they are in that order."""
    coefficients: np.ndarray
    """``(coordinates, parts, features)``"""
    bounds: np.ndarray
    """The least and the greatest log width of each coordinate."""

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return ((x[:, self.order] - self.centre) / self.spread).T

    def parts(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The centre, the log width and the pull of each coordinate, at each point."""
        centres, log_widths, pulls = self.coefficients.swapaxes(0, 1) @ features
        return centres, np.clip(log_widths, self.bounds[:, :1], self.bounds[:, 1:]), pulls

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = self.standardised(x)
        centres, log_widths, pulls = self.parts(features_of(u))
        widths = np.exp(log_widths)
        log_jacobian = -log_widths.sum(axis=0) - np.log(self.spread).sum()
        return (u - centres) / widths - pulls * widths, log_jacobian

    def inverse(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, count = z.shape
        u = np.empty((size, count))
        features = np.ones((features_before(size), count))
        log_jacobian = np.full(count, -np.log(self.spread).sum())
        for index in range(size):  # Each coordinate needs only those before it.
            known = features_before(index)
            centre, log_width, pull = self.coefficients[index, :, :known] @ features[:known]
            log_width = np.clip(log_width, *self.bounds[index])
            width = np.exp(log_width)
            u[index] = centre + width * (z[index] + width * pull)
            features[known : known + FEATURES] = features_of(u[[index]])[1:]
            log_jacobian -= log_width
        x = u.T * self.spread + self.centre
        return x[:, np.argsort(self.order)], log_jacobian

    @property
    def influences(self) -> np.ndarray:
        """For each coordinate of an image, how many widths depend on it."""
        by_coordinate = self.coefficients[:, LOG_WIDTH, 1:].reshape(len(self.order), -1, FEATURES)
        return by_coordinate.any(axis=2).sum(axis=0)

    @property
    def degrees(self) -> np.ndarray:
        """A coordinate that sets several widths may have a long tail, such as a scale's log has."""
        return np.where(self.influences > 1, _HEAVY_TAILED, DEGREES)

    @property
    def breadth(self) -> float:
        return 0.0

"""The triangular map and the flow each take the posterior to independent Student-t's."""

from typing import Any, Protocol

import numpy as np
from scipy.special import gammaln

from .mixture import MOST_DEGREES, WIDENING

DEGREES = 20
"""Of freedom, as a rule."""
MOST_LOG_WIDTH = 6.0
"""How far a map may take the log of a width beyond what it has seen. It prevents overflow."""


class Map(Protocol):
    """Points of the posterior are rows, and their images are columns."""

    @property
    def degrees(self) -> np.ndarray:
        """Those of each coordinate's Student-t."""

    @property
    def breadth(self) -> float:
        """The share of the images that come from wider Student-t's with heavier tails. Those draws
        follow the posterior's branches beyond where the map has learnt that they go."""

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images, and the log Jacobian of the map."""

    def inverse(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points that ``forward`` takes there, and its log Jacobian."""


def log_student(xp: Any, z: Any, degrees: np.ndarray) -> Any:
    """The log density of each image. ``xp`` is NumPy or JAX's."""
    nu = degrees[:, None]
    peaks = gammaln((nu + 1) / 2) - gammaln(nu / 2) - np.log(nu * np.pi) / 2
    return (peaks - (nu + 1) / 2 * xp.log1p(z * z / nu)).sum(axis=0)


def log_density(fitted: Map, x: np.ndarray) -> np.ndarray:
    z, log_jacobian = fitted.forward(x)
    usual = log_student(np, z, fitted.degrees)
    if not fitted.breadth:
        return usual + log_jacobian
    broad = log_student(np, z / WIDENING, np.full(1, MOST_DEGREES))
    broad += np.log(fitted.breadth) - len(z) * np.log(WIDENING)
    return np.logaddexp(usual + np.log1p(-fitted.breadth), broad) + log_jacobian


@np.errstate(all="ignore")  # See ``Proposal.has_run_away``.
def draw(fitted: Map, count: int, random: np.random.Generator) -> np.ndarray:
    size = len(fitted.degrees)
    broad = random.binomial(count, fitted.breadth)
    z = [
        random.standard_t(fitted.degrees[:, None], (size, count - broad)),
        random.standard_t(MOST_DEGREES, (size, broad)) * WIDENING,
    ]
    return fitted.inverse(np.hstack(z))[0]

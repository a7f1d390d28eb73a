"""Densities that are constant within bins, and the prior that smooths them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._densities import Number, only_where


def binned(x: Any, edges: Sequence[Any], log_heights: Any, normalised: bool = True) -> jax.Array:
    """A density with one height in each bin, in one dimension or more.

    Args:
        x: A number, or a tuple with one for each dimension.
        edges: The bins' fixed edges, or a tuple of those. The last bin includes its upper edge.
        log_heights: The log density in each bin.
        normalised: False takes the heights as they are, for a rate density in the Poisson form.
    """
    values, grids = (x, edges) if isinstance(x, tuple | list) else ((x,), (edges,))
    grids = [np.array(grid, float) for grid in grids]
    is_rising = all(grid.ndim == 1 and (np.diff(grid) > 0).all() for grid in grids)
    if (
        not is_rising
        or len(values) != len(grids)
        or jnp.shape(log_heights) != tuple(len(g) - 1 for g in grids)
    ):
        raise ValueError(
            f"log_heights has shape {jnp.shape(log_heights)}. Give each of its dimensions one "
            "value, and rising edges that are one more than its bins."
        )
    inside, places = jnp.zeros(()), []
    for value, grid in zip(values, grids):
        inside += only_where((value >= grid[0]) & (value <= grid[-1]))
        places.append(jnp.clip(jnp.searchsorted(grid, value, side="right") - 1, 0, len(grid) - 2))
    height = jnp.asarray(log_heights)[tuple(places)] + inside
    if not normalised:
        return height
    log_sizes = functools.reduce(np.add.outer, [np.log(np.diff(grid)) for grid in grids])
    return height - jax.nn.logsumexp(log_heights + log_sizes)


def field_prior(
    shape: int | Sequence[int],
    roughness: Number,
    level: Number,
    level_width: Number,
    correlation: Number = 1.0,
) -> Any:
    """A conditional autoregressive prior on a grid of bins, as a NumPyro distribution.

    Given its ``n`` neighbours, a bin is normal about their mean with the width
    ``roughness / sqrt(n)``. That leaves the field's mean free, so it is normal about ``level``.
    ``roughness`` and ``level`` may be hyperparameters.

    Args:
        correlation: Below 1, the precision is that share of the above plus the rest of
            independent bins of width ``roughness`` (Leroux et al., 2000).
    """
    from ._lattice import Lattice

    sides = (shape,) if isinstance(shape, int) else tuple(shape)
    if not sides or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"shape is {shape!r}. Give the number of bins along each dimension.")
    # The cosines of the discrete cosine transform are the modes of a grid with free ends.
    stiffness = functools.reduce(
        np.add.outer, [2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in sides]
    )
    is_mean = stiffness == 0
    precision = correlation * np.where(is_mean, 1, stiffness) + (1 - correlation)
    widths = jnp.where(
        is_mean,
        level_width * math.sqrt(math.prod(sides)),
        roughness * lax.rsqrt(jnp.asarray(precision)),
    )
    return Lattice(level, widths)

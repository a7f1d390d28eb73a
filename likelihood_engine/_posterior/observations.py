"""The observations of a NumPyro model, each with its term of the log likelihood."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._engine import quick_jit

_MOST_TERMS_AT_ONCE = 2**22
_LARGEST_BATCH = 32


class Observed(NamedTuple):
    """An observed site, or a factor that has a term for each row."""

    plates: list[str | None]
    """The one along each axis of its terms, if there is one."""
    is_kept: np.ndarray
    """Whether each term is not masked."""
    value: np.ndarray | None
    """The observations, with the axes of the terms first, unless they depend on parameters."""
    function: Callable[[Mapping[str, Any]], jax.Array]
    """Its terms, from the latent sites' values."""
    has_a_row_for_each: bool
    """Whether the likelihood of that name gives the same terms."""

    def terms(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """For values with a leading axis of draws."""
        count = len(next(iter(values.values())))
        size = int(np.clip(_MOST_TERMS_AT_ONCE // self.is_kept.size, 1, _LARGEST_BATCH))
        parts = []
        for start in range(0, count, size):
            rows = np.minimum(start + np.arange(size), count - 1)
            batch = {name: x[rows] for name, x in values.items()}
            parts.append(np.asarray(_in_a_batch(self.function, batch)))
        return np.concatenate(parts)[:count]

    def row(self, is_chosen: np.ndarray) -> str | None:
        """The first of those terms that is not masked, for a message."""
        chosen = np.argwhere(is_chosen & self.is_kept).tolist()
        if not chosen or not self.plates:
            return "" if chosen else None
        return f" in row {chosen[0][0] if len(self.plates) == 1 else tuple(chosen[0])}"


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _in_a_batch(function: Callable[[Any], jax.Array], values: Any) -> jax.Array:
    return jax.vmap(function)(values)


def refuse_missing(name: str, site: Observed) -> None:
    if site.value is None:
        return
    is_missing = np.isnan(site.value).reshape(*site.is_kept.shape, -1).any(axis=-1)
    if (row := site.row(is_missing)) is not None:
        raise ValueError(
            f"The observations of the site {name!r} are NaN{row}. Drop that row, or mark it as "
            "missing with obs_mask or handlers.mask."
        )


def refuse_unusable(name: str, site: Observed, values: Mapping[str, np.ndarray]) -> None:
    """Refuse a term that fails at all those points, while most of the site's others do not."""
    never = ~np.isfinite(site.terms(values)).any(axis=0)
    if 2 * never[site.is_kept].sum() < site.is_kept.sum() and (row := site.row(never)):
        raise ValueError(
            f"The log density of the site {name!r} is not finite{row}, at any point that was "
            "tried. Look there for a missing value, in the covariates too, and for an observation "
            "that its distribution cannot give."
        )

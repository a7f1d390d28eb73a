"""A converted NumPyro model's log density and gradient, held against NumPyro's own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import log_density

from .. import _distributed
from .._data.params import Structure
from .._engine import compile_ahead, quick_jit
from .density import Density
from .initial import find_starts

_POINTS = 8


class Agreement:
    """It can be judged only at a point where NumPyro's value and gradient are finite."""

    def __init__(self, model: Callable[[], Any], structure: Structure) -> None:
        def density(values: dict[str, jax.Array]) -> jax.Array:
            return log_density(handlers.seed(model, 0), (), {}, values)[0]

        # NumPyro's own compiles on another core meanwhile, with the data as its arguments.
        zeros = {leaf.name: np.zeros(leaf.shape, leaf.dtype) for leaf in structure.leaves}
        closed = jax.make_jaxpr(jax.value_and_grad(density))(zeros)
        program = quick_jit(
            lambda data, x: jax.core.eval_jaxpr(closed.jaxpr, data, *jax.tree.leaves(x)), 0
        )
        self._compiling = compile_ahead(program, closed.consts, zeros)
        self._theirs: Any = functools.partial(program, closed.consts)
        self.has_likelihoods = False
        """Whether the model calls a ``Likelihood``."""

    @property
    def is_known(self) -> bool:
        return self._theirs is None

    def require_somewhere(self, density: Density) -> np.ndarray:
        """Returns the points that were tried."""
        points = np.random.default_rng(0).uniform(-1, 1, (_POINTS, density.prior.size))
        self.require_at(density, points)
        if self.is_known:
            return points
        try:
            starts = find_starts(density, [0, 0], _POINTS, np.zeros_like)[0]
        except ValueError:  # The user may yet give a starting point, at which it is judged.
            return np.concatenate([points, 3 * points, 10 * points])
        self.require_at(density, starts)
        return starts

    def require_at(self, density: Density, points: np.ndarray) -> None:
        """At the first of them that will do, unless that has been done before."""
        dtype = density.likelihood.dtype
        self._compiling.result()
        for x in () if self.is_known else points:
            values, ours = jax.device_get(_ours(density, density.everywhere(x.astype(dtype))))
            computed = _flat(ours)
            expected = _flat(jax.device_get(self._theirs(values)))
            if not _distributed.gather(bool(np.isfinite(expected).all()))[0]:
                continue
            scales = np.full(len(computed), 1 + np.abs(expected[1:]).max())
            scales[0] = 1 + abs(expected[0])
            allowed = scales * (1e-7 if dtype == np.float64 else 1e-2)
            if not _distributed.gather(bool((np.abs(computed - expected) <= allowed).all()))[0]:
                raise ValueError(self._message(computed[0], expected[0]))
            self._theirs = None  # It holds a copy of the data.
            return

    def _message(self, ours: float, theirs: float) -> str:
        remedy = "Check that it is the same at every call, or report this."
        if self.has_likelihoods:
            remedy = (
                "Add each Likelihood's value as it is, by numpyro.factor(NAME, likelihood(params))."
            )
        return (
            f"The model's log density or its gradient differs from NumPyro's ({ours:.10g} "
            f"against {theirs:.10g}). {remedy}"
        )


def _flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate(list(map(np.ravel, arrays)))


@functools.partial(quick_jit, effort=0)
def _ours(density: Density, x: jax.Array) -> tuple[Any, list[jax.Array]]:
    prior = density.prior
    names = density.likelihood.structure.as_tree()
    params = prior.constrain(x)[0]

    def total(values: dict[str, jax.Array]) -> jax.Array:
        log_prior = prior.unconstrain(values)[1].sum()
        return log_prior + density.likelihood.log_likelihood(params | values)

    values = {name: params[name] for name in names}
    return values, jax.tree.leaves(jax.value_and_grad(total)(values))

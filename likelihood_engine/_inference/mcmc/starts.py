"""Where the chains begin, and the hard edges that show there."""

import numpy as np

from ..._posterior import key_numbers, prior_steps
from .context import Context
from .kernel import Phase

_SUPERCHAINS = range(4, 9)
_LEAST_IN_A_SUPERCHAIN = 4
"""The nested R-hat compares the superchains, and needs several chains in each."""
_DRAWS_OF_THE_PRIOR = 128
"""They give the lengths of the steps that look for hard edges."""


def distinct_starts(context: Context) -> int:
    """Chains that share a start are a superchain, as the nested R-hat needs."""
    chains = context.request.chains
    numbers = _SUPERCHAINS if context.kernel.has_superchains else ()
    fitting = [n for n in numbers if not chains % n and chains >= _LEAST_IN_A_SUPERCHAIN * n]
    return max(fitting, default=chains)


def choose_starts(context: Context) -> None:
    """Fill in the run's ``starts`` and ``edges``. The iterations compile meanwhile."""
    run = context.run
    request = context.request
    _compile_ahead(context)
    run.starts = _usable_points(context, needs_gradients=False)
    if request.seeks_edges:
        random = np.random.default_rng(key_numbers(request.start_key))
        steps = prior_steps(context.density.prior_draws(_DRAWS_OF_THE_PRIOR, random))
        run.edges, calls = context.evaluator.hard_edges((), run.starts, steps, False)
        context.count(values=calls)
        if len(run.edges):
            _compile_ahead(context)
    context.evaluator.compile_for_the_result()
    context.key_for_tuning.block_until_ready()  # Its small programs compile in this wait too.
    if not np.isfinite(_gradients_at(run.starts, context)).all():
        run.starts = _usable_points(context, needs_gradients=True)


def _compile_ahead(context: Context) -> None:
    anywhere = np.zeros((context.request.chains, context.density.prior.size))
    chains, shared = context.untuned(context.first_geometry, anywhere)
    context.evaluator.compile_ahead(context.chunk(chains, shared, Phase(), length=0))


def _usable_points(context: Context, needs_gradients: bool) -> np.ndarray:
    request = context.request
    words = key_numbers(request.start_key)
    count = distinct_starts(context)
    points, calls = context.evaluator.starts(words, count, request.initial, needs_gradients)
    context.count(values=calls)
    return points.repeat(request.chains // len(points), axis=0)


def _gradients_at(points: np.ndarray, context: Context) -> np.ndarray:
    """Or at least arrays that are finite where those are, from a program that is needed anyway."""
    geometry = context.first_geometry
    y = geometry.y_of(points)
    if context.has_many_coordinates:
        return np.array([context.evaluator.slope(one, geometry.centring).gradient for one in y])
    chains, shared = context.untuned(geometry, y)
    if chains.gradient is None:
        return context.evaluator.gradients(points)
    # A chain cannot leave a point whose gradient is not finite, and so records that one.
    _, record = context.evaluator.advance(context.chunk(chains, shared, Phase(max_depth=0), 1))
    return record["gradient"]

"""The support of the distribution that the user built, and unconstrained coordinates for it.

NumPyro gives a transformed distribution the range of its last transform, whatever that transform
is fed. By that account an exponential which is shifted by 10 covers the whole real line. And
it gives a mixture the support of its first component alone.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
CIRCLE = type(constraints.circular)


class Coordinates(NamedTuple):
    transform: transforms.Transform
    """From the real numbers onto the support."""
    first_support: constraints.Constraint
    """Of one entry, after the first step of that transform. It tells a logit from an angle."""


def _entrywise(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def taken_apart(law: Any) -> tuple[dist.Distribution, list[Any]]:
    """The distribution that is transformed, and the transforms."""
    if isinstance(law, _WRAPPERS):
        base, steps = taken_apart(law.base_dist)
        return (base, steps) if steps else (law, [])
    # A subclass such as Pareto states a support of its own.
    if type(law).support is not dist.TransformedDistribution.support:
        return law, []
    base, steps = taken_apart(law.base_dist)
    return base, steps + _flattened(law.transforms)


def _flattened(steps: Any) -> list[Any]:
    return [
        part
        for step in steps
        for part in (
            _flattened(step.parts) if type(step) is transforms.ComposeTransform else [step]
        )
    ]


def is_narrower_than_declared(law: dist.Distribution) -> bool:
    """Whether some transform may be fed less than the whole real line."""
    base, steps = taken_apart(law)
    fed = [base.support, *(step.codomain for step in steps)][: len(steps)]
    return not all(isinstance(_entrywise(x), type(constraints.real)) for x in fed)


def _bounds(support: Any) -> list[Any]:
    """The lower one and the upper one, with None for infinity."""
    bounds = [getattr(support, side, np.inf) for side in ("lower_bound", "upper_bound")]
    return [x if isinstance(x, jax.core.Tracer) or np.isfinite(x).any() else None for x in bounds]


def _between(low: Any, high: Any) -> Any:
    if low is None:
        return constraints.real if high is None else constraints.less_than(high)
    return constraints.greater_than(low) if high is None else constraints.interval(low, high)


def support_of(law: dist.Distribution) -> Any:
    """An interval with an end at infinity has no logit, so it is stated as what it is."""
    support = _entrywise(law.support)
    if not isinstance(support, constraints.interval) or isinstance(support, CIRCLE):
        return law.support
    stated = _between(*_bounds(support))
    return constraints.independent(stated, law.event_dim) if law.event_dim else stated


def with_whole_mixtures(law: dist.Distribution) -> dist.Distribution:
    """The same distribution, in which each mixture's support spans those of all its components."""

    def is_a_mixture(node: Any) -> bool:
        return isinstance(node, dist.MixtureGeneral) and not node.event_dim

    def widened(node: Any) -> Any:
        if not is_a_mixture(node):
            return node
        parts = list(map(with_whole_mixtures, node.component_distributions))
        if any(type(part.support) is not type(node.support) for part in parts):
            return node  # The user has stated its support.
        sides = zip(zip(*(_bounds(x.support) for x in parts)), (jnp.minimum, jnp.maximum))
        hull = [None if any(x is None for x in xs) else functools.reduce(f, xs) for xs, f in sides]
        return dist.MixtureGeneral(node.mixing_distribution, parts, support=_between(*hull))

    has_any = any(map(is_a_mixture, jax.tree.leaves(law, is_a_mixture)))
    return jax.tree.map(widened, law, is_leaf=is_a_mixture) if has_any else law


def coordinates_of(law: dist.Distribution) -> Coordinates:
    """Those of the base distribution serve for a transformed one, whatever the transforms are."""
    if not is_narrower_than_declared(law):
        support = support_of(law)
        return Coordinates(dist.biject_to(support), _entrywise(support))
    base, steps = taken_apart(law)
    whole = transforms.ComposeTransform([dist.biject_to(support := support_of(base)), *steps])
    return Coordinates(whole, _entrywise(support))


def is_inside(law: dist.Distribution, value: Any) -> jax.Array:
    base, steps = taken_apart(law)
    inside = jnp.array(True)
    for step in reversed(steps):
        inside = inside & jnp.all(step.codomain(value))
        value = step.inv(value)
    return inside & jnp.all(support_of(base)(value))

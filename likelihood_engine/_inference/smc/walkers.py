"""Metropolis steps from a round's draws, which show what its proposal lacks.

Importance weights cannot show a region that the proposal never visits. These steps follow the
posterior itself, and can. They favour the places where the proposal is thin, so that even a small
lack shows. Each moves one coordinate of a map's image, which can lead straight down a funnel.
"""

import numpy as np
from scipy.special import softmax

from ..._posterior import Density
from ..mixture import clipped, effective_size, resample
from .calls import Calls
from .lessons import Lessons
from .proposal import Proposal

_FAVOUR = 0.5
"""The walkers' target is the posterior times the importance weight to this power."""
_SHORTEST, _LONGEST = 0.5, 3.0
"""Of a step, in widths of its coordinate."""
_FEW, _MANY, _CHEAP_BATCH = (256, 6), (512, 16), 1024
"""Walkers and their steps, and the batch from which calls count as cheap."""


def counted_calls(density: Density) -> int:
    """Where calls are cheap the walkers make many, which then count as the search's do."""
    return 0 if density.batch >= _CHEAP_BATCH else _FEW[0] * _FEW[1]


def walk(
    proposal: Proposal, known: Lessons, largest: float, calls: Calls, random: np.random.Generator
) -> tuple[list[Lessons], float]:
    """What the walkers met, and the share of the posterior that outweighs every draw by far.

    Args:
        known: Draws of the posterior. With earlier walkers among them, these go on from there.
        largest: The largest log weight of the proposal's own draws.
    """
    is_cheap = not (counted_calls(calls.density) or calls.approximation.is_in_use)
    (walkers, steps), beyond = _MANY if is_cheap else _FEW, largest + 1
    x, log_density, log_weights = *known[:2], known.log_density - proposal.log_density(known.x)
    favoured = clipped(np.log(known.weights) + _FAVOUR * log_weights, 16)
    starts = resample(softmax(favoured), walkers, random)
    here, tried, path = [array[starts] for array in (x, log_density, log_weights)], [], []
    # The coordinates that set others' widths are the ones that a funnel makes slow.
    chances = 1.0 + proposal.transport.influences
    for step in range(steps):
        own = proposal.maps[step % len(proposal.maps)]
        z, log_jacobian = own.forward(here[0])
        lengths = np.exp(random.uniform(np.log(_SHORTEST), np.log(_LONGEST), walkers))
        is_transport = own is proposal.transport
        moved = random.choice(len(z), walkers, p=chances / chances.sum() if is_transport else None)
        z[moved, np.arange(walkers)] += lengths * random.standard_normal(walkers)
        x, new_log_jacobian = own.inverse(z)
        log_density = calls.searching(x) if is_cheap else calls.rough(x).log_density
        there = [x, log_density, log_density - proposal.log_density(x)]
        gain = there[1] - here[1] + _FAVOUR * (there[2] - here[2]) + log_jacobian - new_log_jacobian
        accepted = gain > -random.standard_exponential(walkers)
        here = [np.where(accepted, new.T, old.T).T for new, old in zip(there, here)]
        tried.append(Lessons.of_values(x, log_density))
        path.append(here)
    x, log_density, log_weights = map(np.concatenate, zip(*path[steps // 2 :]))
    weights = softmax(-_FAVOUR * log_weights)
    worth = effective_size(weights) / len(weights) * walkers * steps / 16
    unreached = float(weights @ (log_weights > beyond))
    return [*tried, Lessons(x, log_density, worth * weights)], unreached

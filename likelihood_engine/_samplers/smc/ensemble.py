"""The particle sampler's state, and its step: propose a batch, and learn from the likelihood."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ... import _distributed
from ..._posterior import Density, blame, key_numbers
from .emulator import TRAINING_POINTS
from .importance import Importance
from .particles import Particles, evaluate, joined
from .tempering import PRIOR_BATCHES, Tempering

_MOST_STALLS = 40


@dataclasses.dataclass
class Ensemble:
    """Only the leading process keeps the particles. The others just help to evaluate them."""

    particles: int
    calls: int = 0
    faults: int = 0
    """The calls that gave NaN."""
    seen: Particles | None = None
    """The latest calls, which the emulator learns from."""
    tempering: Tempering | None = None
    importance: Importance | None = None

    def step(self, density: Density, key: jax.Array) -> None:
        """One batch of calls. It has its own random numbers, so a run can pause anywhere."""
        random = np.random.default_rng([*key_numbers(key), self.calls])
        x, rest = np.zeros((self.particles, density.prior.size)), ()
        with _distributed.failing_together():
            if _distributed.is_leader():
                x, *rest = self._propose(density, key, random)  # type: ignore[assignment]
        batch, faults = evaluate(density, x)
        self.calls, self.faults = self.calls + len(x), self.faults + faults
        if _distributed.ask(lambda: self._learn(batch, random, *rest)):
            nearest = _distributed.from_leader(batch.x[[np.argmin(batch.distance)]])
            reason = blame(density, nearest[0])
            raise ValueError(f"No part of the prior is usable. At the best point tried, {reason}")

    def _propose(self, density: Density, key: jax.Array, random: np.random.Generator) -> Any:
        if self.importance is not None and self.seen is not None:
            self.importance.review(self.seen, random)
            return self.importance.proposal.draw(self.particles, random)
        if self.tempering is not None:
            return (self.tempering.propose(random),)
        counts = range(self.calls, self.calls + self.particles, density.batch)
        drawn = [density.prior_draws(jax.random.fold_in(key, count)) for count in counts]
        return (np.nan_to_num(np.concatenate(drawn, dtype=np.float64)),)

    def _learn(self, batch: Particles, random: np.random.Generator, *rest: Any) -> bool:
        """Returns whether the search for a usable point has failed."""
        # Before the tempering starts, every draw of the prior is needed.
        self.seen = joined([self.seen, batch]) if self.seen else batch
        self.seen = self.seen.at(np.s_[-TRAINING_POINTS:]) if self.tempering else self.seen
        if self.importance is not None:
            self.importance.add(batch, *rest)
        elif self.tempering is not None:
            self.tempering.accept(batch, random)
            has_mixed = self.tempering.has_mixed()
            if has_mixed and self.tempering.is_at_the_posterior:
                tempered = self.tempering.moved.shaped(-1)
                self.importance = Importance.start(tempered, 2 * self.particles)
            elif has_mixed:
                self.tempering.next_stage(random)
        elif self.calls == PRIOR_BATCHES * self.particles:
            self.tempering = Tempering.start(self.seen, random)
        return self.tempering is not None and self.tempering.stalls >= _MOST_STALLS

    def prior_share(self) -> dict[str, float]:
        """What the variance limit keeps of the prior, where the likelihood is not zero anyway."""
        assert self.tempering is not None
        kept = min(float(np.exp(self.tempering.log_usable - self.tempering.log_supported)), 1.0)
        error = kept * float(np.sqrt(self.tempering.share_variance))
        return {"prior_share_kept": kept, "prior_share_error": error}

"""The posterior density on the unconstrained vector, as a module that carries its samples."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from .. import _distributed
from .._data.params import Flat
from .._engine import EVERYWHERE, compile_ahead, quick_jit
from .._likelihood import (
    BATCH,
    SUBSET_BATCH,
    TOGETHER,
    Core,
    Detail,
    Summary,
    batch_for,
    chosen_sets,
)
from .centring import Centring
from .lockstep import leaders
from .points import to_params
from .prior import Prior
from .product import Product

_LARGEST_BATCH = 2**13
_COST_OF_A_LAUNCH = 2**26
"""A batch of this cost takes a few milliseconds, beside which its launch is short."""
_COST_OF_A_COORDINATE = 2**10
_NEGLIGIBLE = 2**8


class Evaluation(NamedTuple):
    log_likelihood: Any
    """Of all the likelihoods and factors together."""
    summaries: list[Summary]
    diagnostics: list[Any]
    """Each likelihood's ``Diagnostics``, or None."""
    factors: dict[str, Any]
    log_prior: Any
    values: dict[str, Any]
    """The parameters by name."""

    @property
    def log_density(self) -> Any:
        return self.log_prior + self.log_likelihood


class Constrained(NamedTuple):
    """All of an ``Evaluation`` that needs no samples."""

    sets: list[Flat]
    """The parameters of each likelihood."""
    factors: dict[str, Any]
    log_prior: Any
    values: dict[str, Any]

    def evaluation(self, summaries: list[Summary], diagnostics: list[Any]) -> Evaluation:
        """Completed on the host, by what each likelihood has given."""
        terms = [*(summary.log_likelihood for summary in summaries), *self.factors.values()]
        with np.errstate(invalid="ignore", over="ignore"):
            total = sum(terms, np.zeros_like(self.log_prior))
        return Evaluation(total, summaries, diagnostics, *self[1:])


class Density(eqx.Module):
    """Pass it to ``jit`` as an argument, so that its samples are not copied into the program."""

    likelihood: Product
    prior: Prior = eqx.field(static=True)
    batch: int = eqx.field(static=True, default=BATCH)
    is_led: bool = eqx.field(static=True, default=False)
    """Whether it is taken at the leading process's point, whatever the others give."""

    @property
    def fingerprint(self) -> str:
        """Of the prior and the factors."""
        return self.prior.fingerprint + "".join(x.fingerprint for _, x in self.likelihood.factors)

    def led(self) -> "Density":
        """For a sampler that runs ``in_lockstep``."""
        return dataclasses.replace(self, is_led=jax.process_count() > 1)

    def fingerprints(self) -> dict[str, str | None]:
        """A hash of each of the user's functions."""
        product = self.likelihood
        hashes: dict[str, Any] = {f"factor/{name}": x.fingerprint for name, x in product.factors}
        for name, core in zip(product.names, product.cores):
            hashes |= product.keyed(name, core.fingerprints())
        return hashes | {"prior": self.prior.density_fingerprint}

    def require_enough_digits(self, point: np.ndarray) -> None:
        """In float32, refuse samples whose rounding matters at that point of the posterior."""
        product = self.likelihood
        if product.dtype != np.float64:
            with _distributed.failing_together():
                params = jax.device_get(to_params(self.prior, np.asarray(point)))
                for core in product.cores:
                    core.require_enough_digits(product.own(core, params))

    def in_large_batches(self) -> "Density":
        """For evaluations of many thousands of points, which should fill an accelerator."""
        batch = min(max(BATCH, _power_of_two_within(_COST_OF_A_LAUNCH / self.cost)), _LARGEST_BATCH)
        return dataclasses.replace(self, batch=batch)

    @property
    def cost(self) -> float:
        """A call's time on these devices, as the numbers that one core computes in it."""
        cores = self.likelihood.cores
        likelihoods = sum(core.work() / core.host.plan.layout.cores for core in cores)
        return likelihoods + _COST_OF_A_COORDINATE * self.prior.size

    @property
    def work(self) -> float:
        """The numbers that a call computes. Unlike its cost, that is the same on any devices."""
        likelihoods = sum(core.work() for core in self.likelihood.cores)
        return likelihoods + _COST_OF_A_COORDINATE * self.prior.size

    def __call__(self, x: jax.Array) -> jax.Array:
        x = leaders(self.likelihood.mesh, x) if self.is_led else x
        params, log_prior = self.prior.constrain(x)
        total = log_prior + self.likelihood.log_likelihood(params)
        return jnp.where(log_prior == -jnp.inf, -jnp.inf, total)

    def in_centring(self, y: jax.Array, centring: Centring | None) -> tuple[jax.Array, jax.Array]:
        """The log density of those coordinates, and the point in the prior's own."""
        x, log_jacobian = self.prior.from_centring(y, centring)
        return self(x) + log_jacobian, x

    def everywhere(self, arrays: Any) -> Any:
        """The leading process's host arrays, on all of the samples' devices."""
        return _distributed.replicate(_distributed.from_leader(arrays), self.likelihood.mesh)

    def evaluations(self, points: np.ndarray, detail: Detail = "few") -> Iterator[Evaluation]:
        """Everything about each of the leading process's points, on the host, a batch at a time."""
        for evaluation in self._evaluations(_distributed.from_leader(points), detail):
            yield self._named(_distributed.from_leader(evaluation))

    def evaluate(self, points: np.ndarray, detail: Detail = "few") -> Evaluation:
        return self.evaluate_shared(_distributed.from_leader(points), detail)

    def evaluate_shared(self, points: np.ndarray, detail: Detail = "few") -> Evaluation:
        """Of points that all processes have. Their hosts exchange only the end result."""
        batches = self._evaluations(points, detail)
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        return self._named(_distributed.from_leader(joined))

    def _named(self, evaluation: Evaluation) -> Evaluation:
        each = zip(self.likelihood.cores, evaluation.diagnostics)
        return evaluation._replace(diagnostics=[d and core.named(d) for core, d in each])

    def _evaluations(self, points: np.ndarray, detail: Detail) -> Iterator[Evaluation]:
        launched: list[Any] = []
        # The devices go on to the next batch while the host takes this one.
        for batch in itertools.chain(self._launches(points, detail), [None]):
            if launched:
                constrained, pairs = launched.pop()
                rows = operator.itemgetter(slice(len(constrained.log_prior)))
                pairs = jax.tree.map(rows, jax.tree.map(np.asarray, pairs))
                yield constrained.evaluation([x for x, _ in pairs], [d for _, d in pairs])
            launched.append(batch)

    def _launches(self, points: np.ndarray, detail: Detail) -> Iterator[tuple[Constrained, Any]]:
        details, size = self._planned(detail)
        product = self.likelihood
        for start in range(0, len(points), self.prior_batch):
            some = points[start : start + self.prior_batch]
            constrained = jax.tree.map(np.asarray, self.constrained(some))
            for first in range(0, len(some), size):
                rows = np.arange(first, min(first + size, len(some)))
                batch = jax.tree.map(operator.itemgetter(rows), constrained)
                padded = [chosen_sets(x, np.resize(rows, size)) for x in constrained.sets]
                with jax.set_mesh(None):
                    each = zip(product.cores, _distributed.replicate(padded, product.mesh), details)
                    pairs = [core.summaries(sets, with_terms) for core, sets, with_terms in each]
                yield batch, pairs

    @property
    def _is_mostly_samples(self) -> bool:
        """Whether the prior and the factors are a negligible part of a call."""
        of_the_prior = _COST_OF_A_COORDINATE * self.prior.size
        return not self.likelihood.factors and self.work > _NEGLIGIBLE * of_the_prior

    @property
    def prior_batch(self) -> int:
        """The points of ``constrained``. It suits calls on subsets too, which then share that."""
        if not self._is_mostly_samples:
            return self.batch
        unit = TOGETHER * self.likelihood.mesh.size
        return -(-max(SUBSET_BATCH, self.batch) // unit) * unit

    def constrained(self, points: np.ndarray, size: int | None = None) -> Constrained:
        """On all the devices, for points that all processes have, repeated up to that size."""
        with jax.set_mesh(None):
            program, *arguments = self._constraining(points, size or self.prior_batch)
            return program(*arguments)

    def _constraining(self, points: np.ndarray, size: int) -> tuple[Any, "Density", jax.Array]:
        padded = np.resize(points, (size, self.prior.size))
        program = _CONSTRAINED[0 if self._is_mostly_samples else 1]
        # The program does not depend on the batch, and is not to be compiled again for another.
        density = dataclasses.replace(self, batch=BATCH)
        return program, density, _distributed.replicate(padded, self.likelihood.mesh)

    def _planned(self, detail: Detail) -> tuple[tuple[bool, ...], int]:
        """Which likelihoods give their terms, and a batch whose terms take little memory."""
        # The terms of few events always come, so that one compiled program serves every use.
        # So do those of few rows, but for large batches, where they would slow many calls.
        details = tuple(
            core.is_covered_by(detail) or (core.has_few_terms and self.batch <= BATCH)
            for core in self.likelihood.cores
        )
        terms = sum(core.formula.events for core in compress(self.likelihood.cores, details))
        return details, batch_for(terms, self.batch)

    def compile_ahead(self, detail: Detail = "few") -> list[Any]:
        """Begin on the programs of ``evaluate``. Wait for them before using that."""
        details, size = self._planned(detail)
        product = self.likelihood

        with jax.set_mesh(None):
            origin = np.zeros((1, self.prior.size), product.dtype)
            compiling = [compile_ahead(*self._constraining(origin, self.prior_batch))]
            each = zip(product.cores, details)
            return compiling + [core.compile_summaries(size, terms) for core, terms in each]

    def at(self, point: np.ndarray) -> Evaluation:
        """One point, with every likelihood's diagnostics."""
        alone = dataclasses.replace(self, batch=1)
        point = point[None].astype(self.likelihood.dtype)
        return jax.tree.map(lambda x: x[0], alone.evaluate(point, "all"))

    def sets_of(self, core: Core, values: dict[str, np.ndarray]) -> Flat:
        """One likelihood's parameter sets on the host, from an ``Evaluation``'s ``values``."""

        def flat(one: dict[str, jax.Array]) -> Flat:
            params = self.likelihood.own(core, self.prior.structure.from_names(one))
            return core.structure.flatten(params)

        with jax.set_mesh(None):
            return jax.device_get(quick_jit(jax.vmap(flat), effort=0)(values))

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return _distributed.from_leader(np.asarray(_gradients(self, self.everywhere(points))))

    def compiled_gradients(self, points: jax.Array) -> Any:
        """The program behind ``gradients``, which takes the density and such points."""
        return _gradients.lower(self, points).compile()

    def compile_prior_draws(self) -> Any:
        """Begin on the program of ``prior_draws``, as ``compile_ahead`` does."""
        return compile_ahead(_prior_draws, self.prior, np.zeros((self.batch, 2), np.uint32))

    def prior_draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        words = random.integers(2**32, size=(count, 2), dtype=np.uint32)
        batches = np.resize(words, (-(-count // self.batch), self.batch, 2))
        return np.concatenate([_prior_draws(self.prior, batch) for batch in batches])[:count]


def _power_of_two_within(most: float) -> int:
    return 2 ** int(np.log2(max(most, 1)))


def _constrained(density: Density, points: jax.Array) -> Constrained:
    def one(x: jax.Array) -> Constrained:
        params, log_prior = density.prior.constrain(x)
        product = density.likelihood
        sets = [core.structure.flatten(product.own(core, params)) for core in product.cores]
        values = density.prior.structure.by_name(params)
        return Constrained(sets, product.log_factors(params), log_prior, values)

    everywhere = NamedSharding(density.likelihood.mesh, EVERYWHERE)
    return jax.lax.with_sharding_constraint(jax.vmap(one)(points), everywhere)


_CONSTRAINED = [quick_jit(_constrained, effort) for effort in (0, 1)]


@quick_jit
def _gradients(density: Density, points: jax.Array) -> jax.Array:
    return jax.vmap(jax.grad(lambda x: density(x)))(points)


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _prior_draws(prior: Prior, words: jax.Array) -> jax.Array:
    return jax.vmap(prior.draw_with)(words)

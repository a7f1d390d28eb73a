"""Faults of a model that can be found before sampling."""

import dataclasses
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _distributed
from .._likelihood import (
    Core,
    Diagnostics,
    Summary,
    added_terms,
    chosen_sets,
    pointwise,
    shortfalls,
)
from .._messages import byte_size, listing, values_of
from .._posterior import (
    REMEDY,
    Density,
    EdgeSearch,
    Evaluation,
    Posterior,
    density_of,
    fault_among,
    find_starts,
    is_faulty,
    key_numbers,
    likelihoods_of,
    prior_steps,
)
from .._store.result import DataSet

_PRIOR_DRAWS = 128
_BEST_DRAWS = 16
_POINTS = 4


class Finding(NamedTuple):
    level: str
    """"ok", "warning", or "stop" if the run cannot start."""
    message: str
    remedy: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    findings: tuple[Finding, ...]

    @property
    def can_start(self) -> bool:
        return all(finding.level != "stop" for finding in self.findings)

    def __repr__(self) -> str:
        lines = []
        for level, message, remedy in self.findings:
            parts = [*message.splitlines(), *([f"Remedy: {remedy}"] if remedy else [])]
            wrapped = [line for data_set in parts for line in textwrap.wrap(data_set, 90)]
            lines += [
                f"{level.upper() if i == 0 else '':<9}{line}" for i, line in enumerate(wrapped)
            ]
        return "\n".join([*lines, f"The run {'can' if self.can_start else 'cannot'} start."])


def check(posterior: Posterior, *, key: jax.Array, hard_edges: Sequence[str] = ()) -> Check:
    """Try the model on draws from the prior. ``hard_edges`` are those already known."""
    density = density_of(posterior)
    known = density.prior.coordinates_of_edges(hard_edges)
    draws = density.prior_draws(_PRIOR_DRAWS, np.random.default_rng(key_numbers(key)))
    product = density.likelihood
    findings = list[Finding]()
    evaluation = density.evaluate(draws, "events")
    likelihoods = likelihoods_of(posterior)
    for index, (name, core) in enumerate(zip(product.names, product.cores)):
        summary = evaluation.summaries[index]
        d = evaluation.diagnostics[index]
        about_it = [Finding("ok", repr(likelihoods[name]))]
        about_it += [_support(summary, d), *_variance(core, summary, d)]
        about_it += _reach(density, index, evaluation)
        findings += [_named(density, name, finding) for finding in about_it]
    findings.append(_faults(density, draws, evaluation))
    try:
        starts = find_starts(density, key_numbers(key), _POINTS)[0]
        density.require_enough_digits(starts[0])
    except ValueError as error:
        message, _, remedy = str(error).rpartition(". ")
        stop = Finding("stop", message + ".", remedy)
        return Check((*findings, *_agreements(density, draws[:_POINTS]), stop))
    findings += _agreements(density, np.concatenate([starts[:2], draws[:2]]))
    return Check((*findings, _edges(density, starts, draws, known), _speed(density, starts)))


def _named(density: Density, name: str, finding: Finding) -> Finding:
    return finding._replace(
        message=DataSet(name, {}, density.likelihood.is_joint).about(finding.message)
    )


def _agreements(density: Density, points: np.ndarray) -> Iterator[Finding]:
    product = density.likelihood
    sets = [jax.device_get(density.prior.constrain(x)[0]) for x in points]
    for name, core in zip(product.names, product.cores):
        yield _named(
            density, name, _agreement(core, [product.own(core, params) for params in sets])
        )


def _agreement(core: Core, sets: list[Any]) -> Finding:
    if not any(faults := _distributed.gather(_described(core, sets))):
        message = "The engine agrees with the plain model on real samples, in value and gradient."
        return Finding("ok", message)
    remedy = "If the model, or an array that it uses, has changed, build the likelihood again."
    if core.host.plan.kernel != "portable":
        remedy += ' Otherwise set kernel="portable" (in a config, under [compute]), and report it.'
    return Finding("stop", next(filter(None, faults)), remedy)


def _described(core: Core, sets: list[Any]) -> str | None:
    fault = core.disagreement(sets)
    return fault and f"{fault[0]}, for {values_of(core.structure.by_name(fault[1]))}."


def _faults(density: Density, draws: np.ndarray, evaluation: Evaluation) -> Finding:
    if fault := fault_among(density, draws, evaluation):
        return Finding("stop", fault, REMEDY)
    count = int(is_faulty(evaluation).sum())
    aside = f", but for {count} that are so absurd that it overflows" if count else ""
    message = f"The model is never NaN or +inf in {len(draws)} draws from the prior{aside}."
    return Finding("ok", message)


def _support(summary: Summary, d: Diagnostics | None) -> Finding:
    if d is None:
        alive = np.mean(summary.failures == 0)
        message = f"Every row has support at once in {alive:.0%} of the prior."
        remedy = "Check the rows' units, or widen the prior."
        return Finding("ok", message) if alive >= 0.05 else Finding("warning", message, remedy)
    empty = np.isneginf(added_terms(d))
    if rare := [d.names[i] for i in np.flatnonzero(empty.mean(axis=0) > 0.95).tolist()]:
        return Finding(
            "warning",
            f"These events have no support in over 95% of the prior: {listing(rare)}.",
            "Check their units and frame, widen the prior, or leave them out.",
        )
    alive = 1 - empty.any(axis=1).mean()
    return Finding("ok", f"Every event has support at once in {alive:.0%} of the prior.")


def _variance(core: Core, summary: Summary, d: Diagnostics | None) -> Iterator[Finding]:
    limit = core.formula.max_variance
    variance = summary.variance
    finite = np.flatnonzero(np.isfinite(variance) & (variance > 0))
    if core.formula.is_exact and not finite.size:
        yield Finding("ok", "The sums are exact, so there is no Monte Carlo variance.")
        return
    passing = np.mean(variance <= (limit or 1))
    bound = f"the limit of {limit:g}" if limit else "1 (there is no limit)"
    message = f"The variance is within {bound} in {passing:.0%} of the prior."
    if finite.size and d is not None and not core.formula.is_exact:
        # The most probable draws say most about the region that the sampler will visit.
        with np.errstate(invalid="ignore"):
            best = finite[np.argsort(-pointwise(d).sum(axis=1)[finite])[:_BEST_DRAWS]]
        shares = np.mean(d.event_variance[best] / variance[best, None], axis=0)
        worst = ", ".join(
            f"{shares[i]:.0%} from event {d.names[i]!r}" for i in np.argsort(-shares)[:3]
        )
        message += (
            f" At the best draws {max(1 - shares.sum(), 0):.0%} is from the injections, {worst}."
        )
    if passing >= 0.5:
        yield Finding("ok", message)
    else:
        remedy = "If the posterior reaches such variance, add samples where the share is largest."
        yield Finding(
            "warning", message, remedy + ("" if limit else " Set max_variance, with taper.")
        )


def _reach(density: Density, index: int, evaluation: Evaluation) -> list[Finding]:
    """Whether the injections cover the population, at the draws that fit best and at the rest."""
    core = density.likelihood.cores[index]
    summary = evaluation.summaries[index]
    if not core.formula.has_injections:
        return []
    sets = density.sets_of(core, evaluation.values)
    usable = np.isfinite(summary.unlimited)
    ranked = np.argsort(-summary.unlimited)[: usable.sum()]
    for level, where, chosen in [
        ("stop", "That is at the prior's draws that fit best.", ranked[:_BEST_DRAWS]),
        ("warning", "That is on average over the prior, and may not hold where it fits.", ranked),
    ]:
        lacks = shortfalls(core, chosen_sets(sets, chosen), summary.log_selection[chosen])
        if findings := [Finding(level, f"{each} {where}", each.remedy) for each in lacks]:
            return findings
    return [Finding("ok", "The population stays within the range of the injections.")]


def _edges(
    density: Density, starts: np.ndarray, draws: np.ndarray, known: tuple[int, ...]
) -> Finding:
    search = EdgeSearch(density, starts, prior_steps(draws), with_gradients=True, with_walls=True)
    unknown = [name for name, place in density.prior.places.items() if place.start not in known]
    suspects = list(filter(search.has_an_edge, unknown))
    if not suspects:
        aside = ", apart from the hard edges given" if known else ""
        return Finding("ok", f"Every gradient agrees with a finite difference{aside}.")
    return Finding(
        "warning",
        f"The gradient disagrees with a finite difference in {listing(suspects)}. That marks a "
        "hard edge, which no gradient step can cross well.",
        "Smooth the edge if you can. Otherwise list them in hard_edges, or leave that list out, "
        "and the gradient samplers search for themselves.",
    )


def _speed(density: Density, starts: np.ndarray) -> Finding:
    points = density.everywhere(starts)
    seconds = []
    program = density.compiled_gradients(points)
    for _ in range(3):
        began = time.perf_counter()
        program(density, points).block_until_ready()
        seconds.append(time.perf_counter() - began)
    memory = program.memory_analysis()
    scratch = (
        f", with {byte_size(memory.temp_size_in_bytes)} of scratch on each device" if memory else ""
    )
    return Finding(
        "ok",
        f"A gradient step of {len(starts)} chains takes {1000 * min(seconds):.3g} ms{scratch}.",
    )

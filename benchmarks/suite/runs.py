"""One run of a sampler or a rival on a problem, with its defaults."""

import functools
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import infer
from scipy.special import softmax

import likelihood_engine as le
from likelihood_engine._inference.weights import resample

from .problem import Draws, Problem

RIVALS = "numpyro", "numpyro-dense", "nautilus"
_CHAINS, _DRAWS = 4, 1000
_OF_THE_SAMPLES = "Monte Carlo", "variance limit of", "injections end"
"""Such warnings are about the data. The answer is for the same data, and so shares that fault."""


class Run(NamedTuple):
    draws: Draws
    seconds: float
    """From the model to the draws, with building and compiling."""
    warnings: list[str]
    facts: dict[str, Any]


def run(problem: Problem, sampler: str, seed: int) -> Run:
    initial = None
    if problem.earlier and sampler not in RIVALS:
        with warnings.catch_warnings(action="ignore", category=le.ConvergenceWarning):
            key = jax.random.key(~seed)
            initial = le.sample(problem.earlier(), sampler=sampler, key=key, progress=False)
    began = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as said:
        if sampler == "nautilus":
            draws, facts = _nautilus(problem, seed)
        elif sampler in RIVALS:
            draws, facts = _numpyro(problem, seed, is_dense=sampler.endswith("dense"))
        else:
            draws, facts = _ours(problem, sampler, seed, initial)
    texts = [str(each.message) for each in said if each.category is le.ConvergenceWarning]
    texts = [text for text in texts if not any(words in text for words in _OF_THE_SAMPLES)]
    return Run(draws, time.perf_counter() - began, texts, facts)


def _ours(problem: Problem, sampler: str, seed: int, initial: Any) -> tuple[Draws, dict[str, Any]]:
    options: Any = {"sampler": sampler, "draws": problem.draws, "initial": initial}
    result = le.sample(problem.posterior(), key=jax.random.key(seed), progress=False, **options)
    kept = "log_evidence", "log_evidence_error", "likelihood_calls", "subset_calls", "warmup", "smc"
    facts = {name: result.attrs[name] for name in kept if name in result.attrs}
    if "diverging" in result["sample_stats"]:
        facts["divergences"] = int(result["sample_stats"]["diverging"].sum())
    return le.analysis.posterior_draws(result), facts


def _numpyro(problem: Problem, seed: int, is_dense: bool) -> tuple[Draws, dict[str, Any]]:
    """On one core, the chains are quickest in turn within one compiled program."""
    chains = infer.MCMC(
        infer.NUTS(problem.numpyro_model, dense_mass=is_dense),
        num_warmup=_DRAWS,
        num_samples=_DRAWS,
        num_chains=_CHAINS,
        chain_method=lambda chain: jax.jit(functools.partial(jax.lax.map, chain)),
        progress_bar=False,
    )
    chains.run(jax.random.key(seed))
    divergences = int(chains.get_extra_fields()["diverging"].sum())
    return jax.device_get(chains.get_samples(group_by_chain=True)), {"divergences": divergences}


def _nautilus(problem: Problem, seed: int) -> tuple[Draws, dict[str, Any]]:
    import nautilus

    posterior = problem.posterior()
    batch = jax.jit(lambda likelihood, u: jax.vmap(likelihood)(posterior.from_unit_cube(u)))
    sampler = nautilus.Sampler(
        lambda u: u,
        lambda u: np.nan_to_num(batch(posterior.likelihood, u), nan=-np.inf, neginf=-np.inf),
        n_dim=posterior.dim,
        vectorized=True,
        seed=seed,
    )
    # Its manual asks for the exploration to be discarded where the evidence matters.
    sampler.run(n_eff=_CHAINS * _DRAWS, discard_exploration=True)
    u, log_weights, _ = sampler.posterior()
    random = np.random.default_rng(seed)
    chosen = random.permutation(resample(softmax(log_weights), _CHAINS * _DRAWS, random))
    draws = posterior.from_unit_cube(u[chosen].reshape(_CHAINS, _DRAWS, -1))
    facts = {
        "log_evidence": float(sampler.log_z),
        "log_evidence_error": float(sampler.n_eff**-0.5),
        "likelihood_calls": int(sampler.n_like),
    }
    return jax.device_get(draws), facts

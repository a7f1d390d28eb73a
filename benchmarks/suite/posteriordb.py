"""posteriordb's posteriors, with its reference draws' moments or those of a long run of NumPyro."""

import functools
import json
import pathlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from arviz_stats.base import array_stats
from numpyro import handlers, infer
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import likelihood_engine as le

from . import posteriordb_models as models
from .problem import Answer, Draws, Moments, Problem

_FOLDERS = {
    models.glmm_poisson: "GLMM_Poisson_data-GLMM_Poisson_model",
    models.ark: "arK-arK",
    models.arma: "arma-arma11",
    models.hmm_drive: "bball_drive_event_0-hmm_drive_0",
    models.diamonds: "diamonds-diamonds",
    models.dugongs: "dugongs_data-dugongs_model",
    models.earnings: "earnings-earn_height",
    models.eight_schools: "eight_schools-eight_schools_noncentered",
    models.garch: "garch-garch11",
    models.gp_pois_regr: "gp_pois_regr-gp_pois_regr",
    models.gp_regr: "gp_pois_regr-gp_regr",
    models.hmm_example: "hmm_example-hmm_example",
    models.lotka_volterra: "hudson_lynx_hare-lotka_volterra",
    models.irt_2pl: "irt_2pl-irt_2pl",
    models.kidiq: "kidiq-kidscore_interaction",
    models.kilpisjarvi: "kilpisjarvi_mod-kilpisjarvi",
    models.gauss_mix: "low_dim_gauss_mix-low_dim_gauss_mix",
    models.lsat: "lsat_data-lsat_model",
    models.mesquite: "mesquite-mesquite",
    models.nes: "nes2000-nes",
    models.radon: "radon_mn-radon_variable_intercept_slope_centered",
    models.rats: "rats_data-rats_model",
    models.blr: "sblrc-blr",
    models.seeds: "seeds_data-seeds_model",
}
_NON_CENTRED = {
    models.glmm_poisson: ["eps"],
    models.irt_2pl: ["theta", "a_base"],
    models.radon: ["alpha", "beta"],
    models.seeds: ["b"],
}
"""The sites that NumPyro needs rewritten, to converge in its long run.

``a_base`` is NumPyro's name for the normal variable of which a log-normal ``a`` is the exponential.
"""
_LONG_RUN, _LEAST_EFFECTIVE, _MOST_R_HAT = 3000, 1500, 1.01


def problems(data: pathlib.Path) -> dict[str, Callable[[], Problem]]:
    return {
        model.__name__: functools.partial(_problem, model, data / folder)
        for model, folder in _FOLDERS.items()
    }


def _problem(of_data: Callable[[dict], None], folder: pathlib.Path) -> Problem:
    stated = json.loads((folder / "data.json").read_text())
    data = {name: np.array(x) if isinstance(x, list) else x for name, x in stated.items()}
    model = functools.partial(of_data, data)
    posterior = functools.partial(le.Posterior.from_numpyro, model)
    if (reference := folder / "reference.json").exists():
        return Problem("nuts", posterior, lambda: _published(reference), _by_entry, model)
    answer = functools.partial(_of_a_long_run, model, _NON_CENTRED.get(of_data, []))
    return Problem("nuts", posterior, answer, _with_log_scales, model)


def _published(reference: pathlib.Path) -> Answer:
    entries = json.loads(reference.read_text())
    return Answer({name: Moments(entry["mean"], entry["sd"]) for name, entry in entries.items()})


def _by_entry(draws: Draws) -> Draws:
    """Under Stan's names."""
    entries = {name: values for name, values in draws.items() if values.ndim == 2}
    for name in draws.keys() - entries.keys():
        for index in range(draws[name].shape[2]):
            entries[f"{name}[{index + 1}]"] = draws[name][:, :, index]
    return entries


def _with_log_scales(draws: Draws) -> Draws:
    return {
        name: np.log(values) if name in ("tau", "a") or name.startswith("sigma") else values
        for name, values in draws.items()
    }


def _of_a_long_run(model: Callable[[], None], non_centred: Sequence[str]) -> Answer:
    log_normal = [name.removesuffix("_base") for name in non_centred if name.endswith("_base")]
    rewritten = handlers.reparam(model, {name: TransformReparam() for name in log_normal})
    rewritten = handlers.reparam(rewritten, {name: LocScaleReparam(0) for name in non_centred})
    size = le.Posterior.from_numpyro(model).dim
    kernel = infer.NUTS(rewritten, target_accept_prob=0.9, dense_mass=size < 50)
    chains = infer.MCMC(
        kernel,
        num_warmup=1000,
        num_samples=_LONG_RUN,
        num_chains=4,
        chain_method=jax.vmap if size < 50 else lambda run: functools.partial(jax.lax.map, run),
        progress_bar=False,
    )
    chains.run(jax.random.key(0))
    drawn = jax.device_get(chains.get_samples(group_by_chain=True))
    moments = {}
    for name, values in _with_log_scales(drawn).items():
        if name.endswith(("_base", "_decentered")):
            continue
        effective = array_stats.ess(values, chain_axis=0, draw_axis=1).min()
        r_hat = array_stats.rhat(values, chain_axis=0, draw_axis=1).max()
        if effective < _LEAST_EFFECTIVE or r_hat > _MOST_R_HAT:
            raise RuntimeError(f"NumPyro's {name} has not converged: {effective=}, {r_hat=}.")
        moments[name] = Moments(values.mean(axis=(0, 1)), values.std(axis=(0, 1)))
    return Answer(moments)

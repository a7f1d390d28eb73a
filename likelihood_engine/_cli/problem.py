"""From a config to a posterior on the devices."""

import contextlib
import functools
import json
import os
import pathlib
import runpy
import sys
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.sharding import Mesh

from .. import _distributed, gw
from .._engine import CHAINS, DATA, offer_all_cores
from .._likelihood import Likelihood
from .._messages import choices
from .._posterior import Posterior
from .config import Section, parse_config
from .inputs import load_inputs
from .names import columns_in_use
from .priors import build_prior, example_params
from .simulate import POPULATIONS

_MODELS = {"gwtc3": gw.gwtc3, "gwtc4": gw.gwtc4} | {n: p.model for n, p in POPULATIONS.items()}
_PRIORS = {"gwtc3": gw.gwtc3_prior, "gwtc4": gw.gwtc4_prior}
_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
SECONDS_TO_NOTICE_A_DEATH = 30


def start_jax(config: Section, distributed: dict[str, Any]) -> None:
    """Set the precision and the devices, and join the other processes if there are any."""
    compute = config.section("compute")
    jax.config.update("jax_enable_x64", compute.get("precision", "float64") == "float64")
    launched = any(int(os.environ.get(name, 1)) > 1 for name in _LAUNCHER_SIZES)
    if "devices" in compute:
        with contextlib.suppress(RuntimeError):  # JAX is running: the mesh is checked below.
            count = distributed.get("num_processes", 1)
            jax.config.update(
                "jax_num_cpu_devices", 1 if launched else -(-compute["devices"] // count)
            )
    if distributed or launched:
        seconds = SECONDS_TO_NOTICE_A_DEATH
        jax.distributed.initialize(
            **distributed, heartbeat_timeout_seconds=seconds, shutdown_timeout_seconds=seconds
        )
    offer_all_cores()


def stored_config(result: xr.DataTree) -> tuple[Section, pathlib.Path] | None:
    """The config that gave a result and its data's folder, with JAX started as it asks."""
    if "config" not in result.attrs or "paths" not in result.attrs:
        return None
    paths = json.loads(result.attrs["paths"])
    config = parse_config(result.attrs["config"], pathlib.Path(paths["config"]))
    start_jax(config, {})
    return config, pathlib.Path(paths["data"])


def build_posterior(config: Section, data_folder: pathlib.Path) -> Posterior:
    with _distributed.failing_together():
        section = config.section("model")
        model = _function(section, "function", _MODELS)
        base = _function(section, "prior", _PRIORS)() if "prior" in section else {}
        prior = build_prior(config, base)
        if not prior:
            raise config.error(
                "priors", "is missing. Give each parameter a prior or a fixed value."
            )
        example = example_params(prior)
        selection = _function(section, "selection", {}) if "selection" in section else None
        columns = columns_in_use(config, model, selection, example)
        events, injections = load_inputs(config, data_folder, columns)
        if injections is not None:
            section.refuse(["selection"], "beside injections")
        mesh = _mesh(config.section("compute"))
    options = section.given("poisson", "max_variance", "taper")
    options |= config.section("compute").given("memory_budget", "kernel")
    likelihood = Likelihood(
        model, events, example, selection=injections or selection, mesh=mesh, **options
    )
    return Posterior(likelihood, prior)


def _function(section: Section, key: str, built_in: dict[str, Any]) -> Any:
    text = section[key]
    if text in built_in:
        return built_in[text]
    file, _, name = text.rpartition(":")
    if not file:
        raise section.error(
            key, f'is {text!r}. Give "file.py:function", or one built in. {choices(text, built_in)}'
        )
    path = (section.path.parent / file).resolve()
    if not path.is_file():
        raise section.error(key, f"names {path}, which does not exist. Paths start at the config.")
    functions = {n: x for n, x in _load(path).items() if callable(x) and not n.startswith("_")}
    if name not in functions:
        raise section.error(key, f"names {name!r}, which {file} lacks. {choices(name, functions)}")
    return functions[name]


@functools.cache
def _load(path: pathlib.Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    return runpy.run_path(str(path))


def _mesh(compute: Section) -> Mesh | None:
    if not compute.given("devices", "chain_devices"):
        return None
    count, for_chains = compute.get("devices", jax.device_count()), compute.get("chain_devices", 1)
    if count > jax.device_count() or (jax.process_count() > 1 and count != jax.device_count()):
        raise compute.error(
            "devices", f"is {count}, but there are {jax.device_count()}. Change or remove it."
        )
    if count % for_chains:
        raise compute.error(
            "chain_devices", f"is {for_chains}. Give a divisor of the {count} devices."
        )
    return Mesh(np.array(jax.devices()[:count]).reshape(for_chains, -1), (CHAINS, DATA))

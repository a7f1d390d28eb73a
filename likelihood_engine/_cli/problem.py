"""From a config to a posterior on the devices."""

import contextlib
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed, gw
from .._cluster import initialize_cluster, launch_of
from .._engine import CHAINS, DATA, offer_all_cores
from .._likelihood import Likelihood
from .._posterior import Posterior
from .binaries import with_reference
from .config import DATA_TABLES, Section
from .functions import named_function
from .inputs import load_inputs
from .names import columns_in_use, refuse_misspellings
from .priors import build_prior, example_params
from .simulate import POPULATIONS

_MODELS = {"gwtc3": gw.gwtc3, "gwtc4": gw.gwtc4} | {n: p.model for n, p in POPULATIONS.items()}
_BUILT_IN: dict[str, Any] = {
    "selection_model": _MODELS,
    "event_term": {"signal_or_noise": gw.signal_or_noise},
}
_PRIORS = {"gwtc3": gw.gwtc3_prior, "gwtc4": gw.gwtc4_prior}


def start_jax(config: Section, cluster: dict[str, Any]) -> None:
    """Set the precision and the devices, and join the other processes if there are any.

    ``cluster`` has the arguments of ``initialize_cluster`` that the user gave.
    """
    compute = config.section("compute")
    jax.config.update("jax_enable_x64", compute.get("precision", "float64") == "float64")
    if "devices" in compute:
        with contextlib.suppress(RuntimeError):  # JAX is running: the mesh is checked below.
            launch = launch_of(os.environ)
            count = cluster.get("processes") or (launch.size if launch else 1)
            jax.config.update("jax_num_cpu_devices", -(-compute["devices"] // count))
    initialize_cluster(**cluster)
    offer_all_cores()


def build_posterior(config: Section, data_folder: pathlib.Path) -> Posterior:
    with _distributed.failing_together():
        section, compute = config.section("model"), config.section("compute")
        data_sets = _data_sets(config)
        options = {name: _options(own.section("model"), section) for name, own in data_sets.items()}
        base = named_function(section, "prior", _PRIORS)() if "prior" in section else {}
        hyperparameters, prior = build_prior(config, base)
        if not prior:
            raise config.error(
                "priors", "is missing. Give each parameter a prior or a fixed value."
            )
        example = {n: x for n, x in example_params(hyperparameters | prior).items() if n in prior}
        factors = _factors(section, data_sets)
        functions = [x for own in options.values() for x in _watchable(own).values()]
        functions += [lambda params, _, own=own: own(params) for own in factors.values()]
        refuse_misspellings(config, functions, example)
        for name, own in options.items():
            in_use = {key: columns_in_use(x, example) for key, x in _watchable(own).items()}
            own["events"], found = load_inputs(data_sets[name], data_folder, in_use)
            if found is not None:
                for table in (data_sets[name].section("model"), section):
                    table.refuse(["selection"], "beside injections")
                own["selection"] = found
        shared: dict[str, Any] = compute.given("memory_budget", "kernel") | {"mesh": _mesh(compute)}
    for own in options.values():
        if own.get("event_term") is gw.signal_or_noise:
            own["events"] = with_reference(config, own, example)
    built = {name: Likelihood(params=example, **own, **shared) for name, own in options.items()}
    if "" in built and factors:
        built = {"events": built[""]}
    return Posterior(built.get("", built | factors), prior, hyperparameters=hyperparameters)


def model_of(config: Section) -> Any:
    return named_function(config.section("model"), "function", _MODELS)


def _data_sets(config: Section) -> dict[str, Section]:
    """The tables of each likelihood by name. A config of only one holds them itself."""
    if "datasets" not in config:
        return {"": config}
    config.refuse(list(DATA_TABLES), "beside [datasets], each of which has its own")
    table = config.section("datasets")
    if not table.values or "" in table:
        raise config.error("datasets", "needs named tables, such as [datasets.first.events].")
    return {name: table.section(name) for name in table.values}


def _options(own: Section, shared: Section) -> dict[str, Any]:
    """A likelihood's arguments, from a data set's model table or else from the config's."""
    settings = "poisson", "max_variance", "taper"
    options = shared.given(*settings) | own.given(*settings)
    options["model"] = named_function(own if "function" in own else shared, "function", _MODELS)
    for key in ("selection", "selection_model", "event_term"):
        if key in (section := own if key in own else shared):
            options[key] = named_function(section, key, _BUILT_IN.get(key))
    return options


def _watchable(options: dict[str, Any]) -> dict[str, Callable[[Any, Any], Any]]:
    """A likelihood's functions, each as one of the parameters and a table's row."""
    functions: dict[str, Any] = {
        key: options[key] for key in ("model", "selection_model") if key in options
    }
    if (term := options.get("event_term")) is gw.signal_or_noise:
        functions["event_term"] = lambda _, event: event["p_astro"]  # The rest is computed.
    elif term:
        functions["event_term"] = lambda params, event: term(params, jnp.zeros(()), event)
    if selection := options.get("selection"):
        functions["selection"] = lambda params, _: selection(params)
    return functions


def _factors(section: Section, data_sets: dict[str, Section]) -> dict[str, Any]:
    given = section.get("factors", {})
    pairs = given.items() if isinstance(given, dict) else [(x.rpartition(":")[2], x) for x in given]
    names = [*(name or "events" for name in data_sets), *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise section.error(
            "factors", 'repeats a name. Give each its own, as in { first = "file.py:function" }.'
        )
    return {name: named_function(section, "factors", text=text) for name, text in pairs}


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

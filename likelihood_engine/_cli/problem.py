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
from .._posterior import ALONE, Posterior
from .config import Compute, Config, DataSet, Functions, Study
from .functions import named_function
from .inputs import Opened, load_inputs
from .names import columns_in_use, unused_parameters
from .priors import build_prior, example_params, numpyro_prior
from .variants import BASE


def start_jax(config: Config, cluster: dict[str, Any]) -> None:
    """Set the precision and the devices, and join the other processes if there are any.

    ``cluster`` has the arguments of ``initialize_cluster`` that the user gave.
    """
    jax.config.update("jax_enable_x64", config.compute.precision == "float64")
    _offer_devices(config.compute, cluster.get("processes"))
    initialize_cluster(**cluster)
    offer_all_cores()


def _offer_devices(compute: Compute, processes: int | None) -> None:
    if compute.devices:
        with contextlib.suppress(RuntimeError):  # JAX is running: the mesh is checked later.
            launch = launch_of(os.environ)
            count = processes or (launch.size if launch else 1)
            jax.config.update("jax_num_cpu_devices", -(-compute.devices // count))


def load(
    config: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    variant: str | None = None,
) -> Posterior:
    """The posterior of a config file. That runs the Python files which the config names.

    Args:
        data: The folder where its data paths start, if not at the config.
        variant: The name of one of its ``[variants.NAME]``.
    """
    path = pathlib.Path(config)
    chosen = Study.read(path).config(variant or BASE)
    if chosen.compute.given("precision"):
        jax.config.update("jax_enable_x64", chosen.compute.precision == "float64")
    _offer_devices(chosen.compute, None)
    offer_all_cores()
    return build_posterior(chosen, pathlib.Path(data or path.parent).resolve())


def build_posterior(
    config: Config, data_folder: pathlib.Path, opened: Opened | None = None
) -> Posterior:
    """``opened`` keeps the events and injections, so that the next variant can share them."""
    with _distributed.failing_together():
        if config.datasets is not None and (not config.datasets or "" in config.datasets):
            raise config.place.error(
                "datasets", "needs named tables, such as [datasets.first.events]."
            )
        data_sets: dict[str, DataSet] = config.datasets or {ALONE: config}
        options = {name: _options(own.model, config.model) for name, own in data_sets.items()}
        prior: Any
        if found_prior := numpyro_prior(config):
            (prior, example), hyperparameters = found_prior, dict[str, Any]()
        else:
            hyperparameters, prior = build_prior(config)
            example = {
                n: x for n, x in example_params(hyperparameters | prior).items() if n in prior
            }
        factors = _factors(config, list(data_sets))
        functions = [x for own in options.values() for x in _watchable(own).values()]
        functions += [lambda params, _, own=own: own(params) for own in factors.values()]
        for name in unused_parameters(config, functions, example):
            del prior[name], example[name]
        for data_set, own in zip(data_sets.values(), options.values()):
            in_use = {key: columns_in_use(x, example) for key, x in _watchable(own).items()}
            own["events"], found = load_inputs(data_set, data_folder, in_use, opened or Opened())
            if found and "selection" in own:
                table = data_set.model if data_set.model.selection else config.model
                raise table.place.error("selection", "has no use beside injections. Remove it.")
            own |= {"selection": found} if found else {}
        shared: Any = config.compute.given("memory_budget", "kernel") | {
            "mesh": _mesh(config.compute)
        }
    for own in options.values():
        if own.get("event_term") is gw.signal_or_noise:
            own["events"] = _with_reference(config, own, example)
    built = {name: Likelihood(params=example, **own, **shared) for name, own in options.items()}
    given = built | factors if config.datasets or factors else built[ALONE]
    return Posterior(given, prior, hyperparameters=hyperparameters)


def _options(own: Functions, shared: Functions) -> dict[str, Any]:
    """A likelihood's arguments, from a data set's model table or else from the config's."""
    settings = "poisson", "max_variance", "taper"
    options = shared.given(*settings) | own.given(*settings)
    for key in ("function", "selection", "selection_model", "event_term"):
        table = own if own.given(key) else shared
        if key == "function" or table.given(key):
            options[key] = named_function(table.place, key, table.needed(key))
    return {"model": options.pop("function"), **options}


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


def _with_reference(config: Config, options: dict[str, Any], example: dict[str, Any]) -> Any:
    """The events of a likelihood whose term is ``signal_or_noise``."""
    if not options.get("poisson"):
        raise config.model.place.error("event_term", "needs a rate density. Set poisson = true.")
    given, at = config.fixed | config.reference, config.place.inside("reference")
    for name in (name for name in example if name not in given):
        raise at.error(name, "is missing. Give its value where p_astro was computed.")
    return gw.marginal_events(options["model"], options["events"], {x: given[x] for x in example})


def _factors(config: Config, taken: list[str]) -> dict[str, Any]:
    given, at = config.model.factors, config.model.place
    pairs = given.items() if isinstance(given, dict) else [(x.rpartition(":")[2], x) for x in given]
    if len(set(names := [*taken, *(name for name, _ in pairs)])) < len(names):
        problem = 'repeats a name. Give each its own, as in { first = "file.py:function" }.'
        raise at.error("factors", problem)
    return {name: named_function(at, "factors", text) for name, text in pairs}


def _mesh(compute: Compute) -> Mesh | None:
    if not (compute.devices or compute.chain_devices):
        return None
    there, at = jax.device_count(), compute.place
    count, for_chains = compute.devices or there, compute.chain_devices or 1
    if count > there or (jax.process_count() > 1 and count != there):
        raise at.error("devices", f"is {count}, but there are {there}. Change or remove it.")
    if count % for_chains:
        raise at.error("chain_devices", f"is {for_chains}. Give a divisor of the {count} devices.")
    return Mesh(np.array(jax.devices()[:count]).reshape(for_chains, -1), (CHAINS, DATA))

"""Whether a stored run is the one that is asked for.

The user's functions are compared by the hashes of their traces. Another version of a library traces
the same function differently, and another processor may round its constants differently. Then only
the density's values can tell, and those are compared in any case.
"""

import importlib.metadata
import json
from typing import Any

import jax
import numpy as np

from .. import __version__, _distributed
from .._posterior import Density
from .checkpoint import Checkpoint
from .sampler import Arrays

_MOST_DRAWS = 256


def traces(density: Density) -> dict[str, Any]:
    """The hashes, and all that they depend on but the user's functions."""
    libraries = {x: importlib.metadata.version(x) for x in ("jax", "numpyro", "numpy", "scipy")}
    instructions = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    processor = [jax.local_devices()[0].device_kind, *instructions]
    made_by = {"likelihood-engine": __version__, **libraries, "processor": processor}
    return _distributed.gather({"hashes": density.fingerprints(), "made_by": made_by})[0]


def probes(density: Density, points: np.ndarray, initial: np.ndarray | None) -> Arrays:
    """The terms of the density at some points, by what a message calls them."""
    product = density.likelihood
    evaluation = density.evaluate(points, [not core.has_rows for core in product.cores])
    found = {
        "points": points,
        **({} if initial is None else {"initial": initial}),
        **{f"the prior of {name!r}": value for name, value in evaluation.values.items()},
        "the prior": evaluation.log_prior,
        **{f"the factor {name!r}": value for name, value in evaluation.factors.items()},
    }
    for name, summary, d in zip(product.names, evaluation.summaries, evaluation.diagnostics):
        own = {"the model": d.event_log_likelihood[:4]} if d else {}
        own["the model or the selection"] = summary.log_selection
        own["the event_term" if d else "the model"] = summary.unlimited
        own["the selection's variance"] = summary.variance
        found |= {product.label(name)(what): x for what, x in own.items()}
    return found


def changed_fact(run: Checkpoint, facts: dict[str, Any]) -> str | None:
    now = json.loads(json.dumps(facts))
    for name, before in run.facts.items():
        if now.get(name) != before:
            change = f"{name} was {before!r} and is now {now.get(name)!r}"
            is_narrow = name.startswith("the precision") and before == "float32"
            return change + " (JAX_ENABLE_X64=0 chooses float32)" * is_narrow
    return None


def changed_trace(run: Checkpoint, now: dict[str, Any]) -> str | None:
    if run.traces is None or run.traces["made_by"] != now["made_by"]:
        return None
    before, after = run.traces["hashes"], now["hashes"]
    return next((f"{x} has changed" for x in before | after if before.get(x) != after.get(x)), None)


def changed_probe(run: Checkpoint, density: Density, initial: np.ndarray | None) -> str | None:
    now = probes(density, run.probes["points"], initial)
    tolerance = 1e-9 if density.likelihood.dtype == np.float64 else 1e-4
    for name, before in run.probes.items():
        if name not in now or not np.allclose(now[name], before, tolerance, tolerance, True):
            return f"{name} has changed"
    return None


def changed_draw(density: Density, points: np.ndarray, log_density: np.ndarray) -> str | None:
    """The probes are far from the posterior as a rule, so the run's own points are tried too."""
    usable = np.flatnonzero(np.isfinite(log_density))
    if not len(usable):
        return None
    chosen = usable[np.linspace(0, len(usable) - 1, min(len(usable), _MOST_DRAWS)).astype(int)]
    evaluation = density.evaluate(points[chosen].astype(density.likelihood.dtype))
    # A log density near zero is a difference of large terms, and has their rounding.
    relative, absolute = (1e-9, 1e-7) if density.likelihood.dtype == np.float64 else (1e-3, 1e-2)
    now = evaluation.log_prior + evaluation.log_likelihood
    if np.allclose(now, log_density[chosen], relative, absolute):
        return None
    return "the model, the selection or the prior has changed where the stored draws lie"

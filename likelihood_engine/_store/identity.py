"""Whether what is stored is of the run, or the posterior, that is asked for.

The user's functions are compared by the hashes of their traces. Another version of a library traces
the same function differently, and another processor may round its constants differently. The same
holds for the checksums of computed data, such as the log of a reference prior. Then only the
density's values can tell, and those are compared in any case.
"""

import importlib.metadata
import json
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import __version__, _distributed
from .._messages import fact_name, is_unnamed
from .._posterior import Density, from_result
from . import migrations
from .checkpoint import Checkpoint, is_a_checksum
from .states import Arrays

_MOST_DRAWS = 256


def traces(density: Density) -> dict[str, Any]:
    """The hashes, and all that they depend on but the user's functions."""
    libraries = {x: importlib.metadata.version(x) for x in ("jax", "numpyro", "numpy", "scipy")}
    instructions = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    processor = [jax.local_devices()[0].device_kind, *instructions]
    made_by = {"likelihood-engine": __version__, **libraries, "processor": processor}
    return _distributed.gather({"hashes": density.fingerprints(), "made_by": made_by})[0]


def probes(density: Density, points: np.ndarray, initial: np.ndarray | None) -> Arrays:
    """The terms of the density at some points."""
    product, found = density.likelihood, density.evaluate(points, "events")
    arrays = {
        "points": points,
        **({} if initial is None else {"initial": initial}),
        **{f"params/{name}": value for name, value in found.values.items()},
        "prior": found.log_prior,
        **{f"factor/{name}": value for name, value in found.factors.items()},
    }
    for name, summary, d in zip(product.names, found.summaries, found.diagnostics):
        own = {"model": d.event_log_likelihood[:4]} if d else {}
        own |= {x: getattr(summary, x) for x in ("log_selection", "unlimited", "variance")}
        arrays |= product.keyed(name, own)
    return arrays


def changed_run(
    stored: Checkpoint, now: Checkpoint, density: Density, initial: np.ndarray | None
) -> str | None:
    """The first difference, as a clause."""
    facts = json.loads(json.dumps(now.facts))
    traces_before, traces_now = stored.traces or {}, now.traces or {}
    is_made_alike = traces_before and traces_before["made_by"] == traces_now["made_by"]
    other_checksum = None
    for key, before in stored.facts.items():
        if facts.get(key) == before:
            continue
        change = f"{fact_name(key)} was {before!r} and is now {facts.get(key)!r}"
        if is_made_alike or not is_a_checksum(key):
            return change + " (JAX_ENABLE_X64=0 chooses float32)" * (before == "float32")
        # A NumPyro model's arrays have no names that would mean anything to the user.
        if not is_unnamed(key.rpartition("column/")[2]):
            other_checksum = other_checksum or change
    if is_made_alike:
        before, after = traces_before["hashes"], traces_now["hashes"]
        for key in (key for key in before | after if before.get(key) != after.get(key)):
            return f"{fact_name(key)} has changed"
    found = probes(density, stored.probes["points"], initial)
    relative, absolute = (1e-9, 1e-7) if density.likelihood.dtype == np.float64 else (1e-4, 1e-4)
    # Releases differ in how many of a density's digits they keep near a bound.
    has_rounded = density.prior.may_have_rounded(stored.probes["points"])
    found["prior"] = np.where(has_rounded, stored.probes["prior"], found["prior"])
    for key, before in stored.probes.items():
        if key not in found or not np.allclose(found[key], before, relative, absolute, True):
            return other_checksum or f"{fact_name(key)} has changed"
    return None


def changed_draw(density: Density, points: np.ndarray, log_density: np.ndarray) -> str | None:
    """The probes are far from the posterior as a rule, so the run's own points are tried too."""
    usable = np.flatnonzero(np.isfinite(log_density) & ~density.prior.may_have_rounded(points))
    if not len(usable):
        return None
    chosen = usable[np.linspace(0, len(usable) - 1, min(len(usable), _MOST_DRAWS)).astype(int)]
    found = density.evaluate(points[chosen].astype(density.likelihood.dtype))
    # A log density near zero is a difference of large terms, and has their rounding.
    relative, absolute = (1e-9, 1e-7) if density.likelihood.dtype == np.float64 else (1e-3, 1e-2)
    if np.allclose(found.log_density, log_density[chosen], relative, absolute):
        return None
    return "the model, the selection or the prior has changed where the stored draws lie"


def foreign_part(density: Density, result: xr.DataTree) -> str | None:
    """``"likelihood"`` or ``"prior"``, if some of the result's draws show that it had another."""
    points = from_result(density.prior, result).reshape(-1, density.prior.size)
    chosen = np.unique(np.linspace(0, len(points) - 1, _MOST_DRAWS).astype(int))
    found, stats = density.evaluate(points[chosen]), result["sample_stats"]
    tolerance = 1e-6 if density.likelihood.dtype == stats["lp"].dtype == np.float64 else 1e-2

    def agrees(values: np.ndarray, name: str) -> bool:
        # Within rounding of a bound, a parameter no longer says what its coordinate was.
        close = np.isclose(values, np.ravel(stats[name])[chosen], tolerance / 100, tolerance)
        return bool(_distributed.gather(close.mean().item())[0] > 0.95)

    if not agrees(found.log_likelihood, "total_log_likelihood"):
        return "likelihood"
    log_priors = migrations.stored_log_priors(density.prior, found.values, found.log_prior)
    return None if any(agrees(found.log_likelihood + x, "lp") for x in log_priors) else "prior"

"""A few rows through a GPU's compiled loop and the portable kernel, before the loop is trusted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from .._data.params import Flat
from .layout.mesh import CHAINS, DATA, EVERYWHERE
from .layout.placement import PlacedGroups, PlacedRows
from .llvm.kernel import CompiledKernel
from .reduce.collectives import Reduced
from .reduce.finishing import LogSums, finish
from .reduce.reduction import Kernel, Reducer
from .reduce.sums import Job
from .xla.kernel import PortableKernel

_ROWS_OF_EVENTS = (2, 1, 6, 1, 2)
"""Shared among three workers, these end inside a share, at its edge, and span a whole one."""
_WORKERS = 3
_TOLERANCES = {4: 1e-2, 8: 1e-7}

_PASSED: set[tuple[str, jax.Device]] = set()


def disagreement(
    reducer: Reducer, rows: PlacedRows, example: Flat, kernel: CompiledKernel, job: Job
) -> str | None:
    """What differs between the two kernels, on real samples and near the example parameters.

    Every card of this process takes the same rows and points, as its slice of one batch.
    """
    cards = reducer.mesh.local_devices
    if _PASSED.issuperset(trials := {(kernel.target, card) for card in cards}):
        return None
    mesh = Mesh(np.array(cards).reshape(-1, 1), (CHAINS, DATA))
    events = (len(_ROWS_OF_EVENTS),)
    small = dataclasses.replace(reducer, mesh=mesh, least_shared=1, groups=events, reaches=events)
    event = np.repeat(np.arange(len(_ROWS_OF_EVENTS), dtype=np.int32), _ROWS_OF_EVENTS)
    ending = np.zeros(len(event), rows.ending.dtype)
    ending[np.cumsum(_ROWS_OF_EVENTS) - 1] = np.multiply(_ROWS_OF_EVENTS, reducer.planner.width)
    groups = PlacedGroups._make([ending[ending > 0], {}])
    if reducer.model.kind.is_plain_sum:
        ending[:] = (reducer.planner.width + 1) // 2
    local = [array.addressable_data(0) for array in rows.stored]
    stored = [np.asarray(x[: len(event)])[np.arange(len(event)) % len(x)] for x in local]
    # The example need only have the right structure, so the model may have no weight there.
    reals = np.asarray(example.reals)
    points = np.stack([reals, reals * 1.03, reals * 0.9 + 0.01, reals + 0.5]).astype(reals.dtype)
    crowded = dataclasses.replace(kernel, at_once=_WORKERS * len(points))
    points = np.tile(points, (len(cards), 1))
    params = Flat._make([points, np.tile(example.integers, (len(points), 1))])
    inputs = params, (PlacedRows._make([stored, event, ending, groups]),)

    def run(kernel: Kernel, params: Flat, placed: tuple[PlacedRows]) -> Reduced:
        if not job.with_factors:
            return small(kernel, params, placed, job.moments, True)[0]
        batch = params, jnp.ones((len(points), 1), ending.dtype)
        found = finish(small, (PortableKernel(), kernel), LogSums(), batch, placed[0], True)
        return Reduced(found.totals, found.by_reals[:, None], found.per_group)

    both = jax.jit(lambda *inputs: [run(each, *inputs) for each in (crowded, PortableKernel())])

    ours, plain = jax.device_get(both(*jax.device_put(inputs, NamedSharding(mesh, EVERYWHERE))))
    tolerance = _TOLERANCES[ending.itemsize]
    values = [np.column_stack([x.totals[:, 0], *x.per_group.swapaxes(0, 1)]) for x in (ours, plain)]
    if not np.allclose(values[0], values[1], tolerance, tolerance, equal_nan=True):
        return "on this card it gives other values than the portable kernel"
    usable = np.isfinite(plain.jacobian) & ~np.isnan(plain.totals[:, :1, None])
    scale = 1 + np.abs(plain.jacobian).max(axis=(1, 2), where=usable, initial=0, keepdims=True)
    with np.errstate(invalid="ignore"):
        if not (np.abs(ours.jacobian - plain.jacobian) <= tolerance * scale).all(where=usable):
            return "on this card it gives other gradients than the portable kernel"
    _PASSED.update(trials)
    return None

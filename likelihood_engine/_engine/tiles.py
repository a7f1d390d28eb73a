"""The weights of points that come from the host a tile at a time, and are never placed."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .._data.params import Flat
from .compiling import in_the_background, quick_jit
from .layout.mesh import BY_STRIP, DATA, EVERYWHERE, is_free, on_mesh
from .layout.placement import each_sample
from .trace.staging import Prepared
from .weigher import Weigher

RUN = 16
"""So many points' weights are added up on the devices."""
_SLOTS_OF_A_CORE, _SLOTS_OF_AN_ACCELERATOR = 2**12, 2**16


@dataclasses.dataclass(frozen=True)
class Tiles:
    """This process's devices each take a part of a tile. No other process has to join in."""

    weigher: Weigher

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.weigher.reducer.mesh.local_devices), (DATA,))

    @property
    def _width(self) -> int:
        return self.weigher.reducer.planner.width

    @property
    def slots(self) -> int:
        """The points of a tile. Each device has whole strips, and whole runs."""
        reducer = self.weigher.reducer
        wanted = _SLOTS_OF_A_CORE if reducer.planner.on_cpu else _SLOTS_OF_AN_ACCELERATOR
        unit = math.lcm(self._width, RUN)
        return self._mesh.size * unit * max(wanted * reducer.threads // unit, 1)

    @functools.partial(quick_jit, effort=0, static_argnums=0)
    def prepare(self, sets: Flat) -> Prepared:
        return on_mesh(self.weigher.prepare, self._mesh, (EVERYWHERE,), EVERYWHERE)(sets)

    def compile_ahead(self, sets: Flat) -> concurrent.futures.Future[None]:
        """Trace and compile all its programs in another thread, for batches like those sets."""
        reducer = self.weigher.reducer
        columns = [
            np.zeros((self.slots // self._width, *value.shape, self._width), value.dtype)
            for value in reducer.model.columns.values()
        ]

        def results_of(program: Any, *arguments: Any) -> Any:
            compiled = program.lower(self, *arguments).compile()
            if is_free(self._mesh):
                return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), compiled.out_info)
            return compiled.out_info

        def compile_all() -> None:
            prepared = results_of(Tiles.prepare, sets)
            stored = results_of(Tiles._derived, columns)
            results_of(Tiles.log_weights, prepared, stored, len(sets.reals))

        return in_the_background(compile_all)

    def stored(self, table: Mapping[Any, np.ndarray], in_runs: bool) -> list[jax.Array]:
        """What the loop reads, from a tile's columns. One that the table lacks is zero.

        The columns are ``(slots, ...)``, or ``in_runs`` they are ``(RUN, slots // RUN, ...)``.
        """
        columns = []
        for name, value in self.weigher.reducer.model.columns.items():
            leading = (RUN, self.slots // RUN) if in_runs else (self.slots,)
            with np.errstate(over="ignore", invalid="ignore"):
                column = np.asarray(table.get(name, 0), value.dtype)
            column = np.broadcast_to(column, (*leading, *value.shape))
            if in_runs:  # Each device gets all the points of some runs.
                column = column.reshape(RUN, self._mesh.size, -1, *value.shape).swapaxes(0, 1)
            columns.append(np.moveaxis(column.reshape(-1, self._width, *value.shape), 1, -1))
        return self._derived(columns)

    @functools.partial(quick_jit, effort=1, static_argnums=0)
    def _derived(self, columns: list[jax.Array]) -> list[jax.Array]:
        model = self.weigher.reducer.model

        def of_a_strip(columns: list[jax.Array]) -> list[jax.Array]:
            arrays = dict(zip(model.columns.values(), columns))
            derived = (value for value in model.stored if value.op is not None)
            arrays.update(zip(derived, each_sample(model.derive, columns, self._width)))
            return [arrays[value] for value in model.stored]

        return on_mesh(jax.vmap(of_a_strip), self._mesh, (BY_STRIP,), BY_STRIP)(columns)

    @functools.partial(quick_jit, static_argnums=(0, 3))
    def log_weights(
        self, prepared: Prepared, stored: list[jax.Array], sets: int
    ) -> tuple[jax.Array, jax.Array]:
        """For each set, those of the slots and the log sums of the runs."""

        def on_device(prepared: Prepared, stored: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            logs = self.weigher(prepared, stored, sets)
            runs = logs.reshape(sets, RUN, -1)
            shift = jnp.maximum(runs.max(axis=1), jnp.finfo(logs.dtype).min)
            return logs, shift + jnp.log(jnp.exp(runs - shift[:, None]).sum(axis=1))

        specs = EVERYWHERE, BY_STRIP
        return on_mesh(on_device, self._mesh, specs, PartitionSpec(None, DATA))(prepared, stored)

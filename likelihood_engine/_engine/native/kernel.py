"""The compiled loop as a kernel of the scan."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..blocks import BlockPlanner
from ..staging import Prepared, StagedModel
from ..stream import Pass, RowSums, Sums, scaled
from . import runtime
from .ir import Unsupported
from .rows import SUMS, RowLoop

_LANES = 8
_SLOPES_PER_SAMPLE = 32
"""A row's derivatives are a dense vector, which does not pay for a far larger table."""


@functools.lru_cache(maxsize=64)
def _compile(model: StagedModel, width: int, moments: int) -> tuple[str, list[Any]] | str:
    """The target's name and its constant tables, or the reason why there is none."""
    if not runtime.available():
        return "llvmlite is not installed"
    if moments and isinstance(for_values := _compile(model, width, 0), str):
        return for_values
    if moments and sum(value.size for value in model.smooth) > _SLOPES_PER_SAMPLE * width:
        return "the model's tables are far larger than a row"
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            source = RowLoop(model, width, moments, math.gcd(width, _LANES)).source()
    except Unsupported as error:
        return f"the model uses {error}"
    return runtime.register(source.text), source.constants


@dataclasses.dataclass(frozen=True)
class NativeKernel:
    model: StagedModel
    width: int

    def obstacle(self, moments: int) -> str | None:
        """Why this kernel cannot run the model, if it cannot."""
        compiled = _compile(self.model, self.width, moments)
        return compiled if isinstance(compiled, str) else None

    def _row_size(self, moments: int) -> int:
        return SUMS + moments * sum(value.size for value in self.model.smooth)

    def planner(self, portable: BlockPlanner, moments: int) -> BlockPlanner:
        """Nothing is kept for a sample, so a block can hold many more rows."""
        row_bytes = (2 * self._row_size(moments) + 32) * jnp.result_type(float).itemsize
        return dataclasses.replace(portable, row_bytes=min(row_bytes, portable.row_bytes))

    def __call__(
        self, plan: Pass, prepared: Prepared, stored: list[jax.Array], start: jax.Array
    ) -> RowSums:
        compiled = _compile(self.model, self.width, plan.moments)
        assert not isinstance(compiled, str)
        target, constants = compiled
        # The spare word at the end keeps the vector from being empty.
        vector = jnp.concatenate(
            [_words(x) for x in (*prepared.smooth, *prepared.fixed, *constants, 0.0)]
        )

        @jax.custom_batching.custom_vmap
        def call(vectors: jax.Array, start: jax.Array, stored: list[jax.Array]) -> jax.Array:
            shape = (len(vectors), plan.block_rows, self._row_size(plan.moments))
            return jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(shape, vectors.dtype))(
                start, vectors, *stored
            )

        @call.def_vmap
        def call_for_chains(
            _: int, mapped: Any, vectors: jax.Array, *rest: Any
        ) -> tuple[Any, bool]:
            assert not any(jax.tree.leaves(mapped[1:])), "only parameters vary between chains"
            return call(vectors[:, 0], *rest)[:, None], True

        (rows,) = call(vector[None], start, stored)
        # The loop's shift is only near the largest log weight. Make each row's weights sum to 1.
        loose = Sums(*rows[:, :SUMS].T)
        scale, lowest = loose.inverse, jnp.finfo(rows.dtype).min
        sums = Sums(
            jnp.maximum(loose.log_sum, lowest), loose.first * scale, loose.second * scale**2
        )

        def pull_back(factors: jax.Array, in_group: jax.Array) -> jax.Array:
            a, b, c = jnp.where(in_group[None], scaled(factors, scale)[:, None], 0)
            mixing = jnp.stack([jnp.stack([a, 0 * a], -1), jnp.stack([c, b], -1)], 1)
            mixing = mixing[:, : plan.moments, :, : plan.moments]
            slopes = rows[:, SUMS:].reshape(plan.block_rows, plan.moments, -1)
            return jnp.einsum("gmrk,rkn->gmn", mixing, slopes)

        return RowSums(sums, pull_back)


def _words(array: Any) -> jax.Array:
    """Floats as they are, and integers as their bits, in the main precision."""
    array = jnp.ravel(array)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return lax.bitcast_convert_type(array.astype(int), jnp.result_type(float))

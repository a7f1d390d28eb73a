"""A block of samples through ``vmap`` of the model, and the sums of their derivatives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..layout.blocks import Block, BlockPlanner
from ..layout.placement import PlacedStrips
from ..reduce.segments import sum_by_label
from ..reduce.stream import StripSums, block_of, scan_blocks, stream
from ..reduce.sums import EXACT, MOST_ABOVE_SHIFT, Added, Pass, State, Sums
from ..trace.graph import Var
from ..trace.staging import Gradients, Prepared, StagedModel
from ..trace.table_uses import TableUse


@dataclasses.dataclass(frozen=True)
class PortableKernel:
    def plan(self, planner: BlockPlanner, chains: int, strips: int) -> Block:
        return planner.plan(chains, strips)

    def __call__(self, plan: Pass, prepared: Prepared, strips: PlacedStrips) -> State:
        return stream(_weigh_block, plan, prepared, strips)

    def add_up(
        self, plan: Pass, prepared: Prepared, strips: PlacedStrips, factors: jax.Array | None
    ) -> Added:
        dtype, everyone = strips.ending.dtype, jnp.ones((1, plan.block_strips), bool)

        def step(so_far: Added, begin: jax.Array, fresh: jax.Array) -> Added:
            event, count, *block = block_of(
                [strips.event, strips.ending, *strips.stored], begin, plan
            )
            log_weight, gradients = _log_weights(plan, prepared, block)
            if factors is None:
                live = (jnp.arange(plan.width, dtype=dtype)[None] < count[:, None]) & fresh[:, None]
                terms, weight = jnp.where(live, log_weight, 0), live.astype(dtype)
                parts = jnp.stack([terms, (terms == -jnp.inf).astype(dtype)])
                so_far = so_far._replace(totals=so_far.totals + _strip_sums(parts).sum(axis=1))
            else:
                shift, a, b, d = factors[:, event - strips.event[0], None]
                weight = jnp.exp(jnp.minimum(log_weight - shift, MOST_ABOVE_SHIFT))
                live = fresh[:, None] & (weight > 0)
                a = a + d * _offsets(block) if plan.is_weighted else a
                weight = jnp.where(fresh[:, None], weight * (a + b * weight), 0)
            if not plan.moments:
                return so_far
            sums = _weighted_gradients(
                plan.model, gradients, weight[None], live, everyone, plan.scatter
            )
            return so_far._replace(gradient=so_far.gradient + sums[0, 0])

        blank = Added(
            jnp.zeros(2, dtype), jnp.zeros(plan.moments * plan.model.gradient_size, dtype)
        )
        return scan_blocks(step, blank, len(strips.ending), plan)


def _log_weights(plan: Pass, prepared: Prepared, block: list[jax.Array]) -> tuple[jax.Array, Any]:
    """``(strips, width)``, and each sample's derivatives if the pass needs them."""
    shape, model = (plan.block_strips, plan.width), plan.model
    count = plan.block_strips * plan.width
    block = [jnp.moveaxis(x, -1, 1) for x in block]
    samples = [jnp.broadcast_to(x, shape + x.shape[2:]).reshape(count, *x.shape[2:]) for x in block]
    function = model.log_weight_and_gradients if plan.moments else model.log_weight
    results: Any = jax.vmap(function, (None, 0), axis_size=count)(prepared, samples)
    log_weight, gradients = results if plan.moments else (results, None)
    # The select drops the tangent of a zero weight, for derivatives of higher order.
    return jnp.where(log_weight == -jnp.inf, -jnp.inf, log_weight).reshape(shape), gradients


def _offsets(block: list[jax.Array]) -> jax.Array:
    return jnp.where(block[-1] < jnp.inf, block[-1], 0)


def _weigh_block(
    plan: Pass, prepared: Prepared, stored: list[jax.Array], start: jax.Array
) -> StripSums:
    block = block_of(stored, start, plan)
    log_weight, gradients = _log_weights(plan, prepared, block)
    shift = jnp.maximum(lax.stop_gradient(log_weight).max(axis=1), jnp.finfo(log_weight.dtype).min)
    weight = jnp.exp(log_weight - shift[:, None])

    def pull_back(factors: jax.Array, in_group: jax.Array) -> jax.Array:
        a, b, c = factors[..., None]
        weights = jnp.stack([a * weight, (b * weight + c) * weight][: plan.moments])
        live = weights[0] > 0  # A strip's weights may all prove negligible in their event.
        return _weighted_gradients(plan.model, gradients, weights, live, in_group, plan.scatter)

    cross = _strip_sums(weight * _offsets(block)) if plan.is_weighted else None
    return StripSums(
        Sums(shift, _strip_sums(weight), _strip_sums(weight * weight), cross), pull_back
    )


def _weighted_gradients(
    model: StagedModel,
    gradients: Gradients,
    weights: jax.Array,
    live: jax.Array,
    in_group: jax.Array,
    scatter: bool,
) -> jax.Array:
    """Sum ``weight * d(log weight)`` over the strips of each group.

    Args:
        weights: ``(moments, strips, width)``.
        live: ``(strips, width)``. The derivatives of other samples are dropped, NaN or not.
        in_group: ``(groups, strips)``, true once in each column.

    Returns:
        ``(groups, moments, n)``, over the ``n`` numbers of ``Prepared.differentiable`` in order.
    """
    moments, strips, width = weights.shape
    groups, dtype = len(in_group), weights.dtype

    def masked(gradient: jax.Array) -> jax.Array:
        return jnp.where(live[..., None], gradient.reshape(strips, width, -1), 0).astype(dtype)

    def by_strip(gradient: jax.Array) -> jax.Array:
        if gradient.size > strips * width:
            return jnp.einsum("mrw,rwn->mrn", weights, masked(gradient), precision=EXACT)
        return _strip_sums(weights * masked(gradient)[None, ..., 0])[..., None]

    def through_lookup(use: TableUse, gradient: jax.Array, positions: jax.Array) -> jax.Array:
        size, positions = use.table.size, positions.reshape(strips, width, -1, 1)
        positions = (positions + jnp.array([[[use.offsets]]], jnp.int32)).reshape(strips, width, -1)
        offsets = size * jnp.argmax(in_group, axis=0).astype(positions.dtype)[:, None, None]
        labels = jnp.where(positions < 0, groups * size, positions + offsets).ravel()
        terms = (weights[..., None] * masked(gradient)[None]).reshape(moments, -1)
        sums = sum_by_label(terms, labels, groups * size, scatter)
        return sums.reshape(moments, groups, size).swapaxes(0, 1)

    def through_product(use: TableUse, gradient: jax.Array, other: jax.Array) -> jax.Array:
        # Masking only what is not finite keeps an operand on data alone shared by all chains.
        other = jnp.where(jnp.isfinite(other), other, 0)

        def product(source: jax.Array) -> jax.Array:
            pair = (lambda x: use.op(x, source)) if use.operand else (lambda x: use.op(source, x))
            return jax.vmap(pair)(other)[0].reshape(strips, width, -1).astype(dtype)

        shape = use.table.abstract
        grouped = jnp.where(in_group[:, None, :, None], weights[None], 0)
        terms = grouped[..., None] * masked(gradient)[None, None]
        (sums,) = jax.vmap(jax.vmap(jax.linear_transpose(product, shape)))(terms)
        return sums.reshape(groups, moments, -1).astype(dtype)

    parts: dict[Var, list[jax.Array]] = {value: [] for value in model.differentiable}
    if model.direct:
        per_strip = jnp.concatenate([by_strip(gradient) for gradient in gradients.direct], axis=-1)
        sums = jnp.where(in_group[:, None, :, None], per_strip[None], 0).sum(axis=2)
        pieces = lax.split(sums, [value.size for value in model.direct], axis=2)
        for value, piece in zip(model.direct, pieces):
            parts[value].append(piece)
    for use, gradient, partner in zip(model.table_uses, gradients.at_uses, gradients.partners):
        through = through_lookup if use.is_lookup else through_product
        parts[use.table].append(through(use, gradient, partner))
    totals = [sum(pieces[1:], pieces[0]) for pieces in parts.values()]
    return jnp.concatenate([jnp.zeros((groups, moments, 0), dtype), *totals], axis=-1)


def _strip_sums(values: jax.Array) -> jax.Array:
    """Sums along the last axis, as a product: on a CPU that is faster than a reduction."""
    return jnp.matmul(values, jnp.ones(values.shape[-1], values.dtype), precision=EXACT)

"""The kernel in plain JAX: any model, on any device, differentiable to any order."""

import jax
import jax.numpy as jnp
from jax import lax

from .graph import Value
from .segments import sum_by_label
from .staging import Prepared, Slopes, StagedModel, Tap
from .stream import Pass, RowSums, Sums

EXACT = lax.Precision.HIGHEST
"""By default a GPU rounds the operands of a float32 product to ten bits."""


def portable_kernel(
    plan: Pass, prepared: Prepared, stored: list[jax.Array], start: jax.Array
) -> RowSums:
    block = [lax.dynamic_slice_in_dim(x, start, plan.block_rows) for x in stored]
    samples = [x.reshape(-1, *x.shape[2:]) for x in block]
    if plan.moments:
        log_weight, slopes = jax.vmap(plan.model.log_weight_and_slopes, (None, 0))(
            prepared, samples
        )
    else:
        log_weight = jax.vmap(plan.model.log_weight, (None, 0))(prepared, samples)
    # The select drops the tangent of a zero weight, for derivatives of higher order.
    log_weight = jnp.where(log_weight == -jnp.inf, -jnp.inf, log_weight).reshape(
        plan.block_rows, -1
    )
    shift = jnp.maximum(lax.stop_gradient(log_weight).max(axis=1), jnp.finfo(log_weight.dtype).min)
    weight = jnp.exp(log_weight - shift[:, None])

    def pull_back(factors: jax.Array, in_group: jax.Array) -> jax.Array:
        a, b, c = factors[..., None]
        weights = jnp.stack([a * weight, (b * weight + c) * weight][: plan.moments])
        return _weighted_slopes(plan.model, slopes, weights, weight > 0, in_group, plan.scatter)

    return RowSums(Sums(shift, _row_sums(weight), _row_sums(weight * weight)), pull_back)


def _weighted_slopes(
    model: StagedModel,
    slopes: Slopes,
    weights: jax.Array,
    live: jax.Array,
    in_group: jax.Array,
    scatter: bool,
) -> jax.Array:
    """Sum ``weight * d(log weight)`` over the rows of each group.

    Args:
        weights: ``(moments, rows, width)``.
        live: ``(rows, width)``. The derivatives of other samples are dropped, NaN or not.
        in_group: ``(groups, rows)``, true once in each column.

    Returns:
        ``(groups, moments, n)``, over the ``n`` numbers of ``Prepared.smooth`` laid end to end.
    """
    moments, rows, width = weights.shape
    groups, dtype = len(in_group), weights.dtype

    def masked(slope: jax.Array) -> jax.Array:
        return jnp.where(live[..., None], slope.reshape(rows, width, -1), 0).astype(dtype)

    def by_row(slope: jax.Array) -> jax.Array:
        if slope.size > rows * width:
            return jnp.einsum("mrw,rwn->mrn", weights, masked(slope), precision=EXACT)
        return _row_sums(weights * masked(slope)[None, ..., 0])[..., None]

    def through_lookup(tap: Tap, slope: jax.Array, positions: jax.Array) -> jax.Array:
        size, positions = tap.source.size, positions.reshape(rows, width, -1, 1)
        positions = (positions + jnp.array([[[tap.offsets]]], jnp.int32)).reshape(rows, width, -1)
        offsets = size * jnp.argmax(in_group, axis=0).astype(positions.dtype)[:, None, None]
        labels = jnp.where(positions < 0, groups * size, positions + offsets).ravel()
        terms = (weights[..., None] * masked(slope)[None]).reshape(moments, -1)
        sums = sum_by_label(terms, labels, groups * size, scatter)
        return sums.reshape(moments, groups, size).swapaxes(0, 1)

    def through_product(tap: Tap, slope: jax.Array, other: jax.Array) -> jax.Array:
        # Masking only what is not finite keeps an operand on data alone shared by all chains.
        other = jnp.where(jnp.isfinite(other), other, 0)

        def product(source: jax.Array) -> jax.Array:
            pair = (lambda x: tap.op(x, source)) if tap.operand else (lambda x: tap.op(source, x))
            return jax.vmap(pair)(other)[0].reshape(rows, width, -1).astype(dtype)

        shape = jax.ShapeDtypeStruct(tap.source.aval.shape, tap.source.aval.dtype)
        grouped = jnp.where(in_group[:, None, :, None], weights[None], 0)
        terms = grouped[..., None] * masked(slope)[None, None]
        (sums,) = jax.vmap(jax.vmap(jax.linear_transpose(product, shape)))(terms)
        return sums.reshape(groups, moments, -1).astype(dtype)

    parts: dict[Value, list[jax.Array]] = {value: [] for value in model.smooth}
    if model.direct:
        per_row = jnp.concatenate([by_row(slope) for slope in slopes.direct], axis=-1)
        sums = jnp.where(in_group[:, None, :, None], per_row[None], 0).sum(axis=2)
        pieces = lax.split(sums, [value.size for value in model.direct], axis=2)
        for value, piece in zip(model.direct, pieces):
            parts[value].append(piece)
    for tap, slope, partner in zip(model.taps, slopes.at_taps, slopes.partners):
        through = through_lookup if tap.is_lookup else through_product
        parts[tap.source].append(through(tap, slope, partner))
    totals = [sum(pieces[1:], pieces[0]) for pieces in parts.values()]
    return jnp.concatenate([jnp.zeros((groups, moments, 0), dtype), *totals], axis=-1)


def _row_sums(values: jax.Array) -> jax.Array:
    """Sums along the last axis, as a product: on a CPU that is faster than a reduction."""
    return jnp.matmul(values, jnp.ones(values.shape[-1], values.dtype), precision=EXACT)

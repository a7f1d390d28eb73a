"""One state in all processes, though their processors round differently.

Each process repeats a sampler's arithmetic for itself. If two round differently, their chains part,
and then one leaves a loop while the other still waits in that loop's collective. So inside a
compiled program the leader's numbers decide all that the processes do together: the point at
which the density is taken, and whether a loop around it goes on.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import Mesh, PartitionSpec


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def leaders(mesh: Mesh, x: jax.Array) -> jax.Array:
    """The leading process's value, on every device of the mesh."""
    first = [device.process_index for device in mesh.devices.flat].index(0)

    def shared(x: jax.Array) -> jax.Array:
        contribution = jnp.where(lax.axis_index(mesh.axis_names) == first, x, jnp.zeros_like(x))
        summed = lax.psum(
            contribution.astype(jnp.int32) if x.dtype == bool else contribution, mesh.axis_names
        )
        return summed.astype(x.dtype)

    everywhere = PartitionSpec()
    return jax.shard_map(
        shared, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )(x)


leaders.defjvp(lambda mesh, primals, tangents: (leaders(mesh, *primals), tangents[0]))


def in_lockstep(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """The function, with the leader's choice at each loop or branch that holds a collective.

    The loops are inside the samplers' own libraries, so they are found in the function's trace.
    """

    def agreed(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _evaluate(mesh, closed, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return agreed if jax.process_count() > 1 else function


def _exchanges(equation: Any) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return equation.primitive.name == "shard_map" or any(map(_exchanges, inner))


def _evaluate(mesh: Mesh, closed: Any, *arguments: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments]))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(mesh, equation, [*map(read, equation.invars)])))
    return [*map(read, jaxpr.outvars)]


def _apply(mesh: Mesh, equation: Any, operands: list[Any]) -> list[Any]:
    def again(closed: Any, then: Callable[[Any], Any] = lambda x: x) -> Any:
        body = jax.jit(lambda *x: [*map(then, _evaluate(mesh, closed, *x))])
        return jax.make_jaxpr(body)(*closed.in_avals)

    primitive = equation.primitive
    params = dict(equation.params)
    match primitive.name if _exchanges(equation) else None:
        case "jit":
            return _evaluate(mesh, params["jaxpr"], *operands)
        case "scan":
            params["jaxpr"] = again(params["jaxpr"])
        case "while":
            params["cond_jaxpr"] = again(params["cond_jaxpr"], functools.partial(leaders, mesh))
            params["body_jaxpr"] = again(params["body_jaxpr"])
        case "cond":
            params["branches"] = tuple(map(again, params["branches"]))
            operands[0] = leaders(mesh, jnp.asarray(operands[0]))
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]

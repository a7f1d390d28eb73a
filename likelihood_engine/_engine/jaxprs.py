"""Facts about a traced program, nested programs included."""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal


def _inner_jaxprs(equation: Any) -> list[Any]:
    params = [p if isinstance(p, tuple | list) else [p] for p in equation.params.values()]
    return [item for items in params for item in items if hasattr(item, "eqns")]


def elements_computed(equation: Any) -> int:
    inner = sum(elements_computed(e) for jaxpr in _inner_jaxprs(equation) for e in jaxpr.eqns)
    return inner + sum(int(np.prod(getattr(v.aval, "shape", ()))) for v in equation.outvars)


def digest(closed: Any) -> str:
    """A hash of a program's text and of every constant in it."""
    text = re.sub(r"0x[0-9a-f]+", "", str(closed))  # Addresses differ between processes.
    hashed, pending = hashlib.sha256(text.encode()), [closed]
    while pending:
        jaxpr = pending.pop()
        literals = [a.val for e in jaxpr.eqns for a in e.invars if isinstance(a, Literal)]
        for constant in [*getattr(jaxpr, "consts", ()), *literals]:
            is_key = jnp.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
            hashed.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
        pending += [inner for equation in jaxpr.eqns for inner in _inner_jaxprs(equation)]
    return hashed.hexdigest()[:16]

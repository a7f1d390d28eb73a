"""The latent sites within a NumPyro model's ``scan``, whose supports only the loop itself knows."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro import handlers


def jacobian_site(name: str) -> str:
    return f"{name}_log_jacobian"


def with_free_coordinates(
    model: Callable[[], Any], shapes: Mapping[str, tuple[int, ...]]
) -> Callable[[], Any]:
    """The same model, in which each of those sites is made from a new one on the real line.

    That is for a site whose bounds depend on parameters, such as on its own value a step earlier.
    Only the step that has those bounds can map a coordinate into them.
    """

    def reparametrised() -> Any:
        flat = {n: dist.ImproperUniform(dist.constraints.real, (), x) for n, x in shapes.items()}
        free = {name: numpyro.sample(f"{name}_free", law) for name, law in flat.items()}

        def value_of(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["name"] not in free:
                return None
            if (step := site["infer"].get("_scan_current_index")) is None:
                return None
            transform = dist.biject_to(site["fn"].support)
            coordinates = jnp.asarray(free[site["name"]])[step]
            value = transform(coordinates)
            logs = transform.log_abs_det_jacobian(coordinates, value)
            # A plate would repeat a sum, so each entry of the batch has its own.
            batch_axes = value.ndim - site["fn"].event_dim
            logs = jnp.sum(logs, tuple(range(batch_axes, jnp.ndim(logs))))
            numpyro.factor(jacobian_site(site["name"]), logs)
            return value

        return handlers.substitute(model, substitute_fn=value_of)()

    return reparametrised

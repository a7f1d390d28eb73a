"""Events that may be noise."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._data.events import Events, data_of, with_data
from .._likelihood import Likelihood
from .._messages import listing


def marginal_events(model: Callable[..., Any], events: Events, reference: Any) -> Events:
    """The events, with what ``signal_or_noise`` needs beside the ``p_astro`` in their data.

    Args:
        model: The rate density under which the searches computed ``p_astro``.
        reference: Its parameters there, the rate included.
    """
    if (p_astro := data_of(events).get("p_astro")) is None:
        raise ValueError("The events have no p_astro. Give it as a column of their event_data.")
    log_z = np.asarray(
        Likelihood(model, events, reference).diagnostics(reference).event_log_likelihood
    )
    for is_bad, problem in [
        ((p_astro <= 0) | (p_astro > 1), "have a p_astro outside (0, 1]. Mend it"),
        (~np.isfinite(log_z), "have no weight in the reference population. Widen it"),
    ]:
        if is_bad.any():
            names = listing(np.array(events.names)[is_bad].tolist())
            raise ValueError(f"The events {names} {problem}, or leave them out.")
    return with_data(events, {"log_z_reference": log_z})


def signal_or_noise(params: Any, log_z: jax.Array, event: Mapping[str, Any]) -> jax.Array:
    """The ``event_term`` of ``marginal_events``, for the Poisson form.

    An event's odds of being a signal are those of its ``p_astro``, times the change in ``Z``.
    """
    p_astro = event["p_astro"]
    return jnp.logaddexp(jnp.log(p_astro) + log_z, jnp.log1p(-p_astro) + event["log_z_reference"])


def signal_probability(result: Any) -> Any:
    """Each event's probability of being a signal under the inferred population, by name."""
    if "event_influence" not in result:
        raise ValueError("The result has no event_term. Sample with event_term=gw.signal_or_noise.")
    means = result["event_influence"].to_dataset().mean(["chain", "draw"])
    return means.get("events", means)

"""Why one point is not usable, and the remedy."""

import numpy as np

from .._likelihood import Core, Diagnostics, added_terms
from .._messages import listing
from .density import Density


def blame(density: Density, point: np.ndarray) -> str:
    product = density.likelihood
    evaluation = density.at(point)
    for name, core, d in zip(product.names, product.cores, evaluation.diagnostics):
        if reason := _of_likelihood(core, d):
            return f"in {name!r}, {reason}" if product.is_joint else reason
    for name, value in evaluation.factors.items():
        if not np.isfinite(value):
            return f"the factor {name!r} is {value}. Keep the prior where it is finite."
    return (
        f"the log likelihood is {evaluation.log_likelihood}. Check the prior and the model's scale."
    )


def _of_likelihood(core: Core, d: Diagnostics) -> str | None:
    def which(chosen: np.ndarray) -> str:
        names = listing(d.names[index] for index in np.flatnonzero(chosen).tolist())
        return f"the {core.noun} {names}"

    log_z = np.asarray(d.event_log_likelihood)
    terms = added_terms(d)
    limit = core.formula.max_variance
    if np.isnan(log_z).any():
        where = which(np.isnan(log_z))
        return f"the model is NaN or +inf in {where}. Return -inf outside its support."
    if (empty := np.isneginf(log_z) & ~np.isfinite(terms)).any():
        problem = "the model is -inf" if core.has_rows else "no sample has weight"
        return f"{problem} in {which(empty)}. Widen the prior, or leave them out."
    if not np.isfinite(float(d.log_selection)):
        return f"the log of the selection is {d.log_selection}. Check that it covers the model."
    if not np.isfinite(terms).all():
        where = which(~np.isfinite(terms))
        return f"the event_term is not finite for {where}. Check it, and their event_data."
    if not d.selection_variance >= 0 and core.formula.selection_function is not None:
        return f"the selection's variance is {d.selection_variance}. Return zero or more."
    if limit is None or d.variance <= limit:
        return None
    worst = [] if core.formula.is_exact else np.argsort(d.event_variance)[::-1][:3].tolist()
    shares = "".join(f", {d.event_variance[i]:.3g} from event {d.names[i]!r}" for i in worst)
    source = "the injections" if core.formula.selection_function is None else "the selection"
    return (
        f"the variance is {d.variance:.3g}, above the limit of {limit:g}: "
        f"{d.selection_variance:.3g} from {source}{shares}. Add samples or injections there, or "
        "raise max_variance."
    )

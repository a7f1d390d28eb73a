"""The parts of one likelihood value, by event name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._messages import listing
from .._store.pickles import restore

_MOST_ROWS = 200


class Diagnostics(eqx.Module):
    """The terms of the likelihood. Arrays by event are in the order of ``names``.

    Without a selection ``log_selection`` is zero, and without injections ``selection_n_eff`` is
    infinite. ``variance`` is the sum of ``event_variance`` plus ``selection_variance``.
    Exact events have no variance and an infinite ``event_n_eff``. So have ``Rows``.
    """

    log_likelihood: jax.Array
    variance: jax.Array
    event_log_likelihood: jax.Array
    event_n_eff: jax.Array
    event_variance: jax.Array
    log_selection: jax.Array
    selection_n_eff: jax.Array
    selection_variance: jax.Array
    names: Sequence[str] = eqx.field(static=True)
    event_term: jax.Array | None = None
    """What an ``event_term`` made of each event. ``event_variance`` is then its variance."""
    event_influence: jax.Array | None = None
    """The derivative of that by ``log_z``. Of signal or noise, it is the chance of a signal."""

    __setstate__ = restore

    def __repr__(self) -> str:
        value = self.log_likelihood
        if isinstance(value, jax.core.Tracer) or getattr(value, "shape", None) != ():
            return f"Diagnostics({len(self.names):,} events, log_likelihood={value!r})"
        lines = [f"log likelihood {value:.6g}, variance {self.variance:.4g}"]
        log_z, n_eff = np.asarray(self.event_log_likelihood), np.asarray(self.event_n_eff)
        variance = np.asarray(self.event_variance)
        for bad, problem in [
            (np.isnan(log_z), "the model is NaN or +inf in"),
            (np.isnan(added_terms(self)) & ~np.isnan(log_z), "the event_term is NaN or +inf in"),
            (np.isneginf(log_z), "no sample has weight in"),
        ]:
            if bad.any():
                lines.append(
                    f"{problem} {listing(self.names[i] for i in np.flatnonzero(bad).tolist())}"
                )

        shown = np.sort(np.argsort(variance)[::-1][:_MOST_ROWS])
        rows = [(self.names[i], log_z[i], n_eff[i], variance[i]) for i in shown]
        if self.log_selection != 0 or np.isfinite(float(self.selection_n_eff)):
            selection = (self.log_selection, self.selection_n_eff, self.selection_variance)
            rows.append(("(selection)", *selection))
        width = max(5, *(len(row[0]) for row in rows))
        lines.append(f"{'event':<{width}}  {'log Z':>12}  {'n_eff':>10}  {'variance':>10}")
        lines += [f"{name:<{width}}  {a:12.4f}  {b:10.1f}  {c:10.3g}" for name, a, b, c in rows]
        if len(shown) < len(self.names):
            lines.append(f"and {len(self.names) - len(shown):,} events of smaller variance")
        return "\n".join(lines)


class Summary(NamedTuple):
    """What a sampler needs to know of one likelihood at a point, however many events there are."""

    log_likelihood: Any
    variance: Any
    log_selection: Any
    unlimited: Any
    """The log likelihood with no variance limit, or ``-inf`` where a term has failed."""
    failures: Any
    """How many terms are not finite."""
    known_variance: Any
    """That of the terms which have not failed."""


def added_terms(d: Diagnostics) -> Any:
    """What each event adds to the log likelihood, before any selection that is taken from all."""
    return d.event_log_likelihood if d.event_term is None else d.event_term


def pointwise(d: Diagnostics) -> Any:
    """Each event's own term, or else its log density given that it was detected."""
    return added_terms(d) - (d.log_selection[..., None] if d.event_term is None else 0)

"""What needs the model after a run: the evidence of chains, the curves and the report's checks.

They are stored in the result. ``report`` and ``compare`` then never have to run the Python file
that a result names, which in somebody else's folder would be somebody else's code.
"""

import json
import warnings

import jax
import xarray as xr

from .._likelihood import Likelihood
from .._posterior import Posterior
from .._result_file import parts_of
from .._samplers.convergence import ConvergenceWarning
from .._samplers.evidence import evidence
from ..analysis._draws import NotApplicable
from ..analysis._stored_checks import checks_of, gave, with_checks
from .binaries import with_its_curves
from .config import Section


def _by_name(posterior: Posterior) -> dict[str, Likelihood]:
    given = posterior.likelihood
    return given if isinstance(given, dict) else {"": given}


def require_its_own(result: xr.DataTree, posterior: Posterior, config: Section) -> None:
    named = _by_name(posterior)
    if not all(x.name in named and gave(named[x.name], x, result) for x in parts_of(result)):
        raise ValueError(
            f"{config.path} gives another likelihood than the one that was sampled. Give the "
            "run's own config, and --data if its files have moved."
        )


def with_evidence(result: xr.DataTree, posterior: Posterior) -> tuple[xr.DataTree, list[str]]:
    """By bridge sampling. Where there can be none, the sentence says why."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = evidence(posterior, result, key=jax.random.key(0))
    except ValueError as error:
        return result, [f"There is no evidence. {error}"]
    doubts = [str(x.message) for x in caught if x.category is ConvergenceWarning]
    copy = result.copy()
    copy.attrs |= {
        "log_evidence": found.log_evidence,
        "log_evidence_error": found.error,
        "log_evidence_warnings": json.dumps(doubts),
        "prior_share_kept": found.prior_share_kept,
        "prior_share_error": found.prior_share_error,
    }
    return copy, []


def with_curves_and_checks(
    result: xr.DataTree, posterior: Posterior, config: Section
) -> tuple[xr.DataTree, list[str]]:
    """With sentences on any merger rates."""
    lines = []
    for part in parts_of(result):
        likelihood, notes = _by_name(posterior)[part.name], []
        try:
            result, own = with_its_curves(result, part, likelihood, config)
            lines += own
        except NotApplicable as error:
            notes.append(str(error))
        result = with_checks(result, part, checks_of(likelihood, result, notes))
    return result, lines

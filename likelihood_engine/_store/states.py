"""What a checkpoint holds of each sampler's state.

A schema gives each stored field its axes, or a schema of its own. Its keys, joined by slashes,
name the arrays in the file. They belong to the format: to change one, raise the checkpoint's
version and add a migration. A field that is None is left out, and so is one that no schema lists.
"""

import typing
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Arrays = dict[str, np.ndarray]
Schema: TypeAlias = "Mapping[str, str | Schema]"
_NUMBER = ""


def _along(axes: str, *values: str) -> Schema:
    """Points, and some numbers for each."""
    return {"x": f"{axes} coordinate"} | dict.fromkeys(values, axes)


def _numbers(*names: str) -> Schema:
    return dict.fromkeys(names, _NUMBER)


class OneOf(dict[str, Schema]):
    """For a field of several types, each of which has a ``name`` and a schema under that."""


_STATS = "lp step_size acceptance_rate flow_acceptance_rate energy diverging n_steps tree_depth"
_RECORD = {
    "position": "iteration chain coordinate",
    **dict.fromkeys([*_STATS.split(), "extra_gradients", "jumps"], "iteration chain"),
}
_STEP_SIZE = "log_step mean_log_step mean_shortfall updates log_step_aimed_at"
_SHARED: Schema = {
    "mass_matrix": {"factor": "...", "directions": "moved direction", "stretches": "direction"},
    "centring": {"value": "coordinate", "precision": "coordinate"},
    **_numbers("is_normal", "least_accept"),
    "jumps": {"number": _NUMBER, "center": "coordinate", "factor": "coordinate coordinate"},
    "flow": {"weights": "weight", "center": "coordinate", "factor": "..."},
}
_START = {"points": "chain coordinate", "are_given": _NUMBER, "earlier": "point coordinate"}
_TUNED: Schema = {
    "chains": {
        "position": "chain coordinate",
        **dict.fromkeys(["lp", "jump_reach"], "chain"),
        "step_size": dict.fromkeys(_STEP_SIZE.split(), "chain"),
        "edge_steps": "chain edge",
        "gradient": "chain moved",
        "trajectory_length": dict.fromkeys(
            ["log_length", "mean_square_slope", "iterations"], "chain"
        ),
    },
    "shared": _SHARED,
}
_GRADIENTS = {"gradient": "iteration chain moved", "gradient_at": "iteration chain coordinate"}
CHAINS: Schema = {
    "run": {
        "starts": "chain coordinate",
        "edges": "edge",
        "calls": _numbers("values", "gradients"),
        **_numbers("iterations", "warmup"),
        "draws": _RECORD,
    },
    "stage": OneOf(
        start=_START,
        curvature={
            "start": _START,
            "shared": _SHARED,
            "top": "coordinate",
            "drawn": "chain coordinate",
            "steps": _NUMBER,
        },
        warm_up={
            **_TUNED,
            **_numbers("length", "is_tuned", "first_fit"),
            "record": {**_RECORD, **_GRADIENTS},
        },
        sampling=_TUNED,
    ),
}

_MIXTURE = {
    **dict.fromkeys(["weights", "degrees"], "component"),
    "means": "component coordinate",
    "factors": "component coordinate coordinate",
}
_TRAINING_SET = _along("point", "log_density", "weights")
_ROUND = {
    **_along("draw", "log_density", "log_weights"),
    **_numbers("candidates", "log_squares", "unreached"),
}
_PRIOR_SHARE = _numbers("kept", "error")
_EARLIER = _along("draw", "log_likelihood")
_FINDINGS = {
    "prior_share": _PRIOR_SHARE,
    **_numbers("searched", "has_modes_left"),
}
_TEMPERING: Schema = {
    "tempering": {
        "chains": _along("chain step", "log_prior", "log_likelihood", "distance"),
        "mixture": _MIXTURE,
        **_numbers("step", "threshold", "inverse_temperature", "stages", "stalls", "is_regrowing"),
        **_numbers("log_usable", "log_supported", "share_variance"),
    },
    "optimised": {
        "maxima": {
            **_along("maximum", "log_density", "has_converged"),
            "roots": "maximum coordinate coordinate",
        },
        "searched": _NUMBER,
        "widths": "coordinate",
    },
    "start": _MIXTURE,
    "prior_share": _PRIOR_SHARE,
    "earlier": _EARLIER,
}
_PROPOSAL: Schema = {
    "shares": "part",
    "mixture": _MIXTURE,
    "triangular": {
        **dict.fromkeys(["order", "centre", "spread"], "coordinate"),
        "coefficients": "coordinate moment feature",
        "bounds": "coordinate bound",
    },
    "flow": {
        "centre": "coordinate",
        "whitening": "coordinate coordinate",
        "orders": "layer coordinate",
        "hidden": "layer unit input",
        "output": "layer output input",
        **_numbers("breadth"),
    },
}
_ADAPTATION: Schema = {
    "adaptation": {
        "proposal": _PROPOSAL,
        "training": _TRAINING_SET,
        "defensive": _MIXTURE,
        **_numbers("rounds", "spent", "efficiency", "has_earlier_draws"),
    },
    "findings": _FINDINGS,
    "best": _ROUND,
}
SMC: Schema = {
    "stage": OneOf(
        optimisation={
            "earlier_points": "point coordinate",
            "prior_share": _PRIOR_SHARE,
            "earlier": _EARLIER,
        },
        tempering=_TEMPERING,
        adaptation=_ADAPTATION,
        sampling={"before": _ADAPTATION, "draws": _ROUND, **_numbers("ratio", "review_at")},
    ),
    "ledger": {
        **_numbers("exact", "subset", "search", "seconds"),
        "subset_fit": {
            "points": "point coordinate",
            **_numbers("inverse_temperature", "strictness"),
        },
    },
    "steps": _NUMBER,
    "inherited": {"draws": _ROUND, "findings": _FINDINGS},
}


def to_arrays(schema: Schema, state: Any) -> Arrays:
    arrays = {}
    for key, own in schema.items():
        value = state.get(key) if isinstance(state, Mapping) else getattr(state, key)
        if value is None:
            continue
        if isinstance(own, OneOf):
            key, own = f"{key}/{value.name}", own[value.name]
        if isinstance(own, str):
            arrays[key] = np.asarray(value)
        else:
            arrays |= {f"{key}/{name}": x for name, x in to_arrays(own, value).items()}
    return arrays


def from_arrays(schema: Schema, kind: type, arrays: Arrays) -> Any:
    """The state, whose parts have the types that ``kind`` declares for them."""
    hints, fields = typing.get_type_hints(kind), {}
    for key, own in schema.items():
        hint = (typing.get_args(hints.get(key)) or [hints.get(key)])[0]
        if isinstance(own, OneOf):
            for option in typing.get_args(hints[key]):
                if inner := below(f"{key}/{option.name}", arrays):
                    fields[key] = from_arrays(own[option.name], option, inner)
        elif isinstance(own, str) and key in arrays:
            if own != "..." and arrays[key].ndim != len(own.split()):
                raise ValueError(f"{key} has the shape {arrays[key].shape}")
            fields[key] = hint(arrays[key]) if hint in (bool, int, float) else arrays[key]
        elif not isinstance(own, str) and (inner := below(key, arrays)):
            fields[key] = from_arrays(own, hint, inner)  # type: ignore[arg-type]
    return kind(**fields)


def below(key: str, arrays: Arrays, separator: str = "/") -> Arrays:
    """Those whose names begin with that key, under the rest of their names."""
    prefix = key + separator
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}

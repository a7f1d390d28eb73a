"""Which columns and parameters a function uses, found by watching it ask for them."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._messages import choices
from .config import Config

Has = Callable[[str], bool]
ColumnsInUse = Callable[[Has], list[str] | None]
"""Given what a table has, the columns to read from it, or None for all of them."""


class _Watched:
    """Notes the names that are asked for, and makes up a value for any that it lacks.

    It has no other method of a dict, so a function that goes through all the names fails on it.
    """

    __iter__ = None

    def __init__(self, values: dict[str, Any], has: Has) -> None:
        self._values, self._has = values, has
        self.asked: dict[str, None] = {}
        self.tested: dict[str, bool] = {}
        """The names that the function can do without, and whether each was there."""

    def __getitem__(self, name: str) -> Any:
        self.asked[name] = None
        return self._values.get(name, jnp.ones(()))

    def __contains__(self, name: str) -> bool:
        if self.tested.setdefault(name, self._has(name)):
            self.asked[name] = None
        return self.tested[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _runs(function: Callable[..., Any], params: Any, sample: _Watched) -> bool:
    """Building the likelihood on the real columns explains any true fault."""
    with contextlib.suppress(Exception):
        jax.eval_shape(lambda: function(params, sample))
        return True
    return False


def columns_in_use(function: Callable[..., Any], example: dict[str, Any]) -> ColumnsInUse:
    """For a function of the parameters and one row of a table."""
    runs: list[tuple[dict[str, bool], list[str] | None]] = []

    def columns(has: Has) -> list[str] | None:
        for tested, found in runs:
            if all(has(name) == was_there for name, was_there in tested.items()):
                return found
        is_known = _runs(function, example, sample := _Watched({}, has))
        runs.append((sample.tested, list(sample.asked) if is_known else None))
        return runs[-1][1]

    return columns


def unused_parameters(
    config: Config, functions: list[Callable[..., Any]], example: dict[str, Any]
) -> list[str]:
    """Those that a variant has from the base, and whose model has no use for.

    Any other that no function uses is refused, since that is usually a misspelling.
    """
    params, sample = _Watched(example, example.__contains__), _Watched({}, lambda _: True)
    # Which parameters are used may depend on a column that only some tables have.
    if not all(_runs(function, params, sample) for function in functions) or sample.tested:
        return []
    unused = []
    asked, at = params.asked, config.place.inside
    if asked and not any("function" in entry for entry in config.priors.values()):
        used = {*asked, *jax.tree.leaves(config.priors)}
        for table, names in [("fixed", config.fixed), ("priors", config.priors)]:
            for name in (name for name in names if name not in used):
                if not at(table).is_inherited(name):
                    problem = f"is not a parameter of the model. {choices(name, asked)}"
                    raise at(table).error(name, problem)
                unused.append(name)
    for name in asked:
        if name in config.hyperparameters:
            problem = "is used by the model, which cannot see one. Move it to [priors]."
            raise at("hyperparameters").error(name, problem)
        if name not in example:
            raise at("priors").error(name, "is missing. Give it a prior or a fixed value.")
    return unused

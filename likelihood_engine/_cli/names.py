"""Which columns and parameters a model uses, found by watching it ask for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._messages import choices
from .config import Section

Has = Callable[[str], bool]
ColumnsInUse = Callable[[Has], list[str] | None]
"""Given what a table has, the columns to read from it, or None for all of them."""


class _Watched(dict[str, Any]):
    """Notes the names that are asked for, and makes up a value for any that it lacks."""

    def __init__(self, values: dict[str, Any], has: Has) -> None:
        super().__init__(values)
        self._has = has
        self.asked: dict[str, None] = {}
        self.tested: dict[str, bool] = {}
        """The names that the model can do without, and whether each was there."""
        self.saw_all = False

    def __getitem__(self, name: str) -> Any:
        self.asked[name] = None
        return super().get(name, jnp.ones(()))

    def __contains__(self, name: Any) -> bool:
        if self.tested.setdefault(name, self._has(name)):
            self.asked[name] = None
        return self.tested[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _seeing_all(method: str) -> Callable[..., Any]:
    def watched(self: _Watched, *arguments: Any) -> Any:
        self.saw_all = True
        return getattr(dict(dict.items(self)), method)(*arguments)

    return watched


# With any other method of a dict the model may use names that it never says.
for _method in {*dir(dict)} - {*dir(object), *vars(_Watched), "__class_getitem__", "fromkeys"}:
    if _method not in ("__setitem__", "update"):
        setattr(_Watched, _method, _seeing_all(_method))


def _watch(function: Callable[..., Any], example: dict[str, Any], has: Has) -> tuple[_Watched, ...]:
    params, sample = _Watched(example, example.__contains__), _Watched({}, has)
    try:
        jax.eval_shape(lambda: function(params, sample))
    except Exception:  # Building the likelihood on the real columns explains any true fault.
        sample.saw_all = True
    return params, sample


def columns_in_use(function: Callable[..., Any], example: dict[str, Any]) -> ColumnsInUse:
    """For a function of the parameters and one row of a table."""
    runs: list[tuple[dict[str, bool], list[str] | None]] = []

    def columns(has: Has) -> list[str] | None:
        for tested, found in runs:
            if all(has(name) == was_there for name, was_there in tested.items()):
                return found
        _, sample = _watch(function, example, has)
        runs.append((sample.tested, None if sample.saw_all else list(sample.asked)))
        return runs[-1][1]

    return columns


def refuse_misspellings(
    config: Section, functions: list[Callable[..., Any]], example: dict[str, Any]
) -> None:
    """A parameter that no function uses is refused, since that is usually a misspelling."""
    runs = [_watch(function, example, lambda _: True) for function in functions]
    # Which parameters are used may depend on a column that only some tables have.
    if any(sample.saw_all or params.saw_all or sample.tested for params, sample in runs):
        return
    asked = list(dict.fromkeys(name for params, _ in runs for name in params.asked))
    mentioned = {*jax.tree.leaves(config.get("priors"))}
    may_use_any = any("function" in entry for entry in config.get("priors", {}).values())
    for section in (config.section("fixed"), config.section("priors")):
        for name in section.values:
            if asked and name not in asked and name not in mentioned and not may_use_any:
                raise section.error(
                    name, f"is not a parameter of the model. {choices(name, asked)}"
                )
    for name in asked:
        if name in config.section("hyperparameters"):
            raise config.section("hyperparameters").error(
                name, "is used by the model, which cannot see one. Move it to [priors]."
            )
        if name not in example:
            raise config.section("priors").error(
                name, "is missing. Give it a prior or a fixed value."
            )

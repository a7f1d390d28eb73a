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


def columns_in_use(
    config: Section, model: Callable[..., Any], selection: Any, example: dict[str, Any]
) -> ColumnsInUse:
    """A parameter that the model does not use is refused, since that is usually a misspelling."""
    runs: list[tuple[dict[str, bool], list[str] | None]] = []

    def columns(has: Has) -> list[str] | None:
        for tested, found in runs:
            if all(has(name) == was_there for name, was_there in tested.items()):
                return found
        params, sample = _Watched(example, example.__contains__), _Watched({}, has)
        try:
            jax.eval_shape(lambda: (model(params, sample), selection and selection(params)))
        except Exception:  # Building the likelihood on the real columns explains any true fault.
            sample.saw_all = True
        # Which parameters are used may depend on a column that only some tables have.
        if not (sample.saw_all or params.saw_all or sample.tested):
            _refuse_misspellings(config, list(params.asked), example)
        runs.append((sample.tested, None if sample.saw_all else list(sample.asked) or None))
        return runs[-1][1]

    columns(lambda _: True)
    return columns


def _refuse_misspellings(config: Section, asked: list[str], example: dict[str, Any]) -> None:
    mentioned = str(config.get("priors"))
    for section in (config.section("fixed"), config.section("priors")):
        for name in section.values:
            if asked and name not in asked and f": {name!r}" not in mentioned:
                raise section.error(
                    name, f"is not a parameter of the model. {choices(name, asked)}"
                )
    for name in asked:
        if name not in example:
            raise config.section("priors").error(
                name, "is missing. Give it a prior or a fixed value."
            )

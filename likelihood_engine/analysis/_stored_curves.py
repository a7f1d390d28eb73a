"""Curves within a result, which is then written with them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._messages import choices
from .._store.result import draw_numbers
from ._curve import Curve, Meaning

_GROUP = "curves"


def with_curves(
    result: xr.DataTree,
    curves: Mapping[str, Curve],
    labels: Mapping[str, tuple[str, str]] | None = None,
    *,
    component: str | None = None,
) -> xr.DataTree:
    """A copy of the result that holds these curves too, and so writes them with itself.

    Args:
        labels: The column and the quantity of a curve, in place of any that it knows.
        component: The subpopulation whose part of the whole they are.
    """
    added = []
    for name, curve in curves.items():
        draws = draw_numbers(result, len(curve.density))
        added.append(as_variable(name, relabelled(name, curve, labels), draws, component))
    return with_variables(result, added)


def relabelled(name: str, curve: Curve, labels: Mapping[str, tuple[str, str]] | None) -> Curve:
    if not labels or name not in labels:
        return curve
    column, quantity = labels[name]
    meaning = curve.meaning or Meaning(name)
    unit = meaning.unit if column == meaning.column else ""  # A new label may have its own.
    return curve.meant(meaning._replace(column=column, quantity=quantity, unit=unit))


def as_variable(name: str, curve: Curve, draws: np.ndarray, component: str | None) -> xr.DataArray:
    attrs: dict[str, Any] = {"long_name": name, "component": component}
    if meaning := curve.meaning:
        attrs |= {
            "column": meaning.column,
            "quantity": meaning.quantity,
            "column_units": meaning.unit or None,
            "scale": "log" if meaning.is_logarithmic else None,
            "shown": meaning.shown,
            "quoted_at": meaning.quoted_at,
        }
    attrs = {key: value for key, value in attrs.items() if value is not None}
    return xr.DataArray(curve.density, [("sample", draws), ("x", curve.x)], attrs=attrs)


def as_curve(variable: xr.DataArray) -> Curve:
    curve = Curve(variable[variable.dims[1]].values, variable.values)
    if "column" not in (attrs := variable.attrs):
        return curve
    return curve.meant(
        Meaning(
            attrs["column"],
            attrs["quantity"],
            attrs.get("column_units", ""),
            is_logarithmic=attrs.get("scale") == "log",
            shown=tuple(attrs["shown"]) if "shown" in attrs else None,
            quoted_at=attrs.get("quoted_at"),
        )
    )


def with_variables(result: xr.DataTree, added: Iterable[xr.DataArray]) -> xr.DataTree:
    every = {(x.attrs["long_name"], x.attrs.get("component")): x for x in [*_all(result), *added]}
    # A name may hold a slash, as dR/dq does, and the name of a variable in a file may not.
    numbered = {
        f"curve_{index}": x.rename(dict(zip(x.dims, [f"sample_{index}", f"x_{index}"])))
        for index, x in enumerate(every.values())
    }
    copy = result.copy()
    copy[_GROUP] = xr.DataTree(xr.Dataset(numbered))
    return copy


def _all(result: xr.DataTree) -> list[xr.DataArray]:
    return list(result[_GROUP].data_vars.values()) if _GROUP in result else []


def components_with_curves(result: xr.DataTree) -> list[str]:
    return list(dict.fromkeys(x.attrs["component"] for x in _all(result) if "component" in x.attrs))


def stored_variables(result: xr.DataTree, component: str | None = None) -> dict[str, xr.DataArray]:
    return {x.attrs["long_name"]: x for x in _all(result) if x.attrs.get("component") == component}


def stored_curves(result: xr.DataTree, *, component: str | None = None) -> dict[str, Curve]:
    """Those that ``with_curves`` or the command line has put into a result, with their labels."""
    if component is not None and component not in (known := components_with_curves(result)):
        raise ValueError(
            f"The result has no curves of the component {component!r}. {choices(component, known)}"
        )
    return {name: as_curve(x) for name, x in stored_variables(result, component).items()}

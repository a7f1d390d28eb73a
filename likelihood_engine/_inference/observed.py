"""The observations of a NumPyro model and their terms, along the axes of its plates."""

import numpy as np
import xarray as xr

from .._messages import stored_name
from .axes import Axes


def of_site(name: str, array: np.ndarray, leading: tuple[str, ...], axes: Axes) -> xr.DataArray:
    """An array that has the ``leading`` axes, then those of the site's terms, and perhaps more.

    What is masked is no observation, and is left out. The rest are then listed along one axis,
    whose labels are their places in the plates.
    """
    is_kept = axes.observed[name].is_kept
    dims = axes.dims[name]
    own_name = stored_name(name)
    rest = [f"{own_name}_dim_{axis}" for axis in range(len(dims), array.ndim - len(leading))]
    labels = [axes.coords.get(dim, np.arange(size)) for dim, size in zip(dims, is_kept.shape)]
    if is_kept.all():
        return xr.DataArray(array, dict(zip(dims, labels)), [*leading, *dims, *rest])
    places = [names[index] for names, index in zip(labels, np.nonzero(is_kept))]
    others = (axes.dims[other] for other in axes.observed if other != name)
    if len(dims) == 1 and not any(dims[0] in names for names in others):
        dim = dims[0]
        kept_labels = places[0]
    else:
        dim = f"{own_name}_by_{'_and_'.join(dims)}"
        kept_labels = np.array([", ".join(map(str, place)) for place in zip(*places)], str)
    kept = array[(slice(None),) * len(leading) + (is_kept,)]
    return xr.DataArray(kept, {dim: kept_labels}, [*leading, dim, *rest])


def observed_data(axes: Axes) -> xr.Dataset:
    sites = {name: x for name, x in axes.observed.items() if x.is_kept.any()}
    values = {name: site.value for name, site in sites.items() if site.value is not None}
    return xr.Dataset({stored_name(n): of_site(n, x, (), axes) for n, x in values.items()})

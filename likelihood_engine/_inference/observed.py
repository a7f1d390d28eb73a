"""The observations of a NumPyro model and their terms, along the axes of its plates."""

import numpy as np
import xarray as xr

from .._messages import stored_name
from .._posterior import Observed
from .axes import Axes


def unmasked(site: Observed, array: np.ndarray, leading: int) -> np.ndarray:
    """Of an array that has so many axes, then those of the site's terms, and perhaps more.

    What is masked is no observation, and is left out. The rest are then listed along one axis.
    """
    return array if site.is_kept.all() else array[(slice(None),) * leading + (site.is_kept,)]


def of_site(name: str, array: np.ndarray, leading: tuple[str, ...], axes: Axes) -> xr.DataArray:
    """What is ``unmasked``, with its places in the plates as labels."""
    is_kept = axes.observed[name].is_kept
    dims = axes.dims[name]
    own_name = stored_name(name)
    further = array.ndim - len(leading) - (len(dims) if is_kept.all() else 1)
    rest = [f"{own_name}_dim_{len(dims) + axis}" for axis in range(further)]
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
    return xr.DataArray(array, {dim: kept_labels}, [*leading, dim, *rest])


def observed_data(axes: Axes) -> xr.Dataset:
    sites = {name: x for name, x in axes.observed.items() if x.is_kept.any()}
    values = {
        n: unmasked(site, site.value, 0) for n, site in sites.items() if site.value is not None
    }
    return xr.Dataset({stored_name(n): of_site(n, x, (), axes) for n, x in values.items()})

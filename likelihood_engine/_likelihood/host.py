"""What a likelihood keeps on the host, and how that stays out of JAX's caches.

JAX keeps the structure of every pytree that it has traced, and traces again when the structure
differs. Host data in the structure would make each catalogue compile anew, and keep it in memory
for ever. So the structure holds only a ``Label``, and a leaf holds the number of the ``Host``.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._data.catalogue import Catalogue
from .._data.params import Flat
from .._engine import Model, Placement, Plan

_SERIALS = itertools.count()
_HOSTS: weakref.WeakValueDictionary[int, "Host"] = weakref.WeakValueDictionary()


class Label:
    """The events' names, which tell two likelihoods apart only once a trace has used them.

    Diagnostics carry the names in their structure. A compiled function that returns some must
    not serve a catalogue with other names, but one that returns a number may.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.was_traced = names, False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Label):
            return NotImplemented
        if self is not other and (self.was_traced or other.was_traced):
            if self.names != other.names:
                return False
            # The other may now become the key of the same compiled code in another cache.
            self.was_traced = other.was_traced = True
        return True

    def __hash__(self) -> int:
        return 0


@dataclasses.dataclass(eq=False)
class Host:
    catalogue: Catalogue
    models: list[Model]
    """The user's own function for each set of groups. It may have changed since it was traced."""
    example: Flat
    plan: Plan
    budget: float | None
    placement: Placement
    recipe: Any = None
    """How to build the likelihood again, for a pickle."""
    subset_program: Any = None
    """It is made when it is first needed, as the next are."""
    of_components: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    """A weigher, by the set of groups and the component."""

    def __post_init__(self) -> None:
        self.label, self.serial = Label(self.catalogue.names), next(_SERIALS)
        _HOSTS[self.serial] = self


def host_of(serial: Any) -> Host | None:
    """The host with that number, unless the leaf is a tracer or another of JAX's stand-ins."""
    if isinstance(serial, jax.core.Tracer) or not isinstance(serial, jax.Array | np.ndarray):
        return None
    is_lost = isinstance(serial, jax.Array) and serial.is_deleted()
    return None if is_lost or serial.shape else _HOSTS.get(int(serial))

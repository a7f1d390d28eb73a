"""What the run loop asks of a sampler."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np

from .._posterior import Density, EarlierDraws, Evaluation
from .._store.states import Schema

State = TypeVar("State")


class Request(NamedTuple):
    """What the user has asked for. It is apart from the sampler, so that none of it is compiled."""

    chains: int
    draws: int
    initial: np.ndarray | None
    """A starting point for each chain, if the user gave any."""
    start_key: jax.Array
    tuning_key: jax.Array
    key: jax.Array
    """For the steps. Each folds in its own number, so it does not matter where a run pauses."""
    seeks_edges: bool = False
    """Whether the user has left it to the sampler to find the hard edges."""
    earlier: EarlierDraws | None = None
    """Those of a result that the user gave. They may be of another posterior."""


class Progress(NamedTuple):
    is_finished: bool
    done: int
    total: int | None = None
    label: str = "sampling"


class Draws(NamedTuple):
    """The arrays have the axes ``(draws, chains, ...)``."""

    position: np.ndarray
    stats: dict[str, np.ndarray]
    """For the result's ``sample_stats``. One is ``lp``, the log density at each position."""
    attrs: dict[str, Any]
    """For the result's attributes. One is ``likelihood_calls``."""
    recall: Callable[[np.ndarray], Evaluation] | None = None
    """``Density.evaluate``, from a sampler that remembers its calls and need not repeat them."""


class Sampler(eqx.Module, Generic[State]):
    """A way from a density to draws, which can be stored after any step and go on from there.

    It carries the samples, so give it to ``jit`` as an argument. In a run of several processes
    each calls every method, and all must come to the same ``progress``.
    """

    settings_type: ClassVar[type]
    """A frozen dataclass of numbers, which ``sample`` and the config take."""
    state_type: ClassVar[type]
    schema: ClassVar[Schema]
    """The fields of the state that a checkpoint holds."""
    unit: ClassVar[str] = "it"
    """What ``Progress.done`` counts."""
    uses_hard_edges: ClassVar[bool] = False
    has_starts: ClassVar[bool] = True
    """Whether it has a starting point for each chain, which then identifies a stored run."""
    limits: ClassVar[tuple[str, ...]] = ()
    """The settings that only say when to stop, so that a stored run may go on under others."""

    density: Density
    settings: Any = eqx.field(static=True)
    hard_edges: tuple[int, ...] = eqx.field(static=True, default=())

    @abc.abstractmethod
    def init(self, request: Request) -> tuple[State, np.ndarray]:
        """The first state, and some usable points. The density there identifies a stored run."""

    @abc.abstractmethod
    def step(self, state: State, request: Request) -> State:
        """The state after about a second's work. It may be the same object, changed."""

    @abc.abstractmethod
    def progress(self, state: State, request: Request) -> Progress: ...

    @abc.abstractmethod
    def visited(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Points that the run has reached and the log density at each, which must still hold."""

    @abc.abstractmethod
    def finish(self, state: State, request: Request) -> Draws: ...

"""What a step of any stage works with."""

import dataclasses
import time

import jax
import numpy as np

from ..._posterior import Centring, Density, key_numbers
from .. import keys
from ..protocol import Request
from .chain import Chain, Record
from .evaluator import ChainEvaluator, Chunk
from .geometry import Geometry
from .kernel import Calls, Kernel, Phase, Shared, smooth_coordinates
from .mass_matrix import MassMatrix
from .schedule import Schedule
from .step_size import StepSize
from .transition import fixed_moves, longest_chunk


@dataclasses.dataclass
class Run:
    """What lasts through all stages. Its points are in the prior's coordinates."""

    starts: np.ndarray
    edges: np.ndarray | None = None
    """The coordinates that move a hard edge, if the run is to find them itself."""
    calls: Calls = dataclasses.field(default_factory=Calls)
    """All but those of the draws."""
    iterations: int = 0
    """Of any kind. Each has a random key of its own."""
    warmup: int = 0
    """The iterations of the latest warm-up."""
    draws: Record = dataclasses.field(default_factory=Record)
    chunk: int = 1
    """The iterations that take about a second."""


@dataclasses.dataclass(frozen=True)
class Context:
    evaluator: ChainEvaluator
    kernel: Kernel
    schedule: Schedule
    request: Request
    given_edges: tuple[int, ...]
    run: Run

    @property
    def density(self) -> Density:
        return self.evaluator.density

    @property
    def hard_edges(self) -> tuple[int, ...]:
        return self.given_edges if self.run.edges is None else tuple(self.run.edges.tolist())

    @property
    def moved(self) -> np.ndarray:
        return smooth_coordinates(self.density, self.hard_edges)

    def geometry(self, shared: Shared) -> Geometry:
        return Geometry(self.density.prior, self.moved, shared.mass_matrix, shared.centring)

    @property
    def first_geometry(self) -> Geometry:
        prior = self.density.prior
        centring = Centring.none(prior.size) if prior.is_centred.any() else None
        return Geometry(prior, self.moved, MassMatrix.unit(len(self.moved)), centring)

    @property
    def has_many_coordinates(self) -> bool:
        return not self.first_geometry.mass_matrix.is_dense

    def fresh_chains(self, y: np.ndarray, before: Chain | None = None) -> Chain:
        """At those points, for a new geometry. Step sizes and gradients belong to the old one."""
        count = len(y)
        step_size = StepSize.fresh(count, len(self.moved))
        if before is None:
            edge_steps = np.zeros((count, len(self.hard_edges)))
            fresh = Chain(y, np.zeros(count), step_size, edge_steps, np.full(count, -1.0))
        else:
            fresh = before._replace(position=y, step_size=step_size)
        return self.kernel.retuned(fresh, before, len(self.moved))

    def untuned(self, geometry: Geometry, y: np.ndarray) -> tuple[Chain, Shared]:
        shared = Shared(geometry.mass_matrix, geometry.centring)
        return self.fresh_chains(y), self.kernel.with_a_proposal(shared, y, self.request.tuning_key)

    def chunk(self, chains: Chain, shared: Shared, phase: Phase, length: int) -> Chunk:
        words = key_numbers(keys.split(self.request.key)[0])
        return Chunk(self.hard_edges, chains, shared, phase, words, self.run.iterations, length)

    @property
    def key_for_tuning(self) -> jax.Array:
        return keys.fold_in(keys.split(self.request.key)[1], self.run.iterations)

    def advance(
        self, chains: Chain, shared: Shared, phase: Phase, most: int
    ) -> tuple[Chain, Record]:
        """By about a second's iterations, and at most that many."""
        length = min(self.run.chunk, most)
        began = time.monotonic()
        chains, record = self.evaluator.advance(self.chunk(chains, shared, phase, length))
        self.run.chunk = int(np.clip(length / (time.monotonic() - began), 1, longest_chunk(chains)))
        self.run.iterations += length
        return chains, record

    def calls_of(self, record: Record) -> Calls:
        steps = sum(move.count for move in fixed_moves(self.density, self.hard_edges))
        return self.kernel.calls(record, len(self.moved)).plus(values=steps * record["lp"].size)

    def count(self, values: int = 0, gradients: int = 0) -> None:
        self.run.calls = self.run.calls.plus(values, gradients)

"""How many chains and strips make one step of the scan."""

import dataclasses
import itertools
from typing import NamedTuple

from ..._messages import byte_size

_CPU_BLOCK_BYTES = 4 * 2**20
_CPU_TURN_BYTES = 2**25
"""The C library maps more than this afresh in every call, and each page then costs a fault."""
_CPU_BLOCK_SAMPLES = 2**20
_CPU_CHAINS_TOGETHER = 8
_ACCELERATOR_BLOCK_SAMPLES = 2**24
"""Enough work for each kernel launch to fill the largest cards many times over."""
_MOST_WORKERS = 2**11
"""Beyond so many for one chain, merging their states costs more than they save."""


class Block(NamedTuple):
    chains: int
    strips: int


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most ``most`` that cover ``total``."""
    parts = -(-total // max(most, 1))
    return -(-total // parts)


def _filling(chains: int, at_once: int) -> int:
    """The fewest workers for each chain that keep nine tenths of a device busy to the end."""
    for turns in itertools.count(1):
        workers = turns * at_once // chains
        if 10 * workers * chains >= 9 * turns * at_once:
            break
    return workers


@dataclasses.dataclass(frozen=True)
class BlockPlanner:
    """Cache-sized blocks on a CPU, and the largest that the budget allows on an accelerator."""

    on_cpu: bool
    budget: int
    strip_bytes: int
    """Scratch for one strip of one chain."""
    chain_bytes: int
    """Scratch for one chain, whatever the number of samples."""
    width: int

    def __post_init__(self) -> None:
        if self.scratch(Block(1, 1)) > self.budget:
            raise ValueError(
                f"The smallest block of this model needs {byte_size(self.scratch(Block(1, 1)))} "
                f"of scratch, but memory_budget is {byte_size(self.budget)}. Raise it."
            )

    def scratch(self, block: Block) -> int:
        return block.chains * (self.chain_bytes + block.strips * self.strip_bytes)

    def in_one_turn(self, chains: int, prepared_bytes: int) -> int:
        """The most chains to take at once, if each needs that much for its work on parameters."""
        fitting = _CPU_TURN_BYTES // (self.chain_bytes + prepared_bytes + 1)
        return _even_part(chains, fitting) if self.on_cpu else chains

    def plan_workers(self, chains: int, strips: int, state_bytes: int, at_once: int) -> Block:
        """For the compiled loop: the chains of one launch, and the most strips of one worker."""
        worker_bytes = 3 * state_bytes + 512
        budget = self._block_budget
        together = _even_part(chains, budget // (self.chain_bytes + worker_bytes))
        fitting = (budget // together - self.chain_bytes) // worker_bytes
        workers = min(fitting, _MOST_WORKERS, _filling(together, at_once))
        return Block(together, -(-strips // max(workers, 1)))

    @property
    def _block_budget(self) -> int:
        if not self.on_cpu:
            return self.budget
        # A large table's gradient is handled once a block, so the block must outweigh it.
        return min(self.budget, max(_CPU_BLOCK_BYTES, 64 * self.chain_bytes))

    def plan(self, chains: int, strips: int) -> Block:
        budget = self._block_budget
        samples = _CPU_BLOCK_SAMPLES if self.on_cpu else _ACCELERATOR_BLOCK_SAMPLES
        strips_fitting = min(budget // self.scratch(Block(1, 1)), samples // self.width)
        together = max(_CPU_CHAINS_TOGETHER, strips_fitting // strips) if self.on_cpu else chains
        together = _even_part(chains, min(together, strips_fitting))
        room = (budget // together - self.chain_bytes) // self.strip_bytes
        return Block(together, _even_part(strips, min(room, samples // together // self.width)))

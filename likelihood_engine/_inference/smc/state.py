"""What the particle sampler knows between two steps."""

import dataclasses

from .calls import Account, Calls
from .importance import LEAST_DRAWS, Round
from .lessons import Lessons
from .teaching import Teaching
from .tempering import Tempering

_AMPLE, _MOST_FOR_A_DRAW = 0.9, 2


@dataclasses.dataclass
class ParticleState:
    """Only the leading process keeps more than the account."""

    account: Account = dataclasses.field(default_factory=Account)
    steps: int = 0
    tempering: Tempering | None = None
    seen: Lessons | None = None
    """The latest calls of the tempering, which are the first lessons."""
    teaching: Teaching | None = None
    latest: Round | None = None
    earlier: Round | None = None
    """The best of the earlier rounds, in case the calls run out before the latest is as good."""
    ratio: float = 0.0
    """The candidates for each exact call. It is zero while the proposal is being taught."""
    review_at: int = LEAST_DRAWS
    """The number of draws at which the latest round is next judged."""
    cheap_draws: int = 0
    """How many exact calls take only some seconds. It is fixed when the last round begins."""
    strictness: int = 0
    """That of the subsets. See ``Approximation.renew``."""
    searched: int = 0
    """How many draws of the prior have been followed to a mode."""
    is_split: bool = False
    """See ``Tempering.is_split``."""
    has_modes_left: bool = False
    """Whether the search found more modes than it has room for."""
    calls: Calls | None = None
    """It is not stored, but made again from the account."""

    def is_enough(self, wanted: int) -> bool:
        """While calls are quick beside the start-up, a round goes on until few draws repeat."""
        if not (self.latest and self.latest.is_enough(wanted)):
            return False
        is_long = len(self.latest.x) >= min(self.cheap_draws, _MOST_FOR_A_DRAW * wanted)
        return is_long or self.latest.effective_among(wanted) >= _AMPLE * wanted


def better(*rounds: Round | None) -> Round | None:
    return max((x for x in rounds if x and x.effective), key=lambda x: x.effective, default=None)

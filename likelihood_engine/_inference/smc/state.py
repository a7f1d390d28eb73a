"""What the particle sampler knows between two steps."""

import dataclasses

from ..evaluator import Evaluator, Ledger
from .stages import OptimisationStage, Outcome, Stage, outcome_of


@dataclasses.dataclass
class ParticleState:
    """Only the leading process keeps more than the ledger up to date."""

    stage: Stage = dataclasses.field(default_factory=OptimisationStage)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    steps: int = 0
    inherited: Outcome | None = None
    """The draws of a run that an earlier release began, which stand until there are better."""
    evaluator: Evaluator | None = None
    """It is not stored, but made again from the ledger."""

    def outcome(self, wanted: int) -> Outcome | None:
        candidates = [x for x in (self.inherited, outcome_of(self.stage, wanted)) if x]
        enough = [outcome for outcome in candidates if outcome.draws.is_enough(wanted)]
        if enough:
            return enough[0]
        return max(candidates, key=lambda outcome: outcome.draws.effective, default=None)

"""What a sampler of chains knows between two steps."""

import dataclasses

from .context import Run
from .evaluator import ChainEvaluator
from .stages import Stage


@dataclasses.dataclass
class ChainsState:
    """Only the leading process keeps it up to date."""

    run: Run
    stage: Stage
    evaluator: ChainEvaluator | None = None
    """It is not stored."""

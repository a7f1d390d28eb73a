"""What can be set for each sampler."""

import dataclasses

from .._arguments import positive, whole_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class NUTS:
    """NumPyro's No-U-Turn sampler, with one mass matrix learnt from all chains.

    Args:
        warmup: Iterations of tuning, which are not kept.
        target_accept: The acceptance rate that the step size is tuned to.
        max_tree_depth: An iteration takes fewer than ``2 ** max_tree_depth`` gradients.
    """

    warmup: int = 500
    target_accept: float = 0.85
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        whole_number(self.warmup, "warmup", least=0)
        whole_number(self.max_tree_depth, "max_tree_depth", least=1)
        if positive(self.target_accept, "target_accept") >= 1:
            raise ValueError(f"target_accept is {self.target_accept}. Give a rate below 1.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC:
    """Tempered particles, and then importance sampling from the proposal that they teach.

    It goes on until the ``chains * draws`` draws of the result are nearly independent.

    Args:
        particles: How many move at once, which is the size of a batch of likelihood calls. It is
            a multiple of 256. More find smaller modes.
        max_calls: The most likelihood calls to make. A larger number extends a stored run.
    """

    particles: int = 512
    max_calls: int = 1_000_000

    def __post_init__(self) -> None:
        whole_number(self.max_calls, "max_calls", least=1)
        if whole_number(self.particles, "particles", least=256) % 256:
            raise ValueError(f"particles is {self.particles}. Give a multiple of 256.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowMC:
    """flowMC's Hamiltonian steps, alternating with proposals from a normalising flow.

    Args:
        warmup: Iterations of tuning and of training the flow, which are not kept.
        leapfrog_steps: The length of an iteration's Hamiltonian trajectory.
        global_steps: Proposals from the flow in an iteration.
        training_steps: Gradient steps each time that the flow is trained.
        flow_layers: Spline coupling layers of the flow.
    """

    warmup: int = 500
    leapfrog_steps: int = 16
    global_steps: int = 4
    training_steps: int = 200
    flow_layers: int = 4

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            whole_number(value, name, least=0 if name == "warmup" else 1)

"""flowMC's local and global steps (Gabrié, Rotskoff and Vanden-Eijnden, 2022).

flowMC is imported only when a step is traced, so that the other samplers work without it.
"""

import dataclasses
import importlib.metadata
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._arguments import whole_number
from ..._store import states
from . import metric, schedule, step_size
from .chains import Chains
from .flow import Flow
from .state import Chain, ChainsState, Shared

_TARGET_ACCEPT = 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowMC:
    """Hamiltonian steps, alternating with a normalising flow's proposals (Wong et al., 2023).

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


@dataclasses.dataclass
class FlowState(ChainsState):
    proposal: Flow | None = None


class FlowInfo(NamedTuple):
    acceptance_rate: Any
    flow_acceptance_rate: Any


class FlowSampler(Chains):
    settings_type, state_type, schema = FlowMC, FlowState, states.FLOWMC
    ends_when_tuned = False  # The flow needs the draws of a whole warm-up.

    def __check_init__(self) -> None:
        """flowMC's kernels change between its versions."""
        try:
            found = importlib.metadata.version("flowMC")
        except importlib.metadata.PackageNotFoundError:
            found = "none"
        if not (0, 6, 4) <= tuple(map(int, re.findall(r"\d+", found)[:3])) < (0, 7):
            raise ImportError(
                f'sampler="flowmc" needs flowMC from 0.6.4 to below 0.7, and this has {found}. '
                "Install that, choose another sampler, or give posterior.logpdf to flowMC's own."
            )

    def untuned(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, metric.Metric, Any]:
        flow = Flow.untrained(points, self.settings.flow_layers, key)
        return *super().untuned(points, key)[:2], flow

    def fit_proposal(self, state: ChainsState, key: jax.Array) -> Flow:
        history = self.geometry(state).y_of(state.recent("position", state.tuned // 2))
        history, settings = history.astype(self.density.likelihood.dtype), self.settings
        return state.proposal.trained(history, settings.flow_layers, settings.training_steps, key)

    def gradients_since(self, state: ChainsState, first: int) -> tuple[np.ndarray, np.ndarray]:
        # flowMC's kernel does not give up its gradients. These cost a sixteenth more, by default.
        x = state.recent("position", first)
        return x, np.array(list(map(self.density.gradients, x)))

    def start_gradients(self, points: np.ndarray) -> np.ndarray:
        return self.density.gradients(points)

    def calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        iterations, chains = state.warmup.iterations + draws, len(state.starts)
        values = (self.settings.global_steps + 1) * iterations * chains
        if not len(self.moved):
            return values, 0
        ends = schedule.window_ends(self.settings.warmup)
        for_metric = sum(
            x - schedule.window_start(self.settings.warmup, x) for x in ends if x <= state.tuned
        )
        gradients = (self.settings.leapfrog_steps + 1) * iterations + for_metric
        return values + iterations * chains, gradients * chains

    def gradient_steps(self, chains: Chain, shared: Shared, keys: jax.Array) -> tuple[Chain, Any]:
        return self.each_with_its_step_size(self._steps, chains, shared, keys)

    def _steps(self, chain: Chain, shared: Shared, key: jax.Array) -> tuple[Chain, Any, Any]:
        from flowMC.resource.kernel.NF_proposal import NFProposal

        for_local, for_global = jax.random.split(key)
        x, value, accepted = self._local_step(chain, shared, for_local)
        flow, steps = shared.proposal, self.settings.global_steps

        def position(z: jax.Array) -> jax.Array:
            return flow.center + metric.stretch(flow.factor, z)

        zs, values, jumped = NFProposal(flow.model(self.settings.flow_layers), steps).kernel(
            for_global,
            metric.whiten(flow.factor, x - flow.center),
            value,
            lambda z, data: data["sampler"].log_density(shared, position(z)),
            {"sampler": self, "n_steps": steps},
        )
        info = FlowInfo(accepted.astype(float), jumped.astype(float).mean())
        chain = chain._replace(position=jnp.where(jumped.any(), position(zs[-1]), x), lp=values[-1])
        return chain, _TARGET_ACCEPT - info.acceptance_rate, info

    def _local_step(self, chain: Chain, shared: Shared, key: jax.Array) -> tuple[Any, Any, Any]:
        from flowMC.resource.kernel.HMC import HMC

        size, value = len(self.moved), self.log_density(shared, chain.position)
        if size == 0:
            return chain.position, value, jnp.array(False)
        for_length, for_step = jax.random.split(key)
        # A fixed length could match a period of the motion, and return to where it began.
        jitter = jax.random.uniform(for_length, minval=0.5)
        step = jitter * step_size.current(chain.averaging, shared.is_warm_up)
        z, value, accepted = HMC(jnp.ones(size), step, self.settings.leapfrog_steps - 1).kernel(
            for_step,
            jnp.zeros(size),
            value,
            lambda z, data: data["sampler"].log_density(
                shared, self.shifted(chain, shared.metric, z)
            ),
            {"sampler": self},
        )
        return self.shifted(chain, shared.metric, z), value, accepted

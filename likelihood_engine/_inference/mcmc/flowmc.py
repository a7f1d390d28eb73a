"""flowMC's local and global steps (Gabrié, Rotskoff and Vanden-Eijnden, 2022).

flowMC is imported only when a step is traced, so that the other samplers work without it.
"""

import dataclasses
import functools
import importlib.metadata
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._arguments import whole_number
from .chain import Chain, Record
from .factors import stretch, whiten
from .flow import Flow
from .kernel import Calls, Shared, Stats, Target

_TARGET_ACCEPT = 0.6
"""The least at which a fixed trajectory is efficient (Betancourt, Byrne and Girolami, 2014)."""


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


def require_a_known_flowmc() -> None:
    """Its kernels change between its versions."""
    try:
        version = importlib.metadata.version("flowMC")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if not (0, 6, 4) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 7):
        raise ImportError(
            f'sampler="flowmc" needs flowMC from 0.6.4 to below 0.7, and this has {version}. '
            "Install that, choose another sampler, or give posterior.logpdf to flowMC's own."
        )


@dataclasses.dataclass(frozen=True)
class FlowKernel:
    """flowMC's own kernels do not give up their gradients, so the chains keep none."""

    settings: FlowMC
    may_end_early: ClassVar[bool] = False  # The flow needs the draws of a whole warm-up.
    has_superchains: ClassVar[bool] = False
    waits_in_a_batch: ClassVar[bool] = False

    def retuned(self, fresh: Chain, before: Chain | None, size: int) -> Chain:
        return fresh

    def with_a_proposal(self, shared: Shared, points: np.ndarray, key: jax.Array) -> Shared:
        return shared._replace(flow=Flow.untrained(points, self.settings.flow_layers, key))

    def refitted(
        self, shared: Shared, history: np.ndarray, window: Record, key: jax.Array
    ) -> Shared:
        assert shared.flow
        layers = self.settings.flow_layers
        steps = self.settings.training_steps
        flow = shared.flow.trained(history[len(history) // 2 :], layers, steps, key)
        return shared._replace(flow=flow)

    def calls(self, record: Record, size: int) -> Calls:
        steps = record["lp"].size
        calls = Calls(values=(self.settings.global_steps + 1) * steps)
        return calls.plus(steps, (self.settings.leapfrog_steps + 1) * steps) if size else calls

    def step(self, target: Target, chains: Chain, keys: jax.Array) -> tuple[Chain, Stats]:
        return target.each(functools.partial(self._step, target), chains, keys)

    def _step(self, target: Target, chain: Chain, key: jax.Array) -> tuple[Chain, Stats]:
        for_local, for_global = jax.random.split(key)
        step = chain.step_size.current(target.phase.is_warm_up)
        chain, accepted = self._local_step(target, chain, step, for_local)
        chain, jumped = self._global_steps(target, chain, for_global)
        stats = {"step_size": step, "acceptance_rate": accepted, "flow_acceptance_rate": jumped}
        return target.with_tuned_step(chain, _TARGET_ACCEPT - accepted), stats

    def _local_step(
        self, target: Target, chain: Chain, step: jax.Array, key: jax.Array
    ) -> tuple[Chain, jax.Array]:
        from flowMC.resource.kernel.HMC import HMC

        size = len(target.moved)
        lp = target.log_density(chain.position)
        if size == 0:
            return chain._replace(lp=lp), jnp.zeros(())
        for_length, for_step = jax.random.split(key)
        # A fixed length could match a period of the motion, and return to where it began.
        jitter = jax.random.uniform(for_length, minval=0.5)
        hamiltonian = HMC(jnp.ones(size), jitter * step, self.settings.leapfrog_steps - 1)
        z, lp, accepted = hamiltonian.kernel(
            for_step,
            jnp.zeros(size),
            lp,
            lambda z, data: data["target"].log_density(target.shifted(chain.position, z)),
            {"target": target},
        )
        chain = chain._replace(position=target.shifted(chain.position, z), lp=lp)
        return chain, accepted.astype(float)

    def _global_steps(
        self, target: Target, chain: Chain, key: jax.Array
    ) -> tuple[Chain, jax.Array]:
        from flowMC.resource.kernel.NF_proposal import NFProposal

        flow = target.shared.flow
        steps = self.settings.global_steps
        assert flow

        def position(z: jax.Array) -> jax.Array:
            return flow.center + stretch(flow.factor, z)

        path, lps, jumped = NFProposal(flow.model(self.settings.flow_layers), steps).kernel(
            key,
            whiten(flow.factor, chain.position - flow.center),
            chain.lp,
            lambda z, data: data["target"].log_density(position(z)),
            {"target": target, "n_steps": steps},
        )
        end = jnp.where(jumped.any(), position(path[-1]), chain.position)
        return chain._replace(position=end, lp=lps[-1]), jumped.astype(float).mean()

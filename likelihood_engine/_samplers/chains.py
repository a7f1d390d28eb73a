"""A whole run of Markov chains, a short stretch at a time."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from .. import _distributed
from .._posterior import find_starts, require_usable
from .checkpoint import Checkpoint
from .gradient_sampler import GradientSampler
from .sampler import LONGEST_ADVANCE, Arrays, compile_ahead, run_advance
from .saving import Saver

_SECONDS_PER_ADVANCE = 1.0
_NOT_IN_THE_RESULT = ("gradient", "extra_gradients", "jumps")


class ChainMethod:
    """See ``run.Method``. ``initial`` holds the starting points, if the user gave them."""

    def __init__(self, sampler: GradientSampler, keys: Any, initial: np.ndarray | None) -> None:
        self._sampler, self.density, self._initial = sampler, sampler.density, initial
        self._for_starts, self._for_init, self._for_chains = keys

    def start(self, chains: int) -> tuple[np.ndarray, Arrays, int]:
        density, sampler = self.density, self._sampler
        with ThreadPoolExecutor(1) as pool:
            blank = sampler.init(np.zeros((chains, density.prior.size)), self._for_init)
            compiled = compile_ahead(sampler, blank, pool)

            def gradients(points: np.ndarray) -> np.ndarray:
                compiled.result()
                return sampler.first_gradients(points)

            if self._initial is None:
                points, calls = find_starts(density, self._for_starts, chains, gradients)
            else:
                points, calls = require_usable(density, self._initial, gradients), chains
        points, state = _distributed.from_leader((points, sampler.init(points, self._for_init)))
        return points, state, calls

    def visited(self, run: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
        # The first iterations fall from far away, where rounding is large.
        later = {name: x[run.iterations // 2 :] for name, x in run.record.items()}
        return later["position"].reshape(-1, self.density.prior.size), later["lp"].ravel()

    def finish(
        self, run: Checkpoint, chains: int, draws: int, saver: Saver, progress: bool
    ) -> tuple[Arrays, dict[str, Any]]:
        warmup = self._sampler.settings.warmup
        self._advance_to(warmup + draws, run, saver, progress)
        record = {name: x[: warmup + draws] for name, x in run.record.items()}
        values, gradients = self._sampler.calls(record)
        kept = {name: x[warmup:] for name, x in record.items() if name not in _NOT_IN_THE_RESULT}
        return kept, {
            "likelihood_calls": run.calls_to_start + values + gradients,
            "gradient_calls": gradients,
        }

    def _advance_to(self, iterations: int, run: Checkpoint, saver: Saver, progress: bool) -> None:
        sampler, done = self._sampler, run.iterations
        windows, (for_steps, for_tuning) = sampler.windows(), jax.random.split(self._for_chains)
        stretches, count = [run.record] if done else [], 1
        run.state = sampler.nothing_known(len(run.state["position"])) | run.state  # Format 1.

        def collected() -> Checkpoint:
            # A run that was begun in format 1 lacks some statistics, and goes on without them.
            run.record = {
                name: np.concatenate([x[name] for x in stretches]) for name in stretches[0]
            }
            stretches[:] = [run.record]
            return run

        bar = tqdm(total=iterations, initial=done, desc="compiling", disable=not progress)
        with bar, saver:
            while done < iterations:
                began = time.monotonic()
                count = min(count, min(end for end in [*windows, iterations] if end > done) - done)
                run.state, record = run_advance(sampler, run.state, for_steps, done, count)
                stretches.append(record)
                pace = (time.monotonic() - began) / count
                done += count
                if done in windows:
                    own_key = jax.random.fold_in(for_tuning, done)
                    tuned = sampler.adapt(run.state, collected().record, own_key)
                    run.state = _distributed.from_leader(tuned)
                run.seconds += time.monotonic() - began
                is_warm = done < sampler.settings.warmup
                bar.set_description("warm-up" if is_warm else "sampling", refresh=False)
                bar.update(count)
                # Clocks differ between processes, and their stretches must not.
                count = int(np.clip(_SECONDS_PER_ADVANCE / pace, 1, LONGEST_ADVANCE))
                count = _distributed.gather(count)[0]
                saver.pause(collected, done == iterations)
        collected()

"""The loop that advances the chains, a short stretch at a time, and saves them."""

import contextlib
import time
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from .. import _distributed
from .._posterior import key_numbers
from .checkpoint import Checkpoint
from .folder import Folder
from .interrupts import deferred_signals, stop_for
from .sampler import LONGEST_ADVANCE, Sampler, advance

_SECONDS_PER_ADVANCE = 1.0


def run_chains(
    sampler: Sampler,
    run: Checkpoint,
    key: jax.Array,
    iterations: int,
    folder: Folder | None,
    save_every: float,
    progress: bool,
) -> None:
    """Bring ``run`` up to that many iterations."""
    warmup, windows, done = sampler.settings.warmup, sampler.windows(), run.iterations
    dtype = sampler.density.likelihood.dtype
    for_steps, for_tuning = jax.random.split(key)
    stretches, count, saved = [run.record] if done else [], 1, time.monotonic()
    bar = tqdm(total=iterations, initial=done, desc="compiling", disable=not progress)
    signals: Any = deferred_signals() if folder else contextlib.nullcontext([])

    def collect() -> None:
        run.record = jax.tree.map(lambda *parts: np.concatenate(parts), *stretches)
        stretches[:] = [run.record]

    with bar, signals as received:
        while done < iterations:
            began = time.monotonic()
            count = min(count, min(end for end in [*windows, iterations] if end > done) - done)
            run.state = {name: np.asarray(x, dtype) for name, x in run.state.items()}
            inputs = (
                run.state,
                np.array(key_numbers(for_steps), np.uint32),
                np.int32(done),
                np.int32(count),
            )
            outputs = advance(sampler, *sampler.density.everywhere(inputs))
            run.state, record = jax.tree.map(_distributed.to_host, outputs)
            stretches.append({name: x[:count].copy() for name, x in record.items()})
            pace = (time.monotonic() - began) / count
            done += count
            if done in windows:
                collect()
                own_key = jax.random.fold_in(for_tuning, done)
                tuned = sampler.adapt(run.state, run.record["position"], own_key)
                run.state = _distributed.from_leader(tuned)
            run.seconds += time.monotonic() - began
            bar.set_description("warm-up" if done < warmup else "sampling", refresh=False)
            bar.update(count)

            # Clocks and signals differ between processes, and their decisions must not.
            count = int(np.clip(_SECONDS_PER_ADVANCE / pace, 1, LONGEST_ADVANCE))
            votes = _distributed.gather(
                [count, time.monotonic() - saved >= save_every, [*received]]
            )
            (count, due, _), stops = votes[0], [number for vote in votes for number in vote[2]]
            if folder and (due or stops or done == iterations):
                collect()
                folder.save(run)
                saved = time.monotonic()
            if stops:
                stop_for(stops[0])
    collect()

"""Memory, program size, balance and collectives, read from plans and compiled programs."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import PARAMS, assert_close, gaussian, gaussian_reference, likelihood, mesh, ragged

import likelihood_engine as le
from likelihood_engine._engine.layout import placement
from likelihood_engine._engine.layout.blocks import BlockPlanner
from likelihood_engine._engine.layout.mesh import default_layout
from likelihood_engine._engine.layout.packing import Packing, best_width

COLLECTIVE = r"= (\S+) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("


def lowered(built, chains):
    function = jax.jit(lambda whole, batch: jax.vmap(jax.value_and_grad(whole))(batch))
    return function.lower(built, le.stack([PARAMS] * chains))


@pytest.mark.cpu_only
def test_scratch_program_and_collectives_do_not_grow(kernel):
    programs = []
    for counts in ([2000] * 200, [2000] * 1900 + list(range(1950, 2050))):
        found = le.Injections(np.zeros(100 * len(counts)), log_ref_prior=0.0, total=1e7)
        options = {"selection": found, "mesh": mesh(2, chains=2), "kernel": kernel}
        built = likelihood([np.zeros(n) for n in counts], **options)
        programs.append(lowered(built, 64))
    sizes = [len(program.as_text().splitlines()) for program in programs]
    assert sizes[1] < 1.05 * sizes[0]
    compiled = [program.compile() for program in programs]
    assert max(c.memory_analysis().temp_size_in_bytes for c in compiled) < 5 * 2**20
    exchanged = [re.findall(COLLECTIVE, c.as_text()) for c in compiled]
    assert exchanged[0] == exchanged[1]
    assert len(exchanged[0]) == 2
    assert len(re.findall(COLLECTIVE, compiled[1].as_text().split("\nENTRY")[1])) == 2


@pytest.mark.cpu_only
def test_scratch_under_a_nested_vmap():
    grid = jax.tree.map(lambda x: jnp.full((50, 100), x), PARAMS)
    function = jax.jit(lambda whole, batch: jax.vmap(jax.vmap(whole))(batch))
    for events in (50, 500):
        compiled = function.lower(likelihood(np.zeros((events, 2000))), grid).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 16 * 2**20


@pytest.mark.cpu_only
def test_no_empty_array_enters_the_shard_map():
    text = lowered(likelihood(np.zeros((4, 64)), mesh=mesh(2)), 2).as_text()
    (entry,) = (line for line in text.splitlines() if "sdy.manual_computation" in line)
    assert "x0x" not in entry  # JAX 0.11 would crash.


@pytest.mark.cpu_only
def test_chains_are_shared_out_over_their_axis():
    built = likelihood(np.zeros((4, 64)), mesh=mesh(1, chains=8))
    assert re.search(r"f64\[3,\d+,\d+\]\S* custom-call", lowered(built, 21).compile().as_text())


@pytest.mark.parametrize("seed", range(6))
def test_packing_holds_every_sample_once_and_is_balanced(seed):
    random = np.random.default_rng(seed)
    rest = [random.integers(2000, 20_000, 50), np.full(16_000, 32), random.integers(20, 200, 5000)]
    counts = np.concatenate([[rest[seed % 3].sum()], rest[seed % 3]])
    shards = [8, 64][seed % 2]
    packing = Packing(counts, shards, best_width([counts], shards, in_warps=False))
    slots = np.full((packing.shards, packing.strips, packing.width), -2)
    for shard in range(packing.shards):
        for span in packing.spans(shard):
            assert span.samples.min() == 0 and span.samples.max() == span.stop - span.start - 1
            slots[shard, span.strips] = np.where(span.is_padding, -1, span.start + span.samples)
    slots = slots.reshape(packing.shards, -1)
    assert (slots > -2).all()
    np.testing.assert_array_equal(packing.unpack(slots), np.arange(counts.sum()))
    held = packing.samples_per_shard()
    np.testing.assert_array_equal(held, (slots >= 0).sum(axis=1))
    # Every shard has the same slots, which is the work. Padding is the only waste.
    assert held.mean() > 0.85 * packing.slots


@pytest.mark.parametrize("chains", [1, 16, 256, 5000])
def test_accelerator_blocks_fill_the_budget_and_stay_within_it(chains):
    planner = BlockPlanner(
        on_cpu=False, budget=2**33, strip_bytes=4_000_000, chain_bytes=70_000, width=1000
    )
    scratch = planner.scratch(planner.plan(chains, strips=100_000))
    assert 0.45 * planner.budget < scratch <= planner.budget


@pytest.mark.parametrize("chains", [1, 16, 256, 5000])
def test_workers_fill_a_card_and_stay_within_the_budget(chains):
    strips, state_bytes, at_once = 1_000_000, 13_000, 1584

    def launch(budget):
        planner = BlockPlanner(False, budget, strip_bytes=800_000, chain_bytes=70_000, width=256)
        block = planner.plan_workers(chains, strips, state_bytes, at_once)
        warps = block.chains * -(-strips // block.strips)
        assert warps * state_bytes + block.chains * planner.chain_bytes <= budget
        return warps

    assert launch(2**35) >= 0.89 * at_once * -(-launch(2**35) // at_once)
    assert launch(2**22) < at_once


@pytest.mark.cpu_only
def test_default_meshes():
    shapes = [default_layout(work).mesh.devices.shape for work in (10**4, 10**5, 2**21, 10**8)]
    assert shapes == [(1, 1), (1, 8), (2, 4), (8, 1)]  # For data, by for chains.


@pytest.mark.cpu_only
@pytest.mark.parametrize("given", [False, True])
def test_both_axes_work_inside_the_users_own_mesh(given):
    own = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("samples", "chains"))
    tables = ragged([150_000, 70_001])
    built = likelihood(tables, mesh=own if given else None, kernel="auto" if given else "portable")
    assert "4 for chains x 2 for data" in repr(built)
    with jax.set_mesh(own):
        values = jax.jit(lambda whole, x: jax.vmap(whole)(x))(built, le.stack([PARAMS] * 5))
    assert_close(values, np.full(5, gaussian_reference(tables, PARAMS)))


@pytest.mark.cpu_only
def test_a_small_call_makes_no_exchange():
    tables = ragged([500] * 20)
    built, exchanges = likelihood(tables, kernel="portable"), []
    for chains in (2, 64):
        program = lowered(built, chains).compile()
        exchanges.append(len(re.findall(COLLECTIVE, program.as_text())))
        values, _ = program(built, le.stack([PARAMS] * chains))
        assert_close(values, np.full(chains, gaussian_reference(tables, PARAMS)))
    assert exchanges == [0, 1]


@pytest.mark.cpu_only
def test_a_second_model_reads_nothing_again_and_lazy_equals_held():
    tables, reads = ragged([300, 5, 41]), []

    def read(event, start, stop):
        reads.append((event, start, stop))
        return tables[event][start:stop]

    events = le.Events.lazy([300, 5, 41], read, log_ref_prior=0.0)
    first = le.Likelihood(gaussian, events, PARAMS, mesh=mesh(3))
    assert_close(first(PARAMS), gaussian_reference(tables, PARAMS))
    assert first(PARAMS) == first(PARAMS)
    assert max(stop - start for _, start, stop in reads) < 300
    reads.clear()
    second = le.Likelihood(lambda a, x: a * x**2, events, 1.0, mesh=mesh(3))
    assert not reads
    assert all(word in repr(second) for word in ("devices: 3", "346 samples", "kB", "padding"))


@pytest.mark.cpu_only
def test_data_that_cannot_fit_is_refused_before_reading():
    reads = []
    events = le.Events.lazy([10**12], lambda *x: reads.append(x) or np.zeros(1), log_ref_prior=0.0)
    with pytest.raises(MemoryError, match=r"need 2.0 TB on each of 8 devices"):
        le.Likelihood(gaussian, events, PARAMS)
    assert reads == [(0, 0, 1)]
    assert not placement._PLACED[events._source]


@pytest.mark.cpu_only
def test_import_only_chooses_float64_and_a_first_likelihood_takes_all_cores():
    script = """
import os, sys, jax
before = dict(jax.config.values)
import likelihood_engine as le
assert dict(jax.config.values) == before | {"jax_enable_x64": True}
assert not {"numpyro", "flowMC", "matplotlib", "xarray", "llvmlite"} & set(sys.modules)
le.Likelihood(lambda a, x: a * x, le.Events([[1.0]], log_ref_prior=0.0), 1.0)
assert jax.device_count() == le._node.usable_cores()
"""
    subprocess.run([sys.executable, "-c", script], check=True)

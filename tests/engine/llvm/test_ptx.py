"""What NVIDIA's own assembler makes of the GPU's loop. It needs no card."""

import dataclasses
import importlib.metadata
import re
import subprocess

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from emulated_gpu import Driver
from oracle import likelihood

import likelihood_engine as le
from benchmarks import workloads
from likelihood_engine._engine.llvm import kernel
from likelihood_engine._engine.llvm.targets import cuda, ffi
from likelihood_engine._engine.reduce.one_sweep import OneSweep
from likelihood_engine._engine.trace.staging import stage

DEFAULT_STACK = 1024


@pytest.fixture
def assemble(tmp_path):
    """From PTX to its machine code for an H100, and the bytes of stack and registers it uses."""
    try:
        wheel = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("ptxas is absent: install nvidia-cuda-nvcc-cu12")

    def run(ptx, *flags):
        (tmp_path / "loop.ptx").write_text(ptx)
        command = [wheel.locate_file("nvidia/cuda_nvcc/bin/ptxas"), "-v", "-arch=sm_90", *flags]
        log = subprocess.run(
            [*command, "loop.ptx"], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stderr
        sections = llvm.ObjectFileRef.from_path(str(tmp_path / "elf.o")).sections()
        (code,) = (x.data() for x in sections if x.name() == b".text.strip_loop")
        sizes = (re.search(x, log)[1] for x in (r"(\d+) bytes stack frame", r"Used (\d+) reg"))
        return code, *map(int, sizes)

    return run


def for_a_gpu(built):
    task = built._core.host.plan.tasks[0]
    return stage(task.model, task.groups.kind, False, True)


def ptx_of(built, strategy, width=256, capability=90):
    machine = cuda.Cuda(capability, (0,))
    written = kernel.write_loop(for_a_gpu(built), width, strategy, machine, built._core.dtype)
    return machine.assembly(*written)


def with_every_long_function(heights, x):
    y = heights[0] * x
    exact = jnp.log(y) + jnp.log1p(y) + y**x + jnp.sin(y) + jax.lax.erf(y) + jnp.tanh(y) * x
    return heights[x.astype(jnp.int32)] * x + jnp.maximum(exact, 2 * y)


@pytest.mark.parametrize(("capability", "x64", "width"), [(90, True, 256), (75, False, 40)])
def test_the_assembler_fuses_nothing_and_no_sum_is_atomic(assemble, capability, x64, width):
    with jax.enable_x64(x64):
        built = likelihood([[0.5, 1.5]], with_every_long_function, np.ones(70), kernel="portable")
        ptx = ptx_of(built, OneSweep(2), width, capability)
    assert "match.any.sync" in ptx
    assert not re.search(r"^\s*(atom|red)\.|\.extern", ptx, re.MULTILINE)
    assert assemble(ptx, "--fmad=true")[0] == assemble(ptx, "--fmad=false")[0]


@pytest.mark.parametrize("moments", [0, 1])
def test_a_product_that_cancels_is_rounded_by_itself(assemble, moments):
    """At a = 10 and x = 0.1 the rounded product is 1. Fused, the difference is negative."""
    built = likelihood([[0.1]], lambda a, x: jnp.log(1 - a * x), 10.0, kernel="portable")
    ptx = ptx_of(built, OneSweep(moments))
    one = re.findall(r"mov\.[bf]64\s+(%\w+), 0d3FF0{13};", ptx)
    subtracted = re.findall(rf"sub\.rn\.f64\s+%\w+, (?:{'|'.join(one)}), (%\w+);", ptx)
    assert set(subtracted) & set(re.findall(r"mul\.rn\.f64\s+(%\w+),", ptx))
    assert assemble(ptx, "--fmad=true")[0] == assemble(ptx, "--fmad=false")[0]
    fusable = ptx.replace("mul.rn.", "mul.").replace("sub.rn.", "sub.")
    assert assemble(fusable, "--fmad=true")[0] != assemble(fusable, "--fmad=false")[0]


class AssemblingDriver(Driver):
    """It reports what ptxas says of a kernel, and keeps each card's limit on the stack."""

    def __init__(self, assemble):
        super().__init__()
        self.assemble, self.limits = assemble, {}

    def cuLibraryLoadData(self, library, text, *_):
        self.kernels.append(self.assemble(text.decode())[1:])
        library._obj.value = len(self.kernels)

    def cuKernelGetAttribute(self, answer, attribute, kernel, _):
        answer._obj.value = dict(zip((3, 4), self.kernels[kernel.value - 1]))[attribute]

    def cuCtxGetLimit(self, answer, _):
        answer._obj.value = self.limits.get(self.contexts[-1], DEFAULT_STACK)

    def cuCtxSetLimit(self, limit, size):
        assert limit == 0
        self.limits[self.contexts[-1]] = size.value


def test_every_card_has_room_for_the_gwtc4_gradient_under_one_name(assemble, monkeypatch):
    driver = AssemblingDriver(assemble)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(cuda, "_KERNELS", {})
    monkeypatch.setattr(kernel, "_REGISTERED", {})
    monkeypatch.setattr(ffi, "register", lambda *_: None)
    work = workloads.simulated("gwtc3", events=2, samples=50)
    work = dataclasses.replace(work, model=le.gw.gwtc4, params=workloads.GWTC4_POINT)
    with jax.numpy_dtype_promotion("standard"):
        model = for_a_gpu(work.likelihood(max_variance=2, taper=True, kernel="portable"))
        loops = [
            kernel.compile_loop.__wrapped__(
                model, 1024, OneSweep(2), cuda.Cuda(90, x), np.dtype(float)
            )
            for x in [(0, 1), (2,)]
        ]
    ((stack, registers),) = driver.kernels
    assert loops[0].target == loops[1].target
    assert registers <= cuda._MOST_REGISTERS[8]
    assert all(stack <= driver.limits.get(card + 1, DEFAULT_STACK) for card in range(3))

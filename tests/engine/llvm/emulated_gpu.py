"""A CUDA driver whose card is this processor, so that the GPU's own loop can run in any test.

The loop's text is compiled for the host as it is, but for NVIDIA's intrinsics, which become calls
into Python. Each lane of a warp is a greenlet. It runs until it reaches an intrinsic that needs
the whole warp, and waits there for the others. Lanes therefore run far out of step, one after
another, so a missing barrier gives a wrong result here, and lanes that part ways give an error.
"""

import ctypes
import re

import greenlet

from likelihood_engine._engine.llvm.targets import cuda, ffi
from likelihood_engine._engine.llvm.targets.warp import LANES

INT, POINTER = ctypes.c_int32, ctypes.c_void_p
INTRINSICS = {
    "read.ptx.sreg.laneid": 0,
    "read.ptx.sreg.tid.x": 0,
    "read.ptx.sreg.ctaid.x": 0,
    "bar.warp.sync": 1,
    "vote.any.sync": 2,
    "match.any.sync.i32": 2,
    "shfl.sync.idx.i32": 4,
    "shfl.sync.bfly.i32": 4,
}
"""Each with its number of operands."""


def answers(name, operands):
    """What each lane gets back, from every lane's ``(mask, value, lane, last)``."""
    assert all(mask == -1 for mask, *_ in operands)
    values = [value for _, value, *_ in operands]
    if name == "vote.any.sync":
        return [any(values)] * LANES
    if name == "match.any.sync.i32":
        return [sum(1 << i for i, other in enumerate(values) if other == own) for own in values]
    if name == "shfl.sync.idx.i32":
        return [values[source % LANES] for _, _, source, _ in operands]
    if name == "shfl.sync.bfly.i32":
        return [values[own ^ flip] for own, (_, _, flip, _) in enumerate(operands)]
    return [0] * LANES


class Driver:
    """The few of the driver's functions that the engine calls."""

    def __init__(self, workers_at_once=8, backwards=False):
        self.threads, self.backwards = workers_at_once * LANES, backwards
        self.kernels, self.errors, self.launches = [], [], 0
        self.contexts, self.loaded = [], set()
        self.intrinsic = ctypes.CFUNCTYPE(INT, *[INT] * 5)(self._intrinsic)
        launch = ctypes.CFUNCTYPE(INT, POINTER, *[INT] * 7, POINTER, POINTER, POINTER)
        self.cuLaunchKernel = launch(self._launch)

    def for_the_host(self, text):
        """Stands for ``Cuda.assembly``."""
        address = ctypes.cast(self.intrinsic, POINTER).value

        def define(declaration):
            result, name, types = declaration.groups()
            types = types.split(", ") if types else []
            assert len(types) == INTRINSICS[name]
            named = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(types))
            lines = [
                f"%w{i} = {'zext' if kind == 'i1' else 'bitcast'} {kind} %a{i} to i32"
                for i, kind in enumerate(types)
            ]
            words = [f"i32 %w{i}" if i < len(types) else "i32 0" for i in range(4)]
            number = f"i32 {list(INTRINSICS).index(name)}"
            lines.append(
                f"%r = call i32 inttoptr (i64 {address} to ptr)({', '.join([number, *words])})"
            )
            ends = {
                "void": "ret void",
                "i32": "ret i32 %r",
                "i1": "%b = trunc i32 %r to i1\nret i1 %b",
            }
            return "\n".join(
                [f"define {result} @nvvm.{name}({named}) {{", *lines, ends[result], "}"]
            )

        text = re.sub(r"declare (\w+) @llvm\.nvvm\.([\w.]+)\((.*)\)", define, text)
        return text.replace("@llvm.nvvm.", "@nvvm.").replace("ptx_kernel ", "")

    def cuLibraryLoadData(self, library, text, *_):
        count = len(re.search(r"@strip_loop\((.*?)\)", text.decode())[1].split(","))
        engine = ffi.compile_for_host(text.decode())
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)
        self.kernels.append((engine, signature(engine.get_function_address("strip_loop")), count))
        library._obj.value = len(self.kernels)

    def cuGetErrorName(self, status, name):
        names = {1: b"CUDA_ERROR_INVALID_VALUE", 218: b"CUDA_ERROR_INVALID_PTX"}
        name._obj.value = names.get(status)

    def cuLibraryGetKernel(self, kernel, library, name):
        assert name == b"strip_loop"
        kernel._obj.value = library.value

    def cuDeviceGet(self, answer, ordinal):
        answer._obj.value = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = device + 1

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, _):
        self.contexts.pop()

    def cuKernelGetFunction(self, _, kernel):
        assert self.contexts
        self.loaded.add(kernel.value)

    def cuKernelGetAttribute(self, answer, *_):
        answer._obj.value = 64

    def cuCtxGetLimit(self, answer, _):
        answer._obj.value = 1024

    def cuDeviceGetAttribute(self, answer, attribute, _):
        answer._obj.value = dict(zip(cuda._CARD_SIZES, (1, self.threads, 2**16)))[attribute]

    def _intrinsic(self, number, *operands):
        name, lane = list(INTRINSICS)[number], greenlet.getcurrent()
        if name.startswith("read"):
            return lane.registers[name.split(".")[3]]
        return lane.parent.switch((name, operands))

    def _launch(self, kernel, blocks, _y, _z, threads, *rest):
        try:
            assert kernel in self.loaded and not self.contexts
            _, function, count = self.kernels[kernel - 1]
            places = ctypes.cast(rest[-2], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
            arguments = [places[index][0] for index in range(count)]
            for block in range(blocks):
                for first in range(0, threads, LANES):
                    self._run_warp(lambda _: function(*arguments), block, first)
            self.launches += 1
        except Exception as error:
            self.errors.append(error)
            return 1
        return 0

    def _run_warp(self, body, block, first_thread):
        lanes = [greenlet.greenlet(body) for _ in range(LANES)]
        for index, lane in enumerate(lanes):
            lane.registers = {"laneid": index, "tid": first_thread + index, "ctaid": block}
        given, order = [None] * LANES, range(LANES)[:: -1 if self.backwards else 1]
        while True:
            waiting = {index: lanes[index].switch(given[index]) for index in order}
            if all(lane.dead for lane in lanes):
                return
            (name,) = {at and at[0] for at in waiting.values()}  # All at the same instruction.
            given = answers(name, [waiting[index][1] for index in range(LANES)])

"""The loop on an NVIDIA GPU: LLVM writes PTX, and the card's driver compiles and launches it."""

import ctypes
import dataclasses
import functools
from typing import Any

from . import ffi
from .ir import Writer
from .walk import Walk
from .warp import LANES, WARPS_IN_A_BLOCK, Warp, number_in_launch

_OLDEST_CAPABILITY = 70
"""The first with an instruction that finds the lanes which hold the same value."""
_NEWEST_TARGET = 80
"""The driver compiles code for an older card to suit a newer one."""
_MOST_REGISTERS = {4: 96, 8: 168}
"""By a float's bytes. A long model then spills a little, but more warps run at once."""
_LONG_MODEL = 200
"""A shorter one gets no limit, which the driver would take as leave to use that many."""
_KERNEL_REGISTERS, _CARD_SIZES = 4, (16, 39, 82)
"""The driver's codes. The last three: processors, and the threads and registers of each."""
_LAUNCH_FAILED = ctypes.create_string_buffer(b"likelihood-engine could not launch its GPU kernel")


class DriverError(Exception):
    pass


@functools.cache
def _driver() -> Any:
    """The driver, if it can load a kernel for all cards at once, as it can from CUDA 12 on."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if hasattr(driver, "cuLibraryLoadData") else None


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise DriverError(f"the CUDA driver's {function} failed with error {status}")


@dataclasses.dataclass(frozen=True)
class Cuda:
    capability: int
    """The lowest among the cards, such as 90 for 9.0, or zero if they are not NVIDIA's."""
    ordinals: tuple[int, ...]
    team = Warp

    def obstacle(self) -> str | None:
        if self.capability < _OLDEST_CAPABILITY:
            return "this is no NVIDIA GPU of compute capability 7.0 or later"
        return ffi.obstacle() if _driver() else "no driver for CUDA 12 or later was found"

    def write(self, walk: Walk) -> str:
        out, given = walk.out, walk.given
        warp = number_in_launch(out)
        # Neighbouring warps take the same rows for different chains, and share them in the cache.
        walker, chain = (out.let(f"{code} i64 {warp}, {given.chains}") for code in ("udiv", "urem"))
        with out.when(out.let(f"icmp ult i64 {walker}, {given.walkers}")):
            walk.start(chain, walker)
            walk.advance(chain, walker, *walk.rows_of(walker))
        limit = f'"nvvm.maxnreg"="{_MOST_REGISTERS[walk.dtype.itemsize]}"'
        limit = limit if walk.model.loop_elements > _LONG_MODEL else ""
        return out.function(f"ptx_kernel void @walk({given.signature}) convergent {limit}")

    def assembly(self, text: str) -> str:
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = _NEWEST_TARGET if self.capability >= _NEWEST_TARGET else _OLDEST_CAPABILITY
        machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
            cpu=f"sm_{target}", features="+ptx70", opt=3, codemodel="default"
        )
        return machine.emit_assembly(ffi.optimised(text, machine))

    def register(self, name: str, walk: Walk, text: str) -> int:
        """Returns how many walkers run at once."""
        kernel, out = _load(self.assembly(text)), ffi.handler(ffi.REPLAYABLE)
        # Asking makes the driver compile now, while the portable kernel can still step in.
        resident = min(_resident_warps(kernel, ordinal) for ordinal in self.ordinals)
        _launch(out, kernel, [place for _, place in walk.given.in_frame(out)])
        ffi.register(name, "CUDA", out)
        return resident


def _load(assembly: str) -> int:
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuLibraryLoadData", ctypes.byref(library), assembly.encode(), *(None, None, 0) * 2)
    _call("cuLibraryGetKernel", ctypes.byref(kernel), library, b"walk")
    return kernel.value or 0


def _resident_warps(kernel: int, ordinal: int) -> int:
    def ask(function: str, *arguments: Any) -> int:
        _call(function, ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    device = ask("cuDeviceGet", ordinal)
    used = ask("cuKernelGetAttribute", _KERNEL_REGISTERS, ctypes.c_void_p(kernel), device)
    processors, threads, registers = (ask("cuDeviceGetAttribute", x, device) for x in _CARD_SIZES)
    threads = min(threads, registers // (-(-used // 8) * 8))  # They are handed out in eights.
    return processors * (threads // (WARPS_IN_A_BLOCK * LANES)) * WARPS_IN_A_BLOCK


def _launch(out: Writer, kernel: int, places: list[str]) -> None:
    """Start a warp for each chain and walker, on XLA's stream."""

    def pointer(address: int | None) -> str:
        return f"inttoptr (i64 {address} to ptr)"

    parameters = out.variable(f"[{len(places)} x ptr]")
    for index, place in enumerate(places):
        out.store("ptr", place, out.address(parameters, "ptr", index))
    chains, walkers = (out.load("i64", place) for place in places[:2])
    warps = out.multiply_add(chains, walkers, WARPS_IN_A_BLOCK - 1)
    blocks = out.let(f"trunc i64 {out.let(f'udiv i64 {warps}, {WARPS_IN_A_BLOCK}')} to i32")
    sizes = ", ".join(f"i32 {x}" for x in (blocks, 1, 1, WARPS_IN_A_BLOCK * LANES, 1, 1, 0))
    launch = pointer(ctypes.cast(_driver().cuLaunchKernel, ctypes.c_void_p).value)
    status = out.let(
        f"call i32 {launch}(ptr {pointer(kernel)}, {sizes}, ptr {ffi.stream(out)}, "
        f"ptr {parameters}, ptr null)"
    )
    with out.when(out.let(f"icmp ne i32 {status}, 0")):
        ffi.fail(out, pointer(ctypes.addressof(_LAUNCH_FAILED)))

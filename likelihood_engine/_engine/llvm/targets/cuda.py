"""The loop on an NVIDIA GPU: LLVM writes PTX, and the card's driver compiles and launches it."""

import contextlib
import ctypes
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

from ..ir import ADDRESS, I32, I64, Builder, Pointer, Type, select
from ..loops.strip_loop import StripLoop
from . import ffi
from .warp import LANES, WARPS_IN_A_BLOCK, Warp, number_in_launch

_OLDEST_CAPABILITY = 70
"""The first with an instruction that finds the lanes which hold the same value."""
_NEWEST_TARGET = 80
"""The driver compiles code for an older card to suit a newer one."""
_MOST_REGISTERS = {4: 96, 8: 168}
"""By a float's bytes. A long model then spills a little, but more warps run at once."""
_LONG_MODEL = 200
"""A shorter one gets no limit, which the driver would take as leave to use that many."""
_KERNEL_STACK, _KERNEL_REGISTERS, _STACK_LIMIT = 3, 4, 0
"""The driver's codes for two attributes of a kernel, and for one limit of a context."""
_CARD_SIZES = 16, 39, 82
"""Its codes for a card's processors, and for the threads and the registers of each."""
_ERROR_LOG, _ERROR_LOG_SIZE, _LONGEST_LOG = 5, 6, 2**13
"""Its codes for two options of its compiler, and the bytes that we give that for its errors."""
_UNKNOWN_ERROR = 999
"""The highest of its statuses."""

_KERNELS: dict[str, int] = {}
"""The driver's handle of each loop, by the name that XLA knows it by. One serves every card."""
_LOGS: dict[str, Any] = {}
"""Where the driver writes why a loop does not compile. It compiles whenever a card first needs
the loop, so the buffer has to stay."""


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
        raise RuntimeError(_failure(function, status))


def _failure(function: str, status: int) -> str:
    _driver().cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
    known = f" ({name.value.decode()})" if name.value else ""
    return f"the CUDA driver's {function} failed with error {status}{known}"


@functools.cache
def _launch_failures() -> Any:
    """A message for each status, since the code that launches a loop cannot call Python."""
    statuses = range(_UNKNOWN_ERROR + 1)
    messages = [f"likelihood-engine: {_failure('cuLaunchKernel', x)}".encode() for x in statuses]
    return (ctypes.c_char_p * len(messages))(*messages)


@dataclasses.dataclass(frozen=True)
class Cuda:
    capability: int
    """The lowest among the cards, such as 90 for 9.0, or zero if they are not NVIDIA's."""
    ordinals: tuple[int, ...] = dataclasses.field(repr=False)
    """They stay out of a loop's name, so that all processes of a job compile the same program, and
    a program that was cached for one card serves another."""
    simd = Warp
    needs_verifying = True
    """The driver compiles the loop once more, with a compiler that no test of ours has seen."""
    joins_workers = False

    @property
    def is_supported(self) -> bool:
        return self.capability >= _OLDEST_CAPABILITY

    def fallback_reason(self) -> str | None:
        return ffi.fallback_reason() if _driver() else "no driver for CUDA 12 or later was found"

    def least_strips(self, loop: StripLoop) -> int:
        return 1

    def write(self, loop: StripLoop) -> str:
        out, given = loop.out, loop.given
        warp = number_in_launch(out)
        # Neighbouring warps take the same strips for different chains, and share them in the cache.
        worker, chain = warp // given.chains, warp % given.chains
        with out.when(worker < given.workers):
            loop.start(chain, worker)
            loop.advance(chain, worker, *loop.strips_of(worker))
        return out.text(f"ptx_kernel void @strip_loop({given.signature}) convergent")

    def assembly(self, loop: StripLoop, text: str) -> str:
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = _NEWEST_TARGET if self.capability >= _NEWEST_TARGET else _OLDEST_CAPABILITY
        machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
            cpu=f"sm_{target}", features="+ptx70", opt=3, codemodel="default"
        )
        ptx = machine.emit_assembly(ffi.optimised(text, machine))
        # The driver may fuse any product and sum that name no rounding, and it does not see the
        # fences that keep LLVM from doing so. LLVM has by now fused all that may be.
        ptx = re.sub(r"\b(mul|add|sub)\.(f32|f64)\b", r"\1.rn.\2", ptx)
        if loop.model.loop_elements <= _LONG_MODEL:
            return ptx
        # LLVM 20 ignores the attribute that asks for this directive.
        limit = f".maxnreg {_MOST_REGISTERS[loop.dtype.itemsize]}"
        return re.sub(r"\.entry strip_loop\([^)]*\)", rf"\g<0>\n{limit}", ptx)

    def register(self, name: str, loop: StripLoop, text: str) -> ffi.Registered:
        log = _LOGS.setdefault(name, ctypes.create_string_buffer(_LONGEST_LOG))
        try:
            if name not in _KERNELS:
                kernel, out = _load(self.assembly(loop, text), log), ffi.handler(ffi.REPLAYABLE)
                _launch(out, kernel, ffi.places_of(loop.given, out))
                ffi.register(name, "CUDA", out)
                _KERNELS[name] = kernel
            # This makes the driver compile now, while the portable kernel can still step in.
            return ffi.Registered(min(_make_ready(_KERNELS[name], x) for x in self.ordinals))
        except RuntimeError as error:
            if said := " ".join(log.value.decode(errors="replace").split()):
                raise RuntimeError(f"{error}, and its compiler says: {said}") from error
            raise


def _load(assembly: str, log: Any) -> int:
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    options = (ctypes.c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE)
    values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
    # The driver writes the length of its log back into the values, so they live as long as it does.
    log.options = options, values
    for_the_compiler, for_the_library = (options, values, len(options)), (None, None, 0)
    code = assembly.encode()
    _call("cuLibraryLoadData", ctypes.byref(library), code, *for_the_compiler, *for_the_library)
    _call("cuLibraryGetKernel", ctypes.byref(kernel), library, b"strip_loop")
    return kernel.value or 0


def _ask(function: str, *arguments: Any, kind: Any = ctypes.c_int) -> int:
    _call(function, ctypes.byref(answer := kind()), *arguments)
    return answer.value


@contextlib.contextmanager
def _context_of(device: int) -> Iterator[None]:
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _make_ready(kernel: int, ordinal: int) -> int:
    """Load a kernel onto a card with room for its stack. Returns how many warps run at once.

    The driver would otherwise do both at the first launch. It waits for the whole card to do so,
    which can deadlock with a collective.
    """
    device, handle = _ask("cuDeviceGet", ordinal), ctypes.c_void_p(kernel)
    with _context_of(device):
        _call("cuKernelGetFunction", ctypes.byref(ctypes.c_void_p()), handle)
        stack = _ask("cuKernelGetAttribute", _KERNEL_STACK, handle, device)
        if stack > _ask("cuCtxGetLimit", _STACK_LIMIT, kind=ctypes.c_size_t):
            _call("cuCtxSetLimit", _STACK_LIMIT, ctypes.c_size_t(stack))
    used = _ask("cuKernelGetAttribute", _KERNEL_REGISTERS, handle, device)
    processors, threads, registers = (_ask("cuDeviceGetAttribute", x, device) for x in _CARD_SIZES)
    threads = min(threads, registers // (-(-used // 8) * 8))  # They are handed out in eights.
    return processors * (threads // (WARPS_IN_A_BLOCK * LANES)) * WARPS_IN_A_BLOCK


def _launch(out: Builder, kernel: int, places: list[Pointer]) -> None:
    """Start a warp for each chain and worker, on XLA's stream."""
    parameters = out.variable(Type(ADDRESS), len(places))
    for index, place in enumerate(places):
        (parameters + index).store(place.address)
    warps = places[0].load() * places[1].load()
    blocks = ((warps + (WARPS_IN_A_BLOCK - 1)) // WARPS_IN_A_BLOCK).astype(I32)
    # The grid's other two sides, the block's three, and the bytes of shared memory.
    sizes = [out.constant(size, I32) for size in (1, 1, WARPS_IN_A_BLOCK * LANES, 1, 1, 0)]
    address = ctypes.cast(_driver().cuLaunchKernel, ctypes.c_void_p).value
    launch, function, no_extras = (out.constant(x, ADDRESS) for x in (address, kernel, 0))
    operands = function, blocks, *sizes, ffi.stream(out), parameters.address, no_extras
    status = out.call(Type(I32), launch, *operands)
    with out.when(status.ne(0)):
        table = out.constant(ctypes.addressof(_launch_failures()), ADDRESS)
        known = select((status > 0) & (status < _UNKNOWN_ERROR), status, _UNKNOWN_ERROR)
        ffi.fail(out, (Pointer(table, Type(ADDRESS)) + known.astype(I64)).load())

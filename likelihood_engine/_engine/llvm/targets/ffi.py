"""A function in LLVM's text, compiled in memory and offered to XLA as a foreign call.

The structures are those of XLA's C interface, ``xla/ffi/api/c_api.h``, which jaxlib ships.
"""

import ctypes
import functools
import importlib
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from ..ir import ADDRESS, I32, I64, Builder, Pointer, Type, Value
from ..loops.operands import Operands

# The leading fields of each structure, after the size that they all begin with.
_LIST = "ptr extension_start, i64 size, ptr types"
_FIELDS = {
    "Args": f"{_LIST}, ptr args",
    "Rets": f"{_LIST}, ptr rets",
    "CallFrame": "ptr extension_start, ptr api, ptr ctx, i32 stage, %Args args, %Rets rets",
    "Buffer": "ptr extension_start, i32 dtype, ptr data, i64 rank, ptr dims",
    "Api_Version": "ptr extension_start, i32 major_version, i32 minor_version",
    "Metadata": "%Api_Version api_version, i32 traits",
    "Api": "ptr extension_start, %Api_Version api_version, ptr internal_api, ptr Error_Create, "
    "ptr Error_Get, ptr Error_Destroy, ptr Handler_Register, ptr Stream_Get, ptr Type_Register, "
    "ptr Context_Get, ptr State_Set, ptr State_Get, ptr DeviceMemory_Allocate, "
    "ptr DeviceMemory_Free, ptr ThreadPool_Schedule",
    "Stream_Get_Args": "ptr extension_start, ptr ctx, ptr stream",
    "ThreadPool_Schedule_Args": "ptr extension_start, ptr ctx, ptr task, ptr data",
    "Error_Destroy_Args": "ptr extension_start, ptr error",
    "Error_Create_Args": "ptr extension_start, ptr message, i32 errc",
}
_LAYOUTS = {
    name: [tuple(field.split()) for field in f"i64 struct_size, {fields}".split(", ")]
    for name, fields in _FIELDS.items()
}
_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
REPLAYABLE = 1
"""The trait of a handler that XLA may record in a CUDA graph."""

# Calls of the C library, such as memset, then have their addresses in the module's one block of
# memory. The stubs that LLVM would make otherwise have no room there.
_CALLS_THROUGH_A_TABLE = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'

# XLA cannot forget a target, so its code must stay in memory.
_ENGINES: dict[str, Any] = {}


@functools.cache
def _header() -> str:
    path = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    return re.sub(r"//.*", "", path.read_text()) if path.exists() else ""


def _version() -> list[int]:
    return list(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", _header())))


def _declared_as_written(name: str) -> bool:
    body = re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", _header(), re.DOTALL)
    declared = re.findall(r"(\w+)\)?;", body[1]) if body else []
    written = [field for _, field in _LAYOUTS[name]]
    return len(declared) >= len(written) and all(x in y for x, y in zip(written, declared))


def fallback_reason() -> str | None:
    """Why no loop can be compiled here, if none can."""
    try:
        importlib.import_module("llvmlite.binding")
    except Exception as error:  # A broken install raises OSError, or whatever its loader does.
        return f"llvmlite cannot be imported: {error}"
    if _version()[:1] != [0] or not all(map(_declared_as_written, _LAYOUTS)):
        return "this jaxlib has another foreign-function interface"
    return None


def _field(structure: str, start: Value, name: str) -> Pointer:
    kinds, names = zip(*_LAYOUTS[structure])
    index = names.index(name)
    place = f"getelementptr %{structure}, {start.typed}, i32 0, i32 {index}"
    dtype: Any = {"i32": I32, "i64": I64}.get(kinds[index], ADDRESS)
    return Pointer(start.out.let(Type(ADDRESS), place), Type(dtype))


def _of_frame(out: Builder, name: str) -> Pointer:
    return _field("CallFrame", Value(out, Type(ADDRESS), "%frame"), name)


def _buffer(out: Builder, side: str, index: int) -> Value:
    buffers = _field(side.title(), _of_frame(out, side).address, side).load()
    return (Pointer(buffers, Type(ADDRESS)) + index).load()


def _data(out: Builder, side: str, index: int) -> Pointer:
    """Where XLA keeps the address of one of the "args" or "rets"."""
    return _field("Buffer", _buffer(out, side, index), "data")


def _length(out: Builder, side: str, index: int, axis: int) -> Pointer:
    """Where XLA keeps the length of one of its axes."""
    return Pointer(_field("Buffer", _buffer(out, side, index), "dims").load(), Type(I64)) + axis


def places_of(given: Operands, out: Builder) -> list[Pointer]:
    """Where XLA keeps the value of each of the loop's parameters."""
    axes = [("rets", 0, 0), ("rets", 0, 1), ("args", 1, 0), ("rets", 1, 2)]
    buffers = [("rets", 0), ("rets", 1), *(("args", i) for i in range(3 + len(given.stored)))]
    return [_length(out, *axis) for axis in axes] + [_data(out, *x) for x in buffers]


def _ask_xla(out: Builder, function: str, **values: Any) -> tuple[Value, Value]:
    """Call one of XLA's functions. Returns its error and its arguments."""
    structure = f"{function}_Args"
    arguments = out.variable(Type(I64), len(_LAYOUTS[structure])).address
    values |= {"struct_size": 8 * len(_LAYOUTS[structure])}
    for _, name in _LAYOUTS[structure]:
        _field(structure, arguments, name).store(values.get(name, 0))
    callee = _field("Api", _of_frame(out, "api").load(), function).load()
    return out.call(Type(ADDRESS), callee, arguments), arguments


def stream(out: Builder) -> Value:
    """The CUDA stream on which XLA wants the call to run."""
    error, answer = _ask_xla(out, "Stream_Get", ctx=_of_frame(out, "ctx").load())
    with out.when(error.ne(0)):
        out.leave(error)
    return _field("Stream_Get_Args", answer, "stream").load()


def schedule(out: Builder, task: Value, data: Value) -> Value:
    """Ask XLA's pool of threads to call ``task(data)``. Returns whether there is such a pool."""
    context = _of_frame(out, "ctx").load()
    error, _ = _ask_xla(out, "ThreadPool_Schedule", ctx=context, task=task, data=data)
    with out.when(error.ne(0)):
        _ask_xla(out, "Error_Destroy", error=error)
    return error.eq(0)


def fail(out: Builder, message: Value) -> None:
    out.leave(_ask_xla(out, "Error_Create", message=message, errc=_INTERNAL_ERROR)[0])


def handler(traits: int = 0) -> Builder:
    """The start of the function that XLA calls, which answers its question about the version."""
    out = Builder()
    extension = Pointer(_of_frame(out, "extension_start").load(), Type(ADDRESS))
    # An extension is its size, its kind, the next extension and its content.
    with (
        out.when(extension.address.ne(0)),
        out.when((extension + 1).to(I32).load().eq(_METADATA_EXTENSION)),
    ):
        metadata = (extension + 3).load()
        version = _field("Metadata", metadata, "api_version").address
        for name, number in zip(["major_version", "minor_version"], _version()):
            _field("Api_Version", version, name).store(number)
        _field("Metadata", metadata, "traits").store(traits)
        out.leave(out.constant(0, ADDRESS))
    return out


def parsed(text: str) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.verify()
    return module


def optimised(text: str, machine: Any) -> Any:
    import llvmlite.binding as llvm

    module = parsed(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return module


def compile_for_host(text: str) -> Any:
    """An engine that holds the module as code for this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    # By default code may lie anywhere, and x86 then spends an instruction and a register on the
    # address of each constant. With all sections in one block, which use_lmm asks for, it need not.
    is_near = target.triple.startswith("x86_64") and "linux" in target.triple
    machine = target.create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        jit=True,
        **({"codemodel": "small", "reloc": "pic"} if is_near else {}),
    )
    module = optimised(f"{text}\n{_CALLS_THROUGH_A_TABLE}", machine)
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=is_near or None)
    engine.finalize_object()
    return engine


class Registered(NamedTuple):
    at_once: int
    """How many workers a device runs side by side."""
    start_compiling: Callable[[], None] = lambda: None
    """To be called once it is known that the loop will run."""


def register(name: str, platform: str, entry: Builder, callees: Iterable[str] = ()) -> None:
    """Compile a ``handler`` and the functions that it calls, and give XLA its address."""
    types = [
        f"%{structure} = type {{{', '.join(kind for kind, _ in fields)}}}"
        for structure, fields in _LAYOUTS.items()
    ]
    handler = entry.text("ptr @handler(ptr %frame)", "ptr null")
    engine = compile_for_host("\n".join([*types, *callees, handler]))
    address = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform=platform)
    _ENGINES[name] = engine

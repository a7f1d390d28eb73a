"""A function in LLVM's text, compiled in memory and offered to XLA as a foreign call.

The structures are those of XLA's C interface, ``xla/ffi/api/c_api.h``, which jaxlib ships.
"""

import ctypes
import functools
import importlib.util
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import jax

from .ir import Writer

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
    "ptr Error_Get, ptr Error_Destroy, ptr Handler_Register, ptr Stream_Get",
    "Stream_Get_Args": "ptr extension_start, ptr ctx, ptr stream",
    "Error_Create_Args": "ptr extension_start, ptr message, i32 errc",
}
_LAYOUTS = {
    name: [tuple(field.split()) for field in f"i64 struct_size, {fields}".split(", ")]
    for name, fields in _FIELDS.items()
}
_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
REPLAYABLE = 1
"""The trait of a handler that XLA may record in a CUDA graph."""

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


@functools.cache
def obstacle() -> str | None:
    if importlib.util.find_spec("llvmlite") is None:
        return "llvmlite is not installed"
    if _version()[:1] != [0] or not all(map(_declared_as_written, _LAYOUTS)):
        return "this jaxlib has another foreign-function interface"
    return None


def field(out: Writer, structure: str, pointer: str, name: str) -> str:
    index = [field for _, field in _LAYOUTS[structure]].index(name)
    return out.let(f"getelementptr %{structure}, ptr {pointer}, i32 0, i32 {index}")


def _from_frame(out: Writer, name: str) -> str:
    return out.load("ptr", field(out, "CallFrame", "%frame", name))


def _buffer(out: Writer, side: str, index: int) -> str:
    buffers = field(out, side.title(), field(out, "CallFrame", "%frame", side), side)
    return out.load("ptr", out.address(out.load("ptr", buffers), "ptr", index))


def data(out: Writer, side: str, index: int) -> str:
    """Where XLA keeps the address of one of the "args" or "rets"."""
    return field(out, "Buffer", _buffer(out, side, index), "data")


def length(out: Writer, side: str, index: int, axis: int) -> str:
    """Where XLA keeps the length of one of its axes."""
    lengths = out.load("ptr", field(out, "Buffer", _buffer(out, side, index), "dims"))
    return out.address(lengths, "i64", axis)


def _ask_xla(out: Writer, function: str, **values: str) -> tuple[str, str]:
    """Call one of XLA's functions. Returns its error and its arguments."""
    structure = f"{function}_Args"
    arguments = out.variable(f"%{structure}")
    values |= {"struct_size": str(8 * len(_LAYOUTS[structure])), "extension_start": "null"}
    for kind, name in _LAYOUTS[structure]:
        out.store(kind, values.get(name, "null"), field(out, structure, arguments, name))
    callee = out.load("ptr", field(out, "Api", _from_frame(out, "api"), function))
    return out.let(f"call ptr {callee}(ptr {arguments})"), arguments


def stream(out: Writer) -> str:
    error, answer = _ask_xla(out, "Stream_Get", ctx=_from_frame(out, "ctx"))
    with out.when(out.let(f"icmp ne ptr {error}, null")):
        out.leave(f"ptr {error}")
    return out.load("ptr", field(out, "Stream_Get_Args", answer, "stream"))


def fail(out: Writer, message: str) -> None:
    error, _ = _ask_xla(out, "Error_Create", message=message, errc=str(_INTERNAL_ERROR))
    out.leave(f"ptr {error}")


def handler(traits: int = 0) -> Writer:
    """The start of the function that XLA calls, which answers its question about the version."""
    out = Writer(1)
    extension = _from_frame(out, "extension_start")
    with out.when(out.let(f"icmp ne ptr {extension}, null")):
        # An extension is its size, its kind, the next extension and its content.
        kind = out.load("i32", out.address(extension, "i64", 1))
        with out.when(out.let(f"icmp eq i32 {kind}, {_METADATA_EXTENSION}")):
            metadata = out.load("ptr", out.address(extension, "i64", 3))
            version = field(out, "Metadata", metadata, "api_version")
            for name, number in zip(["major_version", "minor_version"], _version()):
                out.store("i32", str(number), field(out, "Api_Version", version, name))
            out.store("i32", str(traits), field(out, "Metadata", metadata, "traits"))
            out.leave("ptr null")
    return out


def optimised(text: str, machine: Any) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return module


def register(name: str, platform: str, entry: Writer, callees: Iterable[str] = ()) -> None:
    """Compile a ``handler``, and the functions that it calls, for this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    types = [
        f"%{structure} = type {{{', '.join(kind for kind, _ in fields)}}}"
        for structure, fields in _LAYOUTS.items()
    ]
    text = "\n".join([*types, *callees, entry.function("ptr @handler(ptr %frame)", "ptr null")])
    engine = llvm.create_mcjit_compiler(optimised(text, machine), machine)
    engine.finalize_object()
    address = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform=platform)
    _ENGINES[name] = engine

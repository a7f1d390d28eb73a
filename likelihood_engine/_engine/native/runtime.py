"""A function in LLVM's text, compiled in memory and offered to XLA as a foreign call.

The structures are those of XLA's stable C interface, ``xla/ffi/api/c_api.h``, which jaxlib ships.
"""

import ctypes
import functools
import hashlib
import importlib.util
import pathlib
import re
from typing import Any

import jax

from .ir import Writer

_STRUCTURES = """
%List = type { i64, ptr, i64, ptr, ptr }
%CallFrame = type { i64, ptr, ptr, ptr, i32, %List, %List }
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }
%Extension = type { i64, i32, ptr, ptr }
%Metadata = type { i64, i64, ptr, i32, i32, i32 }
"""
_METADATA_EXTENSION = 1

# XLA cannot forget a target, so its code must stay in memory.
_ENGINES: dict[str, Any] = {}


@functools.cache
def _interface_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text() if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def available() -> bool:
    """Whether LLVM is installed, and XLA's interface has the layout that is written here."""
    return _interface_version()[:1] == (0,) and importlib.util.find_spec("llvmlite") is not None


def _field(out: Writer, structure: str, pointer: str, *path: int) -> str:
    steps = ", ".join(f"i32 {step}" for step in path)
    return out.let(f"getelementptr %{structure}, ptr {pointer}, i32 0, {steps}")


def _buffer(out: Writer, side: int, index: int) -> str:
    buffers = out.load("ptr", _field(out, "CallFrame", "%frame", side, 4))
    return out.load("ptr", out.address(buffers, "ptr", index))


def arguments(out: Writer, count: int) -> list[str]:
    """The addresses of the arguments' data."""
    return [out.load("ptr", _field(out, "Buffer", _buffer(out, 5, i), 3)) for i in range(count)]


def result(out: Writer) -> tuple[str, str, str]:
    """The address of the only result's data, and the lengths of its first two axes."""
    buffer = _buffer(out, 6, 0)
    data, shape = (out.load("ptr", _field(out, "Buffer", buffer, index)) for index in (3, 5))
    return data, out.load("i64", shape), out.load("i64", out.address(shape, "i64", 1))


def handler(body: Writer) -> str:
    """A module whose function runs ``body``, unless XLA only asks for its version."""
    out = Writer(1)
    extension = out.load("ptr", _field(out, "CallFrame", "%frame", 1))
    with out.when(out.let(f"icmp ne ptr {extension}, null")):
        kind = out.load("i32", _field(out, "Extension", extension, 1))
        with out.when(out.let(f"icmp eq i32 {kind}, {_METADATA_EXTENSION}")):
            metadata = out.load("ptr", _field(out, "Extension", extension, 3))
            for index, number in enumerate([*_interface_version(), 0], start=3):
                out.store("i32", str(number), _field(out, "Metadata", metadata, index))
            out.do("ret ptr null\nanswered:")
    lines = [_STRUCTURES, *body.declarations]
    lines += [
        "define internal void @body(ptr %frame) {",
        *body.allocations,
        *body.lines,
        "ret void\n}",
    ]
    lines += ["define ptr @handler(ptr %frame) {", *out.lines, "call void @body(ptr %frame)"]
    return "\n".join([*lines, "ret ptr null\n}"])


def register(text: str) -> str:
    """Compile a module for this processor, and return the name of its target."""
    name = "likelihood_engine_" + hashlib.sha256(text.encode()).hexdigest()[:24]
    if name not in _ENGINES:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        passes.getModulePassManager().run(module, passes)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        address = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address("handler"))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
        _ENGINES[name] = engine
    return name

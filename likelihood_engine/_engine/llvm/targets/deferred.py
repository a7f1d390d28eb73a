"""A function that is compiled only if it is needed, and then while XLA compiles the rest.

A sampler may never ask for the gradient, or never for the value alone. And LLVM takes about as
long over a loop as XLA takes over the program around it, so the two are best done side by side.
"""

import concurrent.futures
import ctypes
import threading
from typing import Any

from ..ir import ADDRESS, Builder, Type, Value
from . import ffi

_COMPILER = concurrent.futures.ThreadPoolExecutor(1, "likelihood-engine-llvm")
_FAILED = ctypes.create_string_buffer(
    b'likelihood-engine could not compile its loop. Build the likelihood with kernel="portable".'
)


class Deferred:
    """It must be kept for as long as any code that has asked for its ``address``."""

    def __init__(self, text: str, name: str) -> None:
        # A fault in the text shows now, while the portable kernel can still step in.
        ffi.parsed(text)
        self._text, self._name, self._lock = text, name, threading.Lock()
        self._engine: Any = None
        self._address = ctypes.c_void_p()
        self._callback = ctypes.CFUNCTYPE(None)(self._compile)

    def start(self) -> None:
        if not self._address:
            _COMPILER.submit(self._compile)

    def _compile(self) -> None:
        with self._lock:
            if not self._address:
                self._engine, self._text = ffi.compile_for_host(self._text), ""
                self._address.value = self._engine.get_function_address(self._name)

    def address(self, out: Builder) -> Value:
        """In a handler, the function's address. The first call may have to wait for it."""
        place = out.constant(ctypes.addressof(self._address), ADDRESS)

        def load() -> Value:
            return out.let(Type(ADDRESS), f"load atomic ptr, {place.typed} acquire, align 8")

        with out.when(load().eq(0), rare=True):
            out.call(
                None, out.constant(ctypes.cast(self._callback, ctypes.c_void_p).value, ADDRESS)
            )
            with out.when(load().eq(0)):
                ffi.fail(out, out.constant(ctypes.addressof(_FAILED), ADDRESS))
        return load()

"""Compilation with numba: `kernel` for entry points, `inline` for their callees, and the key of the disk cache."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import cgutils, event
from numba.extending import intrinsic, register_jitable

_JIT_DISABLED = numba.config.DISABLE_JIT  # type: ignore[attr-defined]


def _hash_sources(directory: Path) -> str:
    """Return a short hex digest of the contents of every Python file in `directory` and its subdirectories."""
    sources = b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


_SOURCE_HASH = _hash_sources(Path(__file__).parent)  # part of every kernel's cache key


class _CompilationLogger(event.Listener):
    """Logs one message when the first kernel starts to compile, so that a first run does not appear to hang."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        """Log the message if `compile_event` is the first compilation of a function in this package."""
        if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith("pagecast.models"):
            self.has_logged = True
            logging.getLogger(__name__).info("Compiling the models. This is done once, and then kept.")

    def on_end(self, compile_event: Any) -> None:
        """Ignore the end of a compilation. numba's listener interface requires this method."""


event.register("numba:compile", _CompilationLogger())  # type: ignore[no-untyped-call]


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, may allocate, and is cached on disk.

    numba invalidates its cache only when the kernel's own file changes, so it would run stale callees from other files.
    The hash of all sources in this package is therefore appended to the name under which the kernel is cached,
    which mutates `function.__qualname__`.
    """
    function.__qualname__ += f"_{_SOURCE_HASH}"
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inline[Function: Callable[..., Any]](function: Function, fastmath: set[str] | bool = False) -> Function:
    """Compile a function for inlining into kernels. A call from Python runs it uncompiled.

    Args:
        function: Must not allocate or return arrays: it is compiled without reference counting.
        fastmath: LLVM fast-math flags. Never pass True, which compiles NaN checks away.
    """
    # `_nrt` is a private numba option. With reference counting on, a bucket's update takes about three times as long.
    decorator = register_jitable(_nrt=False, forceinline=True, error_model="numpy", fastmath=fastmath)
    return decorator(function)


def _define_prefetch(_typing_context: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """Return the numba signature and code generator of `prefetch`, given the numba types of its arguments."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        """Emit a call to `llvm.prefetch` on the address of `array[index]`."""
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        ir = cgutils.ir  # type: ignore[attr-defined]
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")  # type: ignore[no-untyped-call]
        builder.call(hint, [address, *map(cgutils.int32_t, (1, 3, 1))])  # for writing, high locality, data cache

    return numba.void(array, numba.intp), generate_code


# prefetch(array, index) loads an element into the CPU cache. Rows are too far apart for the hardware prefetcher.
prefetch: Any = (lambda *_: None) if _JIT_DISABLED else intrinsic(_define_prefetch)

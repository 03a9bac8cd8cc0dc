"""Lets a kernel or a C library call compiled code of which it knows only an address."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from replay_tf.core.jit.decorators import Kernel, address_kernel


class Callbacks:
    """The functions of one Numba signature, for kernels or, with `is_for_c`, for a C library."""

    def __init__(self, signature: Any, is_for_c: bool = False) -> None:
        self._signature = signature
        self._is_for_c = is_for_c
        self._addresses: dict[Kernel, tuple[int, Any]] = {}  # With the code, to keep it alive.

    def address_of(self, function: Kernel | None) -> int:
        """Compiles a kernel or a plain function at its first use. None gives 0."""
        if function and function not in self._addresses:
            is_kernel = isinstance(function, Dispatcher)
            compiled: Any = function if is_kernel else address_kernel(function, self._is_for_c)
            compiled.compile(self._signature)
            code = compiled.overloads[self._signature.args]
            names = code.fndesc
            name = names.llvm_cfunc_wrapper_name if self._is_for_c else names.llvm_func_name
            self._addresses.setdefault(function, (code.library.get_pointer_to_function(name), code))
        return self._addresses[function][0] if function else 0

    def caller(self, on_error: int | None = None) -> Kernel:
        """For kernels: `call(address, (argument, ...))`.

        Only a failed bounds check raises. Where the caller has locks to free or no Python above it,
        `on_error` is what the call gives in place of that exception.
        """
        returned, taken = self._signature.return_type, self._signature.args

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            convention, arguments = context.call_conv, cgutils.unpack_tuple(builder, values[1])
            kind = convention.get_function_type(returned, taken)
            function = builder.inttoptr(values[0], kind.as_pointer())
            status, result = convention.call_function(builder, function, returned, taken, arguments)
            if on_error is not None:
                return builder.select(status.is_error, result.type(on_error), result)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        @intrinsic
        def call(_: Any, address: Any, arguments: Any) -> Any:
            return returned(types.int64, types.BaseTuple.from_types(taken)), emit

        return call

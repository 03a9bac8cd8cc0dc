"""Lets a kernel call a view's or a codec's own compiled code, of which it knows only an address."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_tf.core.kernels.jit import Kernel, kernel


class Callbacks:
    """The functions of one Numba signature."""

    def __init__(self, signature: Any) -> None:
        self._signature = signature
        self._addresses: dict[Kernel, tuple[int, Any]] = {}  # With the code, to keep it alive.

    def address_of(self, function: Kernel | None) -> int:
        """Compiles a plain function at its first use. None gives 0."""
        if function and function not in self._addresses:
            compiled: Any = kernel(function)
            compiled.compile(self._signature)
            code = compiled.overloads[self._signature.args]
            address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
            self._addresses.setdefault(function, (address, code))
        return self._addresses[function][0] if function else 0

    def caller(self) -> Kernel:
        """For kernels: `call(address, (argument, ...))`."""
        returned, taken = self._signature.return_type, self._signature.args

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            convention, arguments = context.call_conv, cgutils.unpack_tuple(builder, values[1])
            kind = convention.get_function_type(returned, taken)
            function = builder.inttoptr(values[0], kind.as_pointer())
            status, result = convention.call_function(builder, function, returned, taken, arguments)
            with cgutils.if_unlikely(builder, status.is_error):  # A failed bounds check.
                convention.return_status_propagate(builder, status)
            return result

        @intrinsic
        def call(_: Any, address: Any, arguments: Any) -> Any:
            return returned(types.int64, types.BaseTuple.from_types(taken)), emit

        return call

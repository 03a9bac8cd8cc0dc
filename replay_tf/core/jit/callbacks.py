"""Lets a kernel or a C library call compiled code of which it knows only an address."""

from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from replay_tf.core.jit.decorators import Kernel, address_kernel
from replay_tf.core.jit.intrinsics import Emitter, Int, intrinsic
from replay_tf.core.jit.ir_values import Value


class Callbacks:
    """The functions of one Numba signature that are called by their addresses.

    Their callers are kernels or, with `is_for_c`, a C library.
    """

    def __init__(self, signature: Signature, is_for_c: bool = False) -> None:
        self._signature = signature
        self._is_for_c = is_for_c
        # Each address is kept with its code, which would otherwise be freed.
        self._compiled: dict[Kernel, tuple[int, CompileResult]] = {}

    def address_of(self, function: Kernel | None) -> int:
        """Returns the address of a kernel or a plain function, compiling it if need be.

        The address of None is 0.
        """
        if function is None:
            return 0
        if function not in self._compiled:
            self._compiled.setdefault(function, self._compile(function))  # The first thread wins.
        return self._compiled[function][0]

    def _compile(self, function: Kernel) -> tuple[int, CompileResult]:
        is_kernel = isinstance(function, Dispatcher)
        dispatcher: Any = function if is_kernel else address_kernel(function, self._is_for_c)
        dispatcher.compile(self._signature)
        result = dispatcher.overloads[self._signature.args]
        names = result.fndesc
        name = names.llvm_cfunc_wrapper_name if self._is_for_c else names.llvm_func_name
        return result.library.get_pointer_to_function(name), result

    def caller(self, on_error: int | None = None) -> Kernel:
        """Returns `call(address, (argument, ...))`, by which a kernel calls one of the functions.

        Args:
            on_error: What the call returns if the function raises, as a failed bounds check does.
                It is for callers that have locks to free, or no Python above them. By default the
                exception is passed on.
        """
        return_type, argument_types = self._signature.return_type, self._signature.args
        tuple_type = types.BaseTuple.from_types(argument_types)

        @intrinsic(returns=return_type)
        def call(code: Emitter, address: Int, arguments: Annotated[Value, tuple_type]) -> Value:
            builder, convention = code.builder, code.context.call_conv
            function_type = convention.get_function_type(return_type, argument_types)
            function = builder.inttoptr(address.raw, function_type.as_pointer())
            raws = [argument.raw for argument in arguments.fields()]
            status, result = convention.call_function(
                builder, function, return_type, argument_types, raws
            )
            if on_error is not None:
                return code.value(builder.select(status.is_error, result.type(on_error), result))
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return code.value(result)

        return call

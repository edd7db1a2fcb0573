"""Computes a launch's values in Triton's interpreter, and leaves the compiler usable afterwards."""

import contextlib
from unittest import mock

import torch


def interpret(kernel, grid, arguments):
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
    from triton.runtime.jit import JITFunction

    def call(self, *args, **kwargs):  # tl.cdiv and tl.zeros are themselves @triton.jit
        return InterpretedFunction(self.fn)(*args, **kwargs)

    def atomic(self, operation, pointer, value, mask, *rest, original=InterpreterBuilder.create_atomic_rmw):
        if value.data.dtype != "float16" or operation.name != "FADD":
            return original(self, operation, pointer, value, mask, *rest)
        # Triton 3.1 cannot interpret fp16 atomics. Programs run one at a time, so load-add-store will do.
        old = self.create_masked_load(pointer, mask, None, None, None, False)
        self.create_masked_store(pointer, TensorHandle(old.data + value.data, value.dtype), mask, None, None)
        return old

    with contextlib.ExitStack() as stack:
        for namespace in (tl, tl.core, tl.math, tl.tensor, tl.dtype):  # the interpreter rewrites these in place
            stack.callback(_restore, namespace, dict(vars(namespace)))
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(mock.patch.object(InterpreterBuilder, "create_atomic_rmw", atomic))
        InterpretedFunction(kernel.fn)[grid](
            **{name: getattr(value, "base", value) for name, value in arguments.items()}
        )


def _restore(namespace, before):
    for name, value in list(vars(namespace).items()):
        if name not in before:
            delattr(namespace, name)
        elif value is not before[name]:
            setattr(namespace, name, before[name])

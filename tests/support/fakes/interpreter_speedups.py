"""Spares Triton's interpreter the bookkeeping that takes most of its time. No result changes."""

import math
from dataclasses import replace


def hasten(core, interpreter):
    builder = interpreter.interpreter_builder
    # Every integer operation would be repeated in 64 bits, for an assertion that is switched off.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_scalar_name(interpreter._get_np_dtype)
    _share_block_types(core)
    _defer_shapes(core)
    _skip_idle_broadcasts(interpreter.TritonSemantic)


def _by_scalar_name(function):
    known = {}

    def call(kind):
        if (name := kind.name) not in known:
            known[name] = function(kind)
        return known[name]

    return call


def _share_block_types(core):
    """Each operation makes several, and each of those builds and prints a typed tuple."""
    known, initialise = {}, core.block_type.__init__

    def quickly(self, element, shape):
        sizes = shape.values if isinstance(shape, core.tuple) else shape
        key = element.name, *(getattr(size, "value", size) for size in sizes)
        if key not in known:
            initialise(self, element, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    core.block_type.__init__ = quickly


def _defer_shapes(core):
    """Few tensors are ever asked for their shape."""

    def initialise(self, handle, kind):
        self.handle, self.type, self.dtype = handle, kind, kind.scalar

    def sizes(tensor):
        return tensor.type.shape if tensor.type.is_block() else ()

    core.tensor.__init__ = initialise
    core.tensor.shape = property(lambda self: core.tuple(list(map(core.constexpr, sizes(self)))))
    core.tensor.numel = property(lambda self: core.constexpr(math.prod(sizes(self))))


def _skip_idle_broadcasts(semantic):
    broadcast = semantic.broadcast_impl_value

    def quickly(self, a, b):
        if a.type.is_block() and b.type.is_block() and a.type.shape.values == b.type.shape.values:
            return a, b
        return broadcast(self, a, b)

    semantic.broadcast_impl_value = quickly

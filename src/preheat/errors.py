"""The exceptions that preheat raises, under ONNX Runtime's names.

As in ONNX Runtime, none of those derives from another, so `except Fail` catches only `Fail`.
"""


class Fail(Exception):
    """Something went wrong that no other class describes."""


class InvalidArgument(Exception):
    """An input, output name or option does not fit the model."""


class Misuse(InvalidArgument, RuntimeError):
    """A fault with an `OrtValue` or a binding, for which ONNX Runtime raises `RuntimeError`."""


class NoSuchFile(Exception):
    """The model, or a file that it refers to, cannot be opened."""


class InvalidProtobuf(Exception):
    """The bytes are not an ONNX model."""


class InvalidGraph(Exception):
    """The model parses, but breaks the rules of ONNX."""


class NotImplemented(Exception):  # noqa: A001 - ONNX Runtime's name
    """The model is valid, but uses something that preheat cannot compile."""


class EPFail(Exception):
    """An execution provider cannot start."""


class RuntimeException(Exception):
    """The device failed while running a model."""


ALL: tuple[type[Exception], ...] = (
    Fail,
    InvalidArgument,
    NoSuchFile,
    InvalidProtobuf,
    InvalidGraph,
    NotImplemented,
    EPFail,
    RuntimeException,
)

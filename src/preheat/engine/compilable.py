"""What an engine compiles, and the simplest kind of that: a Python function over the IR."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from preheat.cache import BlobStore, digest, own_digest
from preheat.engine.backends import Backend, Variant
from preheat.engine.weights import PackedWeights
from preheat.plan import Declaration, Interface, PartitionedModel, Plan
from preheat.runtime.buffers import Buffer

if TYPE_CHECKING:
    from preheat.compiler.frontend.lowered import Lowered
    from preheat.compiler.ir import Value


class Compilable(ABC):
    """A name, a key, an interface and `lower`. The rest matters only for a model in a file."""

    def __init__(self, weights: PackedWeights | None = None) -> None:
        self.weights = weights or PackedWeights()

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it."""

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest of all that `lower` depends on, apart from the example."""

    @property
    @abstractmethod
    def interface(self) -> Interface: ...

    @abstractmethod
    def lower(
        self, example: Mapping[str, Buffer] | None, *, may_pin: bool
    ) -> Lowered | PartitionedModel:
        """The variant that serves `example`, or else guessed sizes. It may raise `NeedsExample`.

        Only small inputs of the example are sure to be on the host. With `may_pin`, those that
        steer control flow may be compiled in.
        """

    @property
    def is_large(self) -> bool:
        """Whether its weights are worth a garbage collection before they are packed."""
        return False

    def load_partitioned(
        self,
        partitioned: PartitionedModel,
        backend: Backend,
        destination: BlobStore | None,
        loaded: Sequence[Variant],
    ) -> Variant:
        """For a subclass whose `lower` can partition it. `loaded` are its other variants."""
        raise NotImplementedError

    def note_plan(self, plan: Plan, blobs: BlobStore | None) -> None:  # noqa: B027
        """Is shown each plan that is about to be loaded, with the place where it is stored."""

    def forget(self) -> None:  # noqa: B027
        """Free whatever only `lower` needs."""


class IrFunction(Compilable):
    """A function from `ir.Value`s, one for each of `inputs`, to one for each of `outputs`.

    Args:
        name: With the declarations, it is the cache key. So it must tell apart all the functions
            that one release can make.
        guesses: A typical length for each named axis.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Sequence[Value]],
        inputs: Sequence[Declaration],
        outputs: Sequence[Declaration],
        guesses: Mapping[str, int],
    ) -> None:
        super().__init__()
        self._name, self._function, self._guesses = name, function, guesses
        self._interface = Interface(tuple(inputs), (), tuple(outputs))

    @property
    def name(self) -> str:
        return self._name

    @property
    def key(self) -> str:
        return digest(own_digest(), self._name, repr(self._interface))

    @property
    def interface(self) -> Interface:
        return self._interface

    def lower(self, example: Mapping[str, Buffer] | None, *, may_pin: bool) -> Lowered:
        from preheat.compiler.frontend.function import lower

        shapes = {name: x.shape for name, x in example.items()} if example else {}
        return lower(self._name, self._function, self._interface, shapes, self._guesses)

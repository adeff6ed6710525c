"""The primitives: what a value is computed by, apart from its operands, type and shape.

A *formula* is a `Dim` over the position in the result; see `value.axes`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from preheat.dims import Dim, Shape, Symbol
from preheat.dtypes import Array, Scalar
from preheat.plan import CollectiveKind
from preheat.reference.blocks import BlockWeights
from preheat.reference.elementwise import Op
from preheat.reference.forest import Forest


@dataclass(frozen=True)
class Input:
    name: str


@dataclass(frozen=True)
class Constant:
    data: Array = field(compare=False, repr=False)
    identity: bytes | int = field(repr=False)
    """Small constants are equal by content; weights, only to themselves."""


@dataclass(frozen=True)
class Sizes:
    """A small integer tensor whose entries, in row-major order, are symbolic sizes."""

    entries: Shape


@dataclass(frozen=True)
class Iota:
    """Each element is a formula of its own position."""

    formula: Dim


@dataclass(frozen=True)
class DivisorCheck:
    """Fails the call where an integer DIV or REM meets a divisor of 0."""

    site: str = field(compare=False)
    """The node to blame. Of equal divisions, the first."""


@dataclass(frozen=True)
class Elementwise:
    """The operands have the result's shape: broadcasts are explicit."""

    op: Op
    rounds: bool = field(default=True, repr=False)
    """Whether a cast to half precision rounds at once. If not, only a store does."""
    check: DivisorCheck | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Reindex:
    """Every view and pad: `source[index]` where all of `valid` are >= 0, else `fill`."""

    index: Shape
    valid: Shape = ()
    fill: Scalar = 0
    inverse: Shape | None = field(default=None, repr=False)
    """Where each source element lands, if the view only rearranges. Fusion runs it forwards."""

    @property
    def exact_fill(self) -> tuple[Scalar, float]:
        """The fill and its sign, since `==` takes -0.0 for 0.0."""
        return self.fill, math.copysign(1, self.fill)

    @property
    def fills_with_zero_bits(self) -> bool:
        """Whether the fill is what a masked load gives."""
        return self.exact_fill == (0, 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reindex) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Hashable:
        return self.index, self.valid, self.exact_fill


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Gather:
    """`source[c0, c1, ...]`, with one coordinate tensor for each axis of the source."""

    site: str = field(compare=False)
    """The node to blame for a coordinate that is out of range. Of equal gathers, the first."""


@dataclass(frozen=True)
class Reduce:
    """Folds `axes` away with ADD, MUL, MAX or MIN."""

    op: Op
    axes: tuple[int, ...]
    over_window: bool = False
    """Neighbouring results read neighbouring elements, as in pooling."""


@dataclass(frozen=True)
class PartialReduce:
    """Folds each `run` of the elements along `axes`, in row-major order, into a new first axis."""

    op: Op
    axes: tuple[int, ...]
    run: Dim


@dataclass(frozen=True)
class Scatter:
    """A copy of the first operand, with the second written at the coordinates that follow it.

    Updates to one element are folded with `op`. With none, any one of them may win.
    """

    op: Op | None
    site: str


@dataclass(frozen=True)
class Scan:
    """The running ADD or MUL along `axis`, each element included."""

    op: Op
    axis: int


@dataclass(frozen=True)
class TopK:
    """The positions of the least keys along the last axis, least first, and the earlier of equals.

    The keys are uint32 or uint64.
    """


@dataclass(frozen=True)
class WalkTrees:
    """Keys `[rows, features]` give each part's totals: `[parts, rows, width]` in float64."""

    forest: Forest = field(repr=False)


@dataclass(frozen=True)
class KVCacheUpdate:
    """A cache `[batch, heads, length, depth]`: the past, then zeros, with new rows written over it.

    Operands: the past, the new rows, and where they start in each row of the batch. If the result
    has the past's own memory, only the new rows are written.
    """

    site: str


@dataclass(frozen=True)
class Collective:
    """The sum of every rank's operand, or all of them along a new first axis.

    Each rank has a graph of its own, and their collectives pair off in order. To keep any schedule
    to one order, further operands are values that must be ready first.
    """

    kind: CollectiveKind


@dataclass(frozen=True)
class Attend:
    """Attention for training, with dropout at `rate`. `training.Scoring` names the operands."""

    scale: float
    rate: float


@dataclass(frozen=True)
class AttendBackward:
    """Gradients of an `Attend`, side by side in `[batch, length, heads, depth]`.

    The heads are q's, then k's, then v's, as far as they are wanted. Channels that one of them
    lacks are never read. `training.Backward` names the operands.
    """

    scale: float
    rate: float
    of_queries: bool
    of_keys: bool


@dataclass(frozen=True)
class Byproduct:
    """A second result of its operand's kernel, which costs nothing unless it is used.

    Of `Attend`, the logarithm of each softmax's sum. Of `AttendBackward`, the scores' gradient.
    """


Solitary: TypeAlias = (
    Scatter | Scan | TopK | WalkTrees | KVCacheUpdate | Collective | AttendBackward
)
"""These write their results in an order of their own, so nothing can be fused after them."""


@dataclass(frozen=True)
class Matmul:
    """`[*groups, *rows, K]` times `[*groups, K, N]` gives `[*groups, *rows, N]`.

    Operands of 8 bits, signed or not in any mixture, give exact sums in int32. So does `Conv`.
    """


@dataclass(frozen=True)
class QuantizedMatmul:
    """`[*rows, K]` times quantised weights gives `[*rows, N]`."""

    weights: BlockWeights
    may_round: bool
    """Whether the operand may be rounded to int8, with a scale for each short run of it."""
    epsilon: float | None = None
    """With one, each row is first divided by its root mean square and multiplied by a gain, which
    is a second operand of the same shape."""


@dataclass(frozen=True)
class Conv:
    """`[N, C, *size]` with `[M, C / groups, *window]`. Padding is a view of the input."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Quantize:
    """`round(x / scale) + zero`, saturated to 8 bits. NaN gives the least code.

    The operands have the result's shape, and `zero` is int32.
    """


@dataclass(frozen=True)
class Dequantize:
    """`(codes - zero) * scale`, subtracted in int32 and multiplied in the type of `scale`."""


@dataclass(frozen=True)
class ScoreStep:
    """One elementwise operation on attention scores."""

    op: Op
    arity: int
    position: int
    """Which operand the scores are. The others are the next of the attention's extra operands."""


@dataclass(frozen=True)
class Attention:
    """`softmax(steps(q @ k.T)) @ v`. Operands: q, k, v, then extras shaped like the scores."""

    steps: tuple[ScoreStep, ...]
    nan_to_zero: bool
    """A row whose softmax is NaN, because all of it is masked, gives zeros."""


@dataclass(frozen=True)
class CachedAttention:
    """Attention in which data says how far each query sees. No key beyond that is read.

    Operands: q, k, v, the last key of each query, a bias on the scores, and for each query the
    score of one more key, whose value is zero. A query that sees nothing gives zeros.
    """

    SPARE_CHANNELS: ClassVar[int] = 4

    scale: float
    cap: float
    """Unless it is 0, a scaled score becomes `cap * tanh(score / cap)`."""
    window: int
    """Unless it is 0, how many keys a query sees at most."""
    parts: int = 1
    """With more, a head's queries all end at one key, and those that they see are split. Each
    part has a result of its own, whose spare channels hold the logarithm of its softmax's sum."""


Tiled: TypeAlias = Matmul | QuantizedMatmul | Attention | CachedAttention | Attend
"""These work in tiles, and what follows element by element can be fused after them."""


@dataclass(frozen=True)
class Loop:
    """Runs `count` turns. It is no tensor: only `Final` and `Stacked` read it.

    Operands: a `Carried` for each state, the next value of each, then the values to stack.
    """

    counter: Symbol
    """The number of the turn. Formulas may mention it, but shapes may not."""
    count: Dim
    states: int


@dataclass(frozen=True)
class Carried:
    """A state of a loop as a turn begins. The operand is its value before the first."""

    counter: Symbol
    number: int


@dataclass(frozen=True)
class Final:
    """A state of a loop after its last turn."""

    number: int


@dataclass(frozen=True)
class Stacked:
    """What every turn of a loop emitted, along a new first axis."""

    number: int


Primitive: TypeAlias = (
    Input
    | Constant
    | Sizes
    | Iota
    | Elementwise
    | Reindex
    | Concat
    | Gather
    | Reduce
    | PartialReduce
    | Solitary
    | Tiled
    | Byproduct
    | Conv
    | Quantize
    | Dequantize
    | Loop
    | Carried
    | Final
    | Stacked
)

"""The legality of fusion: when a root may be computed in a kernel, and what that adds to it."""

from __future__ import annotations

from collections.abc import Container

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.ir import Value
from preheat.compiler.schedule.group import Group, extent, operands_with, subject, trace
from preheat.compiler.schedule.operand_limit import MOST_OPERANDS
from preheat.compiler.schedule.roots import is_row_reduction, reduced_count
from preheat.dims import Dim, Shape

LONGEST_RESIDENT_ROW = 8192
"""A row of up to this many elements is kept in registers, as in a persistent reduction."""
MOST_MEMBERS = 32
_VECTOR_BYTES = 16
OTHER_LANES = "it reads elements that other lanes of the kernel before it compute"


def refusal(group: Group, root: Value, position: Shape, roots: Container[Value]) -> str | None:
    """Why `root` cannot be added, with `position` in its subject."""
    reads = trace(root, position, roots)
    if any(group.members.get(value, wanted) != wanted for value, wanted in reads):
        return OTHER_LANES
    if group.members and len(operands_with(group, root, roots)) > MOST_OPERANDS:
        return "the kernel that feeds it would have too many operands"
    if group.is_template and _duplicates_ragged_rows(root):
        return "it copies rows that are not whole vectors, which tiles store slowly"
    if subject(root) is root:
        return None
    if group.is_template:
        return "it reduces whole rows, and the matmul that feeds it works in tiles"
    fits = _can_reduce if is_row_reduction(root) else _can_span
    if dims.indices(*position) != dims.indices(*group.loops) or not fits(group, root, position):
        return "it reduces along axes that the kernel before it splits among blocks"
    return None


def add(group: Group, root: Value, position: Shape, roots: Container[Value]) -> None:
    group.reads += [x for x in trace(root, position, roots) if x.value not in group.members]
    group.operands = operands_with(group, root, roots)
    group.domains.setdefault(subject(root).shape, position)
    if subject(root) is not root:
        group.operand_positions[root] = position
        folded, kept = _split(root, position)
        if is_row_reduction(root):
            group.reduced = group.reduced or folded
            group.domains.setdefault(root.shape, kept)
            position = kept
        else:
            group.spanned = _loops_of(group, folded)
            position = (dims.index("part", root.shape[0]), *kept)
    group.members[root] = position


def holds_rows(group: Group) -> bool:
    """Whether it has only short rows to fold, which leaves work for many blocks."""
    length = dims.product(map(extent, group.reduced))
    return group.reduced == group.loops[-1:] and dims.proves_at_least(LONGEST_RESIDENT_ROW, length)


def _duplicates_ragged_rows(root: Value) -> bool:
    """A second store of such rows, as of logits, costs a matmul more than a pass over them."""
    row = root.shape[-1] if root.rank > 1 else None
    is_ragged = isinstance(row, int) and row * root.dtype.itemsize % _VECTOR_BYTES != 0
    return is_ragged and isinstance(root.op, ir.Elementwise) and root.op.duplicates


def _split(reduction: Value, position: Shape) -> tuple[Shape, Shape]:
    """The parts of an operand's position that a reduction folds, and that it keeps."""
    assert isinstance(reduction.op, ir.Reduce | ir.PartialReduce)
    axes = reduction.op.axes
    kept = tuple(along for axis, along in enumerate(position) if axis not in axes)
    return tuple(position[axis] for axis in axes if position[axis] != 0), kept


def _loops_of(group: Group, formulas: Shape) -> Shape:
    return tuple(loop for loop in group.loops if dims.as_atom(loop) in dims.indices(*formulas))


def _can_reduce(group: Group, reduction: Value, position: Shape) -> bool:
    folded, kept = _split(reduction, position)
    if dims.indices(*folded) & dims.indices(*kept):
        return False
    if group.reduced:
        return set(folded) == set(group.reduced)
    if group.spanned and group.spanned != _loops_of(group, kept):
        return False
    # A long reduction would leave the elementwise work to too few blocks.
    resident = dims.proves_at_least(LONGEST_RESIDENT_ROW, reduced_count(reduction))
    return resident and folded == group.loops[-1:]


def _can_span(group: Group, partial: Value, position: Shape) -> bool:
    """Whether each block can take one run of the rows that `partial` folds."""
    assert isinstance(partial.op, ir.PartialReduce)
    folded, kept = _split(partial, position)
    loops, axes = _loops_of(group, folded), partial.op.axes
    row: Dim = dims.flatten([position[a] for a in axes], [subject(partial).shape[a] for a in axes])
    if row != dims.flatten(loops, [extent(loop) for loop in loops]):
        return False
    if dims.indices(*folded) & dims.indices(*kept):
        return False
    if group.reduced and not (holds_rows(group) and group.reduced == _loops_of(group, kept)):
        return False
    return group.spanned in ((), loops) and all(
        isinstance(x.op, ir.PartialReduce) and x.op.run == partial.op.run for x in group.partials
    )

"""InstanceNorm and GroupNorm, by a parallel variance in two levels (Chan et al.).

A feature map has few groups, each too large for the cache, and is usually channels-last. So the
mean and variance are taken for short runs of each channel, in one pass, and then combined.
"""

from __future__ import annotations

from preheat import dims
from preheat.compiler import ir
from preheat.compiler.frontend.onnx.context import Context
from preheat.compiler.frontend.onnx.operators.checks import check, check_rank
from preheat.compiler.frontend.onnx.operators.normalization import scale_channels, stashed
from preheat.compiler.frontend.onnx.operators.reductions import total
from preheat.compiler.frontend.onnx.operators.reshaping import exact_quotient
from preheat.compiler.frontend.onnx.registry import lowers
from preheat.compiler.ir import Op, Value
from preheat.dims import Dim
from preheat.dtypes import DType

_RUN = 128


@lowers("InstanceNormalization")
def instance_norm(
    context: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    check_rank(x, 3)
    image = _ungrouped(x)
    depth = 1 if image is x else dims.floordiv(image.shape[1], x.shape[1])
    normal = _standardize_groups(image.widened(), x.shape[1], depth, epsilon)
    return scale_channels(context, ir.reshape(normal, x.shape), scale, bias).cast(x.dtype)


@lowers("GroupNormalization", since=18)
def group_norm_scaling_groups(
    context: Context, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, the scale and bias have one entry for each group."""
    depth = _group_depth(context, x, num_groups)
    normal = _standardize_groups(x.widened(), num_groups, depth, epsilon)
    grouped = ir.reshape(normal, [x.shape[0], num_groups, depth, *x.shape[2:]])
    return ir.reshape(scale_channels(context, grouped, scale, bias).cast(x.dtype), x.shape)


@lowers("GroupNormalization", since=21)
def group_norm(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    depth = _group_depth(context, x, num_groups)
    normal = _standardize_groups(stashed(x, stash_type), num_groups, depth, epsilon)
    return scale_channels(context, normal, scale, bias).cast(x.dtype)


def _group_depth(context: Context, x: Value, groups: int) -> Dim:
    check_rank(x, 2)
    check(groups > 0, f"num_groups is {groups}")
    return exact_quotient(context, x.shape[1], groups)


def _ungrouped(x: Value) -> Value:
    """Undoes the reshape to `[N, groups, -1]` with which exporters spell GroupNorm."""
    if not isinstance(x.op, ir.Reindex) or x.op.valid or x.inputs[0].rank < 3:
        return x
    (image,), groups = x.inputs, x.shape[1]
    if not isinstance(groups, int) or groups == 0 or dims.mod(image.shape[1], groups) != 0:
        return x
    in_order = dims.flatten(x.op.index, image.shape) == dims.flatten(ir.axes(x.shape), x.shape)
    return image if in_order and (image.shape[0], image.size) == (x.shape[0], x.size) else x


def _standardize_groups(x: Value, groups: Dim, depth: Dim, epsilon: float) -> Value:
    """Normalises `[N, groups * depth, ...]` by each group's mean and variance.

    The variance is that within the runs plus that between them, so nothing cancels.
    """
    batch, channels, pixels = *x.shape[:2], dims.product(x.shape[2:])
    run = max(1, min(pixels, _RUN)) if isinstance(pixels, int) else _RUN
    runs = dims.maximum(dims.ceildiv(pixels, run), 1)

    def in_runs(flat: Value) -> Value:
        return ir.reshape(ir.pad(flat, [(0, runs * run - pixels)]), [batch, channels, runs, run])

    cells = in_runs(ir.reshape(x, [batch, channels, pixels]))
    present = in_runs(ir.full([batch, channels, pixels], True, DType.BOOL))
    counts = ir.iota([runs], dims.minimum(pixels - ir.axes([runs])[0] * run, run)).cast(x.dtype)
    means = total(cells, [3]) / counts
    offsets = ir.where(present, cells - ir.unreduce(means, cells, [3]), 0)
    within = total(offsets * offsets, [3])

    means, within = (ir.reshape(part, [batch, groups, depth, runs]) for part in (means, within))
    share = ir.apply(Op.RECIPROCAL, ir.sizes([depth * pixels], []).cast(x.dtype))
    centre = total(means * counts, [2, 3]) * share
    between = means - ir.unreduce(centre, means, [2, 3])
    variance = total(within + between * between * counts, [2, 3]) * share

    def for_each_channel(statistic: Value) -> Value:
        """Broadcasts a group's statistic. The copy stores it by channel, for vector loads."""
        first = ir.select(ir.apply(Op.COPY, ir.unreduce(statistic, means, [2, 3])), 3, 0)
        return ir.broadcast(ir.reshape(first, [batch, channels]), x.shape, [0, 1])

    return (x - for_each_channel(centre)) * for_each_channel(ir.apply(Op.RSQRT, variance + epsilon))

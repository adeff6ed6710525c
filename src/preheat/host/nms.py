"""NonMaxSuppression: greedy NMS, with each block of overlaps as a bit mask."""

from __future__ import annotations

import numpy as np

from preheat.dtypes import Array
from preheat.host.registry import OperandError, defines, require, scalar

_BLOCK = 128
"""Candidates are compared this many at a time, and most calls never need a second block."""


@defines("NonMaxSuppression", fixed_axes=[1])
def suppress(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise OperandError(f"it has boxes of shape {boxes.shape} for scores of {scores.shape}")
    quota = 0 if most is None else scalar(most, "max_output_boxes_per_class")
    limit = 0.0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    require(0 <= limit <= 1, f"iou_threshold is {limit}, but must be from 0 to 1")
    if score_threshold is None:
        passes = ~np.isnan(scores)
    else:
        passes = scores > scalar(score_threshold, "score_threshold")

    chosen: list[tuple[int, int, int]] = []
    for image, label in np.argwhere(passes.any(2) & (quota > 0)).tolist():
        candidates = passes[image, label].nonzero()[0]
        candidates = candidates[(-scores[image, label, candidates]).argsort(kind="stable")]
        if len(candidates) > 1:
            table = _box_table(boxes[image, candidates], centred=bool(center_point_box))
            candidates = candidates[_survivors(table, quota, limit)]
        chosen += ((image, label, box) for box in candidates.tolist())
    return np.array(chosen, np.int64).reshape(-1, 3)


def _box_table(boxes: Array, *, centred: bool) -> Array:
    """`[5, boxes]`: each box's two lower bounds, two upper bounds and area."""
    first, second = boxes.T[:2], boxes.T[2:]
    if centred:
        low, high, sides = first - second / 2, first + second / 2, second
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
        sides = high - low
    return np.concatenate([low, high, sides[:1] * sides[1:]])


def _survivors(table: Array, quota: int, limit: float) -> list[int]:
    """The boxes, best first, that no better surviving box suppresses."""
    kept: list[int] = []
    count = table.shape[1]
    for start in range(0, count, _BLOCK):
        block = np.arange(start, min(start + _BLOCK, count))
        if kept:
            block = block[~_suppresses(table[:, kept], table[:, block], limit).any(0)]
        # Each row becomes the bits of one integer, so the greedy pass needs no NumPy.
        rows = np.packbits(_suppresses(table[:, block], table[:, block], limit), 1, "little")
        covered = 0
        for place, box in enumerate(block.tolist()):
            if not covered >> place & 1:
                kept.append(box)
                if len(kept) == quota:
                    return kept
                covered |= int.from_bytes(rows[place], "little")
    return kept


def _suppresses(these: Array, those: Array, limit: float) -> Array:
    """For each pair of boxes, whether its IoU is above `limit`."""
    a, b = these[:, :, None], those[:, None, :]
    with np.errstate(all="ignore"):
        sides = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
        shared = sides[0] * sides[1]
        covers: Array = shared / (a[4] + b[4] - shared) > limit
    return covers

"""A session's weights on a device. Its variants share the large ones that they have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from preheat.dtypes import Array
from preheat.runtime.gpu.allocator import Allocator
from preheat.runtime.gpu.driver import Driver, resources_of
from preheat.runtime.gpu.frame import lay_out


@dataclass(eq=False)
class Block:
    """One allocation, which is freed when no program holds it."""

    addresses: dict[str, int] = field(default_factory=dict)
    """Of the weights in it that have a key."""


def upload(
    driver: Driver, allocator: Allocator, weights: Sequence[Array], keys: Sequence[str]
) -> tuple[list[int], list[Block]]:
    """The address of each weight, and the blocks to hold. Weights with one key are the same."""
    wanted = set(keys)
    blocks = [x for x in allocator.shared_weights() if not wanted.isdisjoint(x.addresses)]
    known = {key: address for block in blocks for key, address in block.addresses.items()}
    pairs = list(zip(weights, keys or [""] * len(weights), strict=True))
    *offsets, total = lay_out(0 if key in known else array.nbytes for array, key in pairs)

    base, block = allocator.allocate(max(total, 1)), Block()
    resources_of(block, driver).callback(allocator.free, base)
    stream, addresses = driver.create_stream(), []
    try:
        for offset, (array, key) in zip(offsets, pairs, strict=True):
            addresses.append(known.get(key, base + offset))
            if key not in known and array.nbytes:
                driver.copy_in(base + offset, array, stream)
                block.addresses |= {key: base + offset} if key else {}
        driver.synchronize(stream)
    finally:
        driver.destroy_stream(stream)
    allocator.share(block)
    return addresses, [*blocks, block]

"""The names that the compiled decoder shares with the model runner.

A step's tokens are `[rows, tokens]`, in one of three forms, each of which is a variant:

- `[1, 1]`: one sequence decodes.
- `[sequences, 1]`: several do.
- `[1, tokens]`: the chunks of any sequences are packed end to end.

All of these inputs are int32.
"""

from __future__ import annotations

from typing import NamedTuple

PER_TOKEN = "\0per token"
"""`[4, rows, tokens]`: the four `PLANES`. So attention can tell which slots are being written."""
TOKENS = "\0tokens"
LAST_KEYS = "\0last keys"
"""Each token's place in its own sequence, and so the last key that it sees. Padding has -1."""
POSITIONS = "\0positions"
"""Each token's row in the RoPE tables."""
SLOTS = "\0slots"
"""The slot mapping: where each token's key and value go in the KV cache. Padding has -1."""
PLANES = (TOKENS, LAST_KEYS, POSITIONS, SLOTS)
BLOCK_TABLE = "\0block table"
"""`[sequences, blocks of each]`."""
CU_SEQLENS = "\0cu_seqlens"
"""`[sequences + 1]`: where each packed chunk starts, and then the count of tokens."""
SOURCE_TABLE = "\0source table"
"""`[sequences, blocks of each]`: the block table of cross-attention. Beams have equal rows.

Its keys and values are in blocks of the same tensors as that layer's self-attention has.
"""
SOURCE_LAST_KEYS = "\0source last keys"
"""`[rows, tokens]`: the length of each token's encoded source, less one. Padding has -1."""
BEAMS = "\0beams"
"""Only its length counts: where rows decode, each run of so many has one source, or is padding.

On a GPU they are the queries of one cross-attention, and so read its keys and values once. The
CPU's kernel finds such runs by itself, so its decoder lacks this input.
"""
MOST_BEAMS = 8
"""The queries that a warp multiplies at once."""
SOURCE_SLOTS = "\0source slots"
"""`[sources, encoded length]`: the slot mapping of a stage that writes those. Padding has -1."""
LOGIT_INDICES = "\0logit indices"
"""The tokens whose logits are wanted. Where each row has one token, all are."""
ADAPTERS = "\0adapters"
"""`[rows, tokens, 1]`: each token's adapter, or 0. Only a decoder with LoRA takes it."""
LORA_GROUP = 16
"""The ranks in the bank of adapters come in groups of so many, which keeps its rows aligned."""

LORA_TARGETS = "preheat.lora_targets"
"""The metadata key for each `LoraTarget`, by name, in JSON."""
ROPE_SWITCH, LONG_ROPE_OFFSET = "preheat.rope_switch", "preheat.long_offset"
"""LongRoPE's metadata keys: the most tokens for the short table, and the long table's offset."""
IS_PRUNED = "preheat.is_pruned"
"""The metadata key that says that its own graph gave only the last position's logits."""
MAX_POSITIONS = "preheat.max_positions"
"""The metadata key for the most tokens of a sequence, if the decoder's graph sets a limit."""
MIXES_ROWS = "preheat.mixes_rows"
"""A stage's metadata key: a row's result depends on its batch, as with dynamic quantisation.

Such a stage is to be given one source at a time, with no padding.
"""


def paged_name(name: str) -> str:
    """The edited decoder's name for a KV cache tensor: `[blocks, heads, block size, head size]`."""
    return f"{name}\0paged"


def lora_name(target: str, part: str) -> str:
    """An input of the bank of adapters: a matmul's factor `a` or `b`, or a kind's `owners`.

    A factor is `[groups, LORA_GROUP, K or N]`, and `owners` has the adapter of each group.
    """
    return f"{target}\0lora {part}"


class LoraTarget(NamedTuple):
    """A matmul that an adapter may update."""

    kind: str
    """It is the same in every layer, such as `q_proj`."""
    depth: int
    width: int
    dtype: str
    b_input: str = ""
    """The second input of the model's own LoRA branch, if that is what this is."""

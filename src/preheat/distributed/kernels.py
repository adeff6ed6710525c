"""Custom all-reduce, all-gather and reduce-scatter kernels over peer memory, in Triton.

Packets carry their own flags, as in the low-latency (LL) protocol of NCCL and MSCCL++. Ranks only
ever write to each other, and read their own memory. Data moves as 32-bit words, whatever its type.
Each block talks to the peers' blocks of the same number, so no block waits for another on its own
GPU. docs/distributed.md has the protocol.
"""

from __future__ import annotations

from preheat.distributed import region
from preheat.distributed.algorithms import MOST_BLOCKS, Algorithm
from preheat.dtypes import DType
from preheat.plan import IntegerType, Kernel, ParameterType, PointerType

_PARAMETERS: dict[str, ParameterType] = {
    "source": PointerType(DType.INT32),
    "result": PointerType(DType.INT32),
    "own": PointerType(DType.INT64),
    "report": PointerType(DType.INT32),
    "rank": IntegerType(32),
    "flag": IntegerType(32),
    "milliseconds": IntegerType(32),
    "vectors": IntegerType(32),
    "stride": IntegerType(64),
}

_PROTOCOL = """\
import triton
import triton.language as tl

@triton.jit
def now():
    return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)

@triton.jit
def fence():
    tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)

@triton.jit
def begin(own, report, rank, flag, milliseconds):
    # The count is on the device, so that a graph's replays change sides too.
    calls = tl.load(own + CALLS + tl.program_id(0))
    slots = SLOTS + (calls & 1).to(tl.int32) * (2 * RANKS * SLOT)
    peers = ()
    for peer in tl.static_range(RANKS):
        peers += (own + 2 * tl.load(own + DISTANCES + peer),)
    flag = tl.where(tl.load(own + FAILED) == 0, flag, BROKEN)
    deadline = now() + milliseconds.to(tl.int64) * 1000000
    return (own, peers, slots, rank, report, deadline), flag, calls

@triton.jit
def end(own, calls):
    # The next launch may have more blocks than this one.
    block = tl.arange(0, MOST_BLOCKS)
    tl.debug_barrier()
    tl.store(own + CALLS + block, calls + 1, block % tl.num_programs(0) == tl.program_id(0))

@triton.jit
def send(call, flag, exchange, at, mask, words):
    # A packet is a word and its flag in one store. Each rank is sent its entry of `words`.
    own, peers, slots, rank, report, deadline = call
    slot = slots + (exchange * RANKS + rank) * SLOT
    for peer in tl.static_range(RANKS):
        packet = flag.to(tl.int64) << 32 | words[peer].to(tl.int64) & 0xFFFFFFFF
        tl.store(peers[peer] + slot + at, packet, mask, cache_modifier=".wt")

@triton.jit
def look(inbox, mask, flag, deadline):
    packets = ()
    for peer in tl.static_range(RANKS):
        packets += (tl.load(inbox + peer * SLOT, mask, 0, volatile=True),)
    is_late = now() > deadline
    words, state = (), tl.full(mask.shape, DONE, tl.int32)
    for peer in tl.static_range(RANKS):
        found = (packets[peer] >> 32).to(tl.int32)
        wrong = tl.where(found == BROKEN, PEER_FAILED + peer, OTHER_CALL + peer)
        wrong = tl.where(found == 0, tl.where(is_late, LATE + peer, GOING_ON), wrong)
        state = tl.maximum(state, tl.where(mask & (found != flag), wrong, DONE))
        words += (packets[peer].to(tl.int32),)
    # Threads read the clock at different times, and must leave the loop together.
    return words, tl.max(tl.where(flag == BROKEN, FAILED_EARLIER, state), 0)

@triton.jit
def receive(call, flag, exchange, at, mask):
    # Gives each rank's words, and the flag for what is sent from now on.
    own, peers, slots, rank, report, deadline = call
    inbox = own + slots + exchange * RANKS * SLOT + at
    words, state = look(inbox, mask, flag, deadline)
    while state == GOING_ON:
        words, state = look(inbox, mask, flag, deadline)
    for peer in tl.static_range(RANKS):
        tl.store(inbox + peer * SLOT, 0, mask)
    if state != DONE:
        tl.store(own + FAILED, 1)
        tl.store(report, state, state != FAILED_EARLIER)
    return words, tl.where(state == DONE, flag, BROKEN)

@triton.jit
def write(call, area, at, mask, words):
    # As `send`, with no flags. A `meet` must follow.
    own, peers, slots, rank, report, deadline = call
    for peer in tl.static_range(RANKS):
        tl.store(words_at(peers[peer] + area) + at, words[peer], mask)

@triton.jit
def words_at(pointer):
    return pointer.to(tl.pointer_type(tl.int32))

@triton.jit
def meet(call, flag, exchange):
    # What the block has written before it, the peers' blocks can read after it.
    lane = tl.arange(0, THREADS)
    tl.debug_barrier()
    fence()
    send(call, flag, exchange, tl.program_id(0) + lane, lane == 0, copies(lane))
    words, flag = receive(call, flag, exchange, tl.program_id(0) + lane, lane == 0)
    fence()
    tl.debug_barrier()
    return flag

@triton.jit
def copies(word):
    words = ()
    for peer in tl.static_range(RANKS):
        words += (word,)
    return words

@triton.jit
def load_parts(source, at, part, stride, length):
    words = ()
    for peer in tl.static_range(RANKS):
        mask = (at < part) & (peer * stride + at < length)
        words += (tl.load(source + peer * stride + at, mask, 0, cache_modifier=".cg"),)
    return words

@triton.jit
def store_parts(result, at, part, stride, length, flag, words):
    for peer in tl.static_range(RANKS):
        mask = (at < part) & (peer * stride + at < length)
        tl.store(result + peer * stride + at, checked(flag, words[peer]), mask)

@triton.jit
def checked(flag, word):
    # After a failure, results are NaN in every type.
    return tl.where(flag == BROKEN, -1, word)

@triton.jit
def sum_of(words, SHIFT: tl.constexpr):
    # In the order of the ranks, and rounded once: the same bits wherever it is worked out.
    total = widened(words[0] >> SHIFT)
    for peer in tl.static_range(1, RANKS):
        total += widened(words[peer] >> SHIFT)
    return total.to(ELEMENT).to(BITS, bitcast=True).to(tl.int32) << SHIFT

@triton.jit
def widened(word):
    return word.to(BITS).to(ELEMENT, bitcast=True).to(tl.float32)

@triton.jit
def add(words):
    total = sum_of(words, 0)
    if IS_HALF:
        total |= sum_of(words, 16)
    return total
"""

_TILES = """\
for start in range(tl.program_id(0) * TILE, part, tl.num_programs(0) * TILE):
        at = start + tl.arange(0, TILE)"""

_BODIES = {
    Algorithm.ONE_SHOT: f"""
    part = 4 * vectors
    {_TILES}
        send(call, flag, 0, at, at < part, copies(tl.load(source + at, at < part, 0)))
    {_TILES}
        words, flag = receive(call, flag, 0, at, at < part)
        tl.store(result + at, checked(flag, add(words)), at < part)
""",
    Algorithm.TWO_SHOT: f"""
    part = 4 * ((vectors + RANKS - 1) // RANKS)
    {_TILES}
        send(call, flag, 0, at, at < part, load_parts(source, at, part, part, 4 * vectors))
    {_TILES}
        words, flag = receive(call, flag, 0, at, at < part)
        send(call, flag, 1, at, at < part, copies(add(words)))
    {_TILES}
        words, flag = receive(call, flag, 1, at, at < part)
        store_parts(result, at, part, part, 4 * vectors, flag, words)
""",
    Algorithm.TWO_SHOT_PLAIN: f"""
    part = 4 * ((vectors + RANKS - 1) // RANKS)
    {_TILES}
        words = load_parts(source, at, part, part, 4 * vectors)
        write(call, PARTS, rank * part + at, at < part, words)
    flag = meet(call, flag, 0)
    {_TILES}
        total = add(load_parts(words_at(own + PARTS), at, part, part, RANKS * part))
        write(call, SUMS, rank * part + at, at < part, copies(total))
    flag = meet(call, flag, 1)
    {_TILES}
        words = load_parts(words_at(own + SUMS), at, part, part, RANKS * part)
        store_parts(result, at, part, part, 4 * vectors, flag, words)
""",
    Algorithm.ALL_GATHER: f"""
    part = 4 * vectors
    {_TILES}
        send(call, flag, 0, at, at < part, copies(tl.load(source + at, at < part, 0)))
    {_TILES}
        words, flag = receive(call, flag, 0, at, at < part)
        store_parts(result, at, part, 4 * stride, 4 * RANKS * stride, flag, words)
""",
    Algorithm.REDUCE_SCATTER: f"""
    part = 4 * vectors
    {_TILES}
        words = load_parts(source, at, part, 4 * stride, 4 * RANKS * stride)
        send(call, flag, 0, at, at < part, words)
    {_TILES}
        words, flag = receive(call, flag, 0, at, at < part)
        tl.store(result + at, checked(flag, add(words)), at < part)
""",
}


def kernel_for(algorithm: Algorithm, threads: int, dtype: DType, ranks: int) -> Kernel:
    if algorithm is Algorithm.ALL_GATHER:
        dtype = DType.FLOAT32  # It adds nothing, so one kernel serves every type.
    constants = {
        "RANKS": ranks,
        "THREADS": threads,
        "TILE": threads * algorithm.bytes_per_thread // 4,
        "ELEMENT": f"tl.{dtype}",
        "BITS": f"tl.uint{dtype.bits}",
        "IS_HALF": dtype.is_half,
        "MOST_BLOCKS": MOST_BLOCKS,
        "BROKEN": -1,
        "SLOT": region.SLOT_DATA // 4,
        "FAILED": region.FAILED // 8,
        "CALLS": region.CALLS // 8,
        "DISTANCES": region.DISTANCES // 8,
        "PARTS": region.PLAIN_PARTS // 8,
        "SUMS": region.PLAIN_SUMS // 8,
        "SLOTS": region.SLOTS // 8,
        **{state.name: state.value for state in region.Wait},
    }
    name = algorithm.name.lower()
    source = (
        f"{_PROTOCOL}\n@triton.jit\ndef {name}({', '.join(_PARAMETERS)}):\n"
        f"    call, flag, calls = begin(own, report, rank, flag, milliseconds)"
        f"{_BODIES[algorithm]}    end(own, calls)\n\n"
    ) + "".join(f"{constant} = tl.constexpr({value})\n" for constant, value in constants.items())
    return Kernel(name, source, tuple(_PARAMETERS.values()), warps=threads // 32)

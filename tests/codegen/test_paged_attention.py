"""Packed sequences and block tables: the oracle against plain NumPy, and kernels against it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from preheat import dims, errors
from preheat.compiler import ir, pipeline
from preheat.compiler.codegen import triton
from preheat.compiler.codegen.assemble import Selection, assemble
from preheat.compiler.codegen.template import SizeClasses
from preheat.compiler.frontend.lowered import Lowered
from preheat.compiler.ir import dropout, oracle
from preheat.compiler.passes.simplify import simplifier
from preheat.dtypes import DType
from preheat.options import CompileOptions
from preheat.plan import GpuTarget
from preheat.runtime import cpu, gpu
from tests.support.isolated import run_lowered, run_plan
from tests.support.isolated_cpu import run_guarded
from tests.support.models import noise
from tests.support.templates import ROUNDING
from tests.tiers import in_integration

HOPPER = GpuTarget.named("sm_90")
SITE = "the test's attention: a bad page or length"


@dataclass(frozen=True)
class Batch:
    """Sequences that each have some queries, which are the last of their keys."""

    page_size: int = 0
    packed: bool = True
    causal: bool = True
    heads: int = 2
    kv_heads: int = 1
    depth: int = 16
    value_depth: int = 16
    dtype: DType = DType.FLOAT32
    window: int = 0
    softcap: float = 0
    extras: bool = False
    """Whether it has a bias and sinks."""
    dropout: float = 0
    has_log_sum_exp: bool = False
    has_float8_pages: bool = False

    def sequences(self, lengths):
        """q, k and v of each, as `[heads, length, depth]`."""
        real = self.dtype.numpy
        return [
            (
                noise(self.heads, queries, self.depth, dtype=real, seed=3 * n),
                noise(self.kv_heads, keys, self.depth, dtype=real, seed=3 * n + 1),
                noise(self.kv_heads, keys, self.value_depth, dtype=real, seed=3 * n + 2),
            )
            for n, (queries, keys) in enumerate(lengths)
        ]

    def feeds(self, lengths):
        qs, ks, vs = zip(*self.sequences(lengths), strict=True)
        queries, keys = (np.cumsum([0, *x], dtype=np.int32) for x in zip(*lengths, strict=True))
        join = (lambda xs: np.concatenate(xs, 1)[None]) if self.packed else np.stack
        feeds = {"q": join(qs)} | ({"cu_seqlens_q": queries} if self.packed else {})
        if self.page_size:
            feeds |= self._paged(lengths, ks, vs)
        else:
            feeds |= {"k": join(ks), "v": join(vs), "cu_seqlens_k": keys}
        if self.causal:
            starts = keys * (not self.page_size)
            ends = [at + np.arange(k - q, k) for at, (q, k) in zip(starts, lengths, strict=False)]
            feeds["last_key"] = join([x[None] for x in ends]).astype(np.int32)
        if self.extras:
            count = feeds["block_table"].shape[1] * self.page_size if self.page_size else keys[-1]
            feeds |= {"bias": noise(1, self.heads, 1, count), "sink": noise(1, self.heads)}
        return feeds

    def _paged(self, lengths, ks, vs):
        """Pages in any order. What no query sees is NaN in the cache, and -1 in the table."""
        size, widest = self.page_size, max(-(-keys // self.page_size) for _, keys in lengths)
        free = list(np.random.default_rng(0).permutation(len(lengths) * (widest + 1)))
        table = np.full((len(lengths), widest + 1), -1, np.int32)
        shapes = ((len(free), self.kv_heads, size, n) for n in (self.depth, self.value_depth))
        k, v = (np.full(shape, np.nan, self.dtype.numpy) for shape in shapes)
        for n, (queries, keys) in enumerate(lengths):
            first = max(keys - queries + 1 - self.window, 0) if self.window else 0
            for key in range(first, keys):
                if table[n, key // size] < 0:
                    table[n, key // size] = free.pop()
                for cache, rows in ((k, ks[n]), (v, vs[n])):
                    cache[table[n, key // size], :, key % size] = rows[:, key]
        if self.has_float8_pages:
            k, v = (x.astype(DType.FLOAT8_E4M3FN.numpy) for x in (k, v))
        return {"k": k, "v": v, "block_table": table}

    def lower(self, feeds):
        """With every length free, but for the queries of a batch that is not packed."""
        symbols = {"keys": ("k", 0 if self.page_size else 2)}
        symbols |= {"queries": ("q", 2)} if self.packed else {"batch": ("q", 0)}
        symbols |= {"bounds": ("cu_seqlens_q", 0)} if self.packed else {}
        symbols |= {"widest": ("block_table", 1)} if self.page_size else {}
        size = {name: dims.Symbol(name, 1 + (name == "bounds")).expr for name in symbols}
        batch, queries = size.get("batch", 1), size.get("queries", feeds["q"].shape[2])
        rows = (size["keys"], self.page_size) if self.page_size else (1, size["keys"])
        sequences = size["bounds"] - 1 if self.packed else batch
        shapes = {
            "q": (batch, self.heads, queries, self.depth),
            "k": (rows[0], self.kv_heads, rows[1], self.depth),
            "v": (rows[0], self.kv_heads, rows[1], self.value_depth),
            "last_key": (batch, 1, queries if self.packed else 1),
            "sink": (1, self.heads),
            "bias": (1, self.heads, 1, size.get("widest", 1) * rows[1]),
            "cu_seqlens_q": (sequences + 1,),
            "cu_seqlens_k": (sequences + 1,),
            "block_table": (sequences, size.get("widest")),
        }
        given = {x: ir.Value(ir.Input(x), (), DType.of(feeds[x]), shapes[x]) for x in feeds}
        captured = (given.pop("bias"),) if self.extras else ()
        operands = ir.AttentionOperands(**given, captured=captured)
        if self.dropout:
            factors = dropout.factors(ir.score_shape(operands), ir.constant(7, DType.INT64))
            operands = operands._replace(dropout_factors=tuple(factors))
        op = ir.Attention(
            0.25,
            self.softcap,
            (ir.ScoreStep(ir.Op.ADD),) * len(captured),
            self.window,
            self.dropout,
            has_log_sum_exp=self.has_log_sum_exp,
            site=SITE,
        )
        out, *rest = ir.attention(op, operands)
        graph = simplifier().graph(ir.Graph((out * 2, *rest)))
        hints = {name: feeds[x].shape[axis] for name, (x, axis) in symbols.items()}
        ranks = {name: feed.ndim for name, feed in feeds.items()}
        names = ("out", "log_sum_exp")[: len(graph.outputs)]
        return Lowered(graph, names, dims.Assumptions(hints), ranks, symbols, {})


HALF = DType.FLOAT16
BATCHES = {
    "packed": Batch(kv_heads=2, has_log_sum_exp=True),
    "packed-bidirectional": Batch(causal=False, heads=1, value_depth=24, dropout=0.3),
    "packed-window": Batch(heads=1, window=5, extras=True, softcap=1.5),
    "paged": Batch(16, depth=96, value_depth=96, dtype=HALF),
    "paged-odd": Batch(5, heads=1, value_depth=8, window=11, extras=True, has_log_sum_exp=True),
    "paged-large": Batch(128, heads=1, dtype=DType.BFLOAT16),
    "paged-decode-without-sinks": Batch(16, packed=False, heads=1),
    "paged-decode-window": Batch(128, packed=False, window=87),
    "paged-decode": Batch(16, packed=False, depth=32, value_depth=32, dtype=HALF, extras=True),
    "paged-decode-by-warps": Batch(64, packed=False, depth=96, value_depth=96, dtype=HALF),
    "paged-float8": Batch(16, heads=1, depth=20, has_float8_pages=True),
    "paged-float8-decode": Batch(
        64, False, depth=32, value_depth=32, dtype=HALF, has_float8_pages=True
    ),
}
MIXED = [(1, 70), (35, 35), (0, 0), (1, 1), (2, 0), (28, 140)]
"""Decoding, a prompt, an empty sequence, padding that sees no key, and a later chunk."""


def calls_of(batch):
    if not batch.packed:
        return [
            batch.feeds([(1, 1100 if batch.page_size == 64 else 150), (1, 0)]),
            batch.feeds([(1, 3)]),
        ]
    return [batch.feeds(MIXED), batch.feeds([(1, 1)])]


def expected(lowered, feeds):
    return oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))


def assert_close(got, want, batch):
    limit = ROUNDING[str(batch.dtype)]
    for found, wanted in zip(got, want, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert not np.isnan(wanted.astype(float)).any()
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), limit, limit)


def cpu_plans(lowered):
    """One for each tile that attention may take."""
    draft = pipeline.draft_for(lowered, cpu.host_target(), CompileOptions())
    (attention,) = (x for x in draft.templates if x.kind == "attention")
    for tile in attention.candidates():
        classes = {attention: SizeClasses((tile,))}
        yield assemble(draft, lambda x, c=classes: Selection(c.get(x) or x.size_classes()))


@pytest.mark.parametrize("page_size", [0, 5])
@pytest.mark.parametrize("window", [0, 9])
def test_the_oracle_gives_each_sequence_what_it_gets_alone(page_size, window):
    batch = Batch(page_size, window=window, has_log_sum_exp=True)
    lengths = [(q, k) for q, k in MIXED if q <= k]
    outs, logs = [], []
    for q, k, v in batch.sequences(lengths):
        behind = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
        powers = np.exp(q @ k.swapaxes(1, 2) * 0.25) * ((behind >= 0) & (behind < (window or 999)))
        outs.append(powers / powers.sum(2, keepdims=True) @ v * 2)
        logs.append(np.log(powers.sum(2)))
    feeds = batch.feeds(lengths)
    want = [np.concatenate(x, 1)[None] for x in (outs, logs)]
    assert_close(expected(batch.lower(feeds), feeds), want, batch)


@pytest.mark.parametrize("name", BATCHES)
def test_gpu_matches_oracle(cuda, name):
    batch = BATCHES[name]
    lowered = batch.lower((calls := calls_of(batch))[0])
    for feeds, got in run_lowered(lowered, calls):
        assert_close(got, expected(lowered, feeds), batch)


@pytest.mark.integration
@pytest.mark.parametrize("name", BATCHES)
def test_cpu_matches_oracle(name):
    batch = BATCHES[name]
    lowered = batch.lower((calls := calls_of(batch))[0])
    for plan in cpu_plans(lowered):
        for feeds, got in zip(calls, run_guarded(plan, calls, checks_flags=True), strict=True):
            assert_close(got, expected(lowered, feeds), batch)


def test_a_serving_step_of_real_size_on_a_cpu():
    batch = Batch(16, heads=8, kv_heads=2, depth=64, value_depth=64, dtype=HALF)
    feeds = batch.feeds([*((1, 40 * n + 1) for n in range(12)), (200, 700)])
    lowered = batch.lower(feeds)
    (got,) = run_guarded(pipeline.plan_by_rule(lowered, cpu.host_target()), [feeds])
    assert_close(got, expected(lowered, feeds), batch)


@pytest.mark.parametrize("page_size", [16, in_integration(5)])
def test_sequences_that_share_pages_get_their_own_results_on_a_cpu(page_size):
    """Runs of equal tables, one too long for a task, and neighbours that differ in little."""
    batch = Batch(page_size, packed=False, depth=24, extras=True, has_log_sum_exp=True)
    feeds = batch.feeds([(1, 70), (1, 70), (1, 0), (1, 33)])
    owners = [0, 0, 0, 1, 1, 2, 2, *[3] * 20, 0, 0, 0]
    feeds |= {name: feeds[name][owners] for name in ("block_table", "last_key")}
    feeds["q"] = noise(len(owners), *feeds["q"].shape[1:])
    feeds["last_key"][-1] -= 1
    feeds["block_table"][1, 69 // page_size] = feeds["block_table"][3, 69 // page_size]
    lowered = batch.lower(feeds)
    (got,) = run_guarded(pipeline.plan_by_rule(lowered, cpu.host_target()), [feeds])
    assert_close(got, expected(lowered, feeds), batch)


@pytest.mark.parametrize("queries", [3, in_integration(7)])
def test_the_queries_of_a_group_share_a_task_on_a_cpu(queries):
    batch = Batch(16, packed=False, window=90, extras=True)
    feeds = batch.feeds([(1, 150), (1, 0), (1, 3)])
    feeds["q"] = noise(3, 2, queries, 16)
    lowered = batch.lower(feeds)
    (got,) = run_guarded(pipeline.plan_by_rule(lowered, cpu.host_target()), [feeds])
    assert_close(got, expected(lowered, feeds), batch)


def test_more_sequences_than_a_block_searches_at_once(cuda):
    batch = Batch(heads=1)
    feeds = batch.feeds([(int(n % 64 < 2), 2) for n in range(130)])
    lowered = batch.lower(feeds)
    for _, got in run_lowered(lowered, [feeds]):
        assert_close(got, expected(lowered, feeds), batch)


def test_offsets_of_64_bits(cuda, monkeypatch):
    """A serving cache has more than 2**31 elements."""
    monkeypatch.setattr("preheat.compiler.schedule.schedule.INT32_INDEX_LIMIT", 1)
    for batch in (Batch(heads=1, window=5), Batch(4, heads=1, window=5)):
        feeds = batch.feeds([(1, 9), (18, 20)])
        lowered = batch.lower(feeds)
        plan = pipeline.plan_by_rule(lowered, cpu.host_target())
        for got in (*run_guarded(plan, [feeds]), *(x for _, x in run_lowered(lowered, [feeds]))):
            assert_close(got, expected(lowered, feeds), batch)


def run_on(device, lowered, feeds, request):
    if device == "cuda":
        request.getfixturevalue("cuda")
        return [got for _, got in run_lowered(lowered, [feeds])]
    return [run_guarded(plan, [feeds], checks_flags=True)[0] for plan in cpu_plans(lowered)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_one_sequences_nan_reaches_no_other(request, device):
    batch = Batch(heads=1)
    feeds = batch.feeds([(3, 3), (2, 4), (3, 3)])
    lowered = batch.lower(feeds)
    (want,) = expected(lowered, feeds)
    feeds["q"][:, :, 3:5] = feeds["k"][:, :, 3:7] = feeds["v"][:, :, 3:7] = np.nan
    others = [0, 1, 2, 5, 6, 7]
    for (got,) in run_on(device, lowered, feeds, request):
        assert_close([got[:, :, others]], [want[:, :, others]], batch)


FAULTS = {
    "no such page": ("block_table", (1, 0), 2**31 - 1),
    "a freed page": ("block_table", (1, 1), -1),
    "a late start": ("cu_seqlens_q", 0, 1),
    "a negative length": ("cu_seqlens_q", 1, -3),
    "a long sequence": ("cu_seqlens_q", 1, 2**31 - 1),
    "an early end": ("cu_seqlens_q", 2, 4),
    "too many keys": ("cu_seqlens_k", 2, 1000),
}


@pytest.mark.parametrize("device", ["oracle", "cpu", "cuda"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_page_or_length_fails_the_call_and_stays_in_bounds(request, device, fault):
    name, place, number = FAULTS[fault]
    batch = Batch(0 if name == "cu_seqlens_k" else 4, heads=1)
    feeds = batch.feeds([(2, 3), (3, 7)])
    lowered = batch.lower(feeds)
    feeds[name][place] = number
    if device == "oracle":
        with pytest.raises(errors.InvalidArgument, match=SITE):
            expected(lowered, feeds)
    else:
        with pytest.raises(AssertionError, match="reported to be out of range"):
            run_on(device, lowered, feeds, request)


def test_decoding_splits_a_paged_cache_and_merges_in_one_kernel():
    batch = BATCHES["paged-decode"]
    plan = pipeline.plan_by_rule(batch.lower(calls_of(batch)[0]), HOPPER)
    assert [step.kind for step in plan.steps] == ["attention", "pointwise"]
    assert "min((528 // batch), 16)) splits" in plan.steps[0].launches[0].summary


def decoding(depth, queries, keys, page_size=64):
    """One sequence, whose grouped heads are the queries of one kv head."""
    batch = Batch(page_size, packed=False, heads=1, depth=depth, value_depth=depth, dtype=HALF)
    feeds = batch.feeds([(1, keys)]) | {"q": noise(1, 1, queries, depth, dtype=np.float16)}
    return batch, feeds, batch.lower(feeds)


def decoding_template(depth, queries):
    return pipeline.draft_for(decoding(depth, queries, 1)[2], HOPPER).templates[0]


@pytest.mark.parametrize(
    ("depth", "queries", "keys"),
    [(64, 7, 530), (80, 4, 390), (256, 2, 140), in_integration(112, 8, 270)],
)
def test_one_warp_decodes_heads_of_each_width(cuda, depth, queries, keys):
    """Each of four splits has two whole iterations and a few keys more."""
    batch, feeds, lowered = decoding(depth, queries, keys)
    feeds |= {name: feeds[name].repeat(2, 0) for name in ("q", "block_table", "last_key")}
    feeds["last_key"][1] = -1
    draft = pipeline.draft_for(lowered, replace(gpu.open_gpu(0).target, processors=1))
    attention = draft.templates[0]
    by_warp = SizeClasses(tuple(x for x in attention.candidates() if x.warps == 1))
    plan = assemble(draft, lambda x: Selection(by_warp if x is attention else x.size_classes()))
    for _, got in run_plan(plan, [feeds]):
        assert_close(got, expected(lowered, feeds), batch)


@pytest.mark.parametrize(
    ("depth", "queries", "by_rule", "searched"),
    [
        (80, 1, 1, {1}),
        (64, 4, 1, {1, 2, 4}),
        (128, 8, 1, {1, 2, 4}),
        (256, 1, 4, {1, 2, 4}),
        (128, 16, 2, {2, 4}),
    ],
)
def test_how_many_warps_take_a_split(depth, queries, by_rule, searched):
    template = decoding_template(depth, queries)
    assert [tile.warps for tile in template.size_classes().choices] == [by_rule]
    assert {tile.warps for tile in template.candidates()} == searched


@pytest.mark.integration
@pytest.mark.parametrize(("depth", "most_stores"), [(80, 0), (256, 24)])
def test_no_tile_of_keys_or_of_pointers_is_passed_between_threads(depth, most_stores):
    pytest.importorskip("triton")
    template = decoding_template(depth, 2)
    kernel = template.emit(template.size_classes().choices[0]).kernel
    ptx = triton.build([kernel], HOPPER)[kernel].ptx
    assert ptx[: ptx.rindex("mma.sync")].count("st.shared") <= most_stores


@pytest.mark.parametrize("is_paged", [False, True])
def test_a_cache_takes_heads_that_are_wider_than_a_tile(cuda, is_paged):
    feeds = {"past": noise(2, 1, 3, 600), "new": noise(2, 1, 1, 600, seed=1)}
    feeds["at"] = np.array([[4], [0]] if is_paged else [2, 0], np.int32)
    given = [ir.Value(ir.Input(name), (), DType.of(x), x.shape) for name, x in feeds.items()]
    update = ir.update_paged_kv_cache if is_paged else partial(ir.update_kv_cache, length=3)
    graph, ranks = ir.Graph((update(*given, site=SITE),)), {n: x.ndim for n, x in feeds.items()}
    lowered = Lowered(graph, ("present",), dims.Assumptions({}), ranks, {}, {})
    for _, got in run_lowered(lowered, [feeds]):
        np.testing.assert_array_equal(got, expected(lowered, feeds))


@pytest.mark.integration
def test_tritons_compiler_pipelines_the_loads_of_pages():
    pytest.importorskip("triton")
    batch = replace(BATCHES["paged"], extras=True)
    plan = pipeline.plan_by_rule(batch.lower(calls_of(batch)[0]), HOPPER)
    kernel = plan.steps[-1].launches[-1].kernel
    ptx = triton.build([kernel], HOPPER)[kernel].ptx
    assert "cp.async.cg.shared.global" in ptx
    assert "wgmma.mma_async" in ptx

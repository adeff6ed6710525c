"""If, Loop and Scan: inside a plan where sizes decide their course, and from the host elsewhere."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from preheat import errors
from preheat.cli import app
from preheat.compiler.frontend.onnx import NeedsHost, lower, read_model
from preheat.compiler.ir import oracle
from preheat.engine import engine
from tests.support.models import (
    CPU,
    assert_close,
    noise,
    open_session,
    parse_model,
    plan_for,
    reference,
    run,
)

CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "first": np.array([0]),
    "yes": np.bool_(True),
    "naught": np.float32(0),
    "fifty": np.float32(50),
    "w": noise(4, 4, scale=0.5),
}


def model_of(body, inputs="", outputs="y"):
    """A graph of `x`, which is `rows` by 4, with those constants that it mentions."""
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    words = set("".join(c if c.isalnum() or c == "_" else " " for c in body).split())
    constants = {name: value for name, value in CONSTANTS.items() if name in words}
    return parse_model(f"g (float[rows, 4] x {inputs}) => ({results}) {{ {body} }}", constants)


def feeds_of(rows, **others):
    return {"x": noise(rows, 4), **{name: np.asarray(x) for name, x in others.items()}}


ROWS = "shape = Shape(x)  rows = Gather(shape, zero)"
ITER = "int64 i, bool go"
BRANCHES = """<
    then_branch = a () => (float[] t) { t = MatMul(x, w) },
    else_branch = b () => (float[] t) <float[1] bias = {2}> { t = Add(x, bias) }>"""
ON_SIGN = "total = ReduceSum<keepdims=0>(x)  positive = Greater(total, naught)"

PLANNED = {
    "if on a size": model_of(f"{ROWS} few = Less(rows, three)  y = If{BRANCHES}(few)"),
    "loop over rows": model_of(
        f"""{ROWS} start = ReduceSum<keepdims=0>(x, first)
        y, z = Loop(rows, "", start) <
            body = b ({ITER}, float[] s) => (bool on, float[] t, float[] u) {{
            on = Identity(go)  row = Gather(x, i)  mixed = MatMul(s, w)  t = Add(mixed, row)
            scale = Cast<to=1>(i)  u = Mul(s, scale)
        }}>""",
        outputs="y z",
    ),
    "slices by the counter": model_of(
        f"""{ROWS} y = Loop(rows, yes) <body = b ({ITER}) => (bool on, float[] row) {{
            on = Identity(go)  start = Unsqueeze(i, first)  stop = Add(start, one)
            row = Slice(x, start, stop)
        }}>"""
    ),
    "states that swap, stay or are replaced": model_of(
        f"""{ROWS} n = Neg(x)
        y, z, u, v, all = Loop(rows, "", x, n, x, x) <
            body = b ({ITER}, float[] p, float[] q, float[] r, float[] s)
                => (bool on, float[] p2, float[] q2, float[] r2, float[] s2, float[] same) {{
            on = Identity(go)  p2 = Identity(q)  q2 = Identity(p)  r2 = Identity(r)
            s2 = Exp(x)  same = Abs(x)
        }}>""",
        outputs="y z u v all",
    ),
    "nested loops": model_of(
        f"""{ROWS} y, z = Loop(three, "", x) <
            body = b ({ITER}, float[] s) => (bool on, float[] t, float[] e) {{
            on = Identity(go)  held = Softmax(s)
            inner, e = Loop(rows, "", x) <
                body = c (int64 j, bool g, float[] a) => (bool o, float[] b, float[] k) {{
                o = Identity(g)  p = MatMul(a, w)  b = Add(p, held)  k = ReduceMax(b)
            }}>
            t = Sub(inner, s)
        }}>""",
        outputs="y z",
    ),
    "two loops with work between": model_of(
        """e = Exp(x)  start = ReduceSum<keepdims=0>(e, first)
        a, all = Scan(start, e) <num_scan_inputs=1,
            body = b (float[] s, float[] r) => (float[] t, float[] u) {
            t = Sub(s, r)  u = Neg(t) }>
        mixed = Add(all, e)
        z, y = Scan(a, mixed) <num_scan_inputs=1,
            body = b (float[] s, float[] r) => (float[] t, float[] u) {
            t = Max(s, r)  u = Softmax(t) }>""",
        outputs="y z",
    ),
    "scan along other axes, backwards": model_of(
        """start = ReduceSum<keepdims=0>(w, first)  columns = Transpose(x)
        y, z = Scan(start, x, columns) <num_scan_inputs=2, scan_input_axes=[0, -1],
            scan_input_directions=[1, 0], scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[] s, float[] p, float[] q) => (float[] t, float[] u) {
                m = Mul(s, p)  t = Add(m, q)  u = Neg(t) }>""",
        outputs="y z",
    ),
}

ON_HOST = {
    "if on data": model_of(f"e = Exp(x) {ON_SIGN} t0 = If{BRANCHES}(positive)  y = Mul(t0, e)"),
    "if on data within if on a size": model_of(
        f"""{ROWS} some = Greater(rows, zero)  y = If(some) <
            then_branch = c () => (float[] v) {{ {ON_SIGN} v = If{BRANCHES}(positive) }},
            else_branch = d () => (float[] v) {{ v = Identity(x) }}>"""
    ),
    "ifs in a row, with branches of different ranks": model_of(
        f"""{ON_SIGN} shape = Shape(x)  u = If(positive) <
            then_branch = c () => (float[] v) {{ v = Unsqueeze(x, first) }},
            else_branch = d () => (float[] v) {{ v = Neg(x) }}>
        z = If{BRANCHES}(positive)  y = Reshape(u, shape)""",
        outputs="y z",
    ),
    "while": model_of(
        f"""start = Abs(x)
        y, z = Loop("", yes, start) <
            body = b ({ITER}, float[] s) => (bool on, float[] t, float top) {{
            t = Add(s, s)  top = ReduceMax<keepdims=0>(t)  on = Less(top, fifty)
        }}>""",
        outputs="y z",
    ),
    "trip count from data": model_of(
        f"""a = Abs(x)  top = ReduceMax<keepdims=0>(a)  up = Ceil(top)  trips = Cast<to=7>(up)
        y = Loop(trips, "", x) <body = b ({ITER}, float[] s) => (bool on, float[] t) {{
            on = Identity(go)  t = MatMul(s, w)
        }}>"""
    ),
    "growing state": model_of(
        f"""{ROWS} y = Loop(rows, "", w) <body = b ({ITER}, float[] s) => (bool on, float[] t) {{
            on = Identity(go)  start = Unsqueeze(i, first)  stop = Add(start, one)
            part = Slice(x, first, stop)  t = Concat<axis=0>(s, part)
        }}>"""
    ),
    "if on the counter": model_of(
        f"""y = Loop(three, "") <body = l ({ITER}) => (bool on, float[] v) {{
            on = Identity(go)  second = Equal(i, one)  v = If{BRANCHES}(second)
        }}>"""
    ),
    "scan with an if on data": model_of(
        """start = ReduceSum<keepdims=0>(w, first)
        y, z = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[-1],
            body = b (float[] s, float[] r) => (float[] t, float[] u) {
                total = ReduceSum<keepdims=0>(r)  positive = Greater(total, naught)
                t = If(positive) <then_branch = c () => (float[] v) { v = Add(s, r) },
                                  else_branch = d () => (float[] v) { v = Identity(s) }>
                u = Neg(t) }>""",
        outputs="y z",
    ),
}

SWITCHED = model_of(f"chosen = Equal(mode, one)  y = If{BRANCHES}(chosen)", ", int64 mode")
COUNTED = model_of(
    f"""y, z = Loop(trips, going, x) <
        body = b ({ITER}, float[] s) => (bool on, float[] t, float[] u) {{
        on = Identity(go)  t = MatMul(s, w)  u = Neg(s)
    }}>""",
    ", int64 trips, bool going",
    "y z",
)


@pytest.fixture
def compilations(monkeypatch):
    """Every lowering that succeeds."""
    found = []

    def counting(*arguments, **options):
        found.append(lower(*arguments, **options))
        return found[-1]

    monkeypatch.setattr("preheat.compiler.frontend.onnx.lower", counting)
    return found


@pytest.mark.parametrize("name", [*PLANNED, *ON_HOST])
def test_matches_onnxruntime(provider, name):
    model = (PLANNED | ON_HOST)[name]
    session = open_session(model, provider)
    for rows, sign in [(3, 1), (3, -1), (2, 1), (1, 1)]:
        feeds = {"x": sign * noise(rows, 4)}
        assert_close(session.run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("name", PLANNED)
def test_regular_control_flow_is_one_graph_that_the_oracle_runs(name):
    feeds = feeds_of(5)
    lowered = lower(read_model(PLANNED[name]), feeds)
    outputs = oracle.run(lowered.graph, feeds, lowered.signature.bind(feeds))
    assert_close(outputs, reference(PLANNED[name], feeds))


@pytest.mark.parametrize("name", ON_HOST)
def test_irregular_control_flow_is_left_to_the_host(name):
    with pytest.raises(NeedsHost):
        lower(read_model(ON_HOST[name]), feeds_of(3))


def test_work_that_never_changes_leaves_the_loop():
    plan = plan_for(
        model_of(
            f"""y = Loop(three, "", x) <body = b ({ITER}, float[] s) => (bool on, float[] t) {{
                on = Identity(go)  p = MatMul(x, w)  e = Exp(p)  t = Mul(s, e)
            }}>"""
        )
    )
    (repeat,) = plan.repeats
    assert [plan.steps[number].nodes for number in repeat.steps] == [(("Loop", "y"), ("Mul", "t"))]


def test_a_switch_compiles_only_the_branch_that_it_takes():
    kinds = [
        [step.kind for step in plan_for(SWITCHED, feeds=feeds_of(2, mode=mode)).steps]
        for mode in (0, 1)
    ]
    assert kinds == [["pointwise"], ["matmul"]]


def test_a_switch_that_keeps_changing_stops_compiling(compilations):
    session = open_session(SWITCHED, CPU)
    for mode in [*range(30, -1, -1), 1, 30]:
        feeds = feeds_of(2, mode=mode)
        assert_close(session.run(None, feeds), reference(SWITCHED, feeds))
    assert len(compilations) == engine.MAX_SWITCHED_VARIANTS + 3


def test_data_is_never_compiled_in_and_a_branch_compiles_when_taken(compilations):
    session = open_session(ON_HOST["if on data"], CPU)
    for scale in range(1, 6):
        session.run(None, {"x": np.full((2, 4), scale, np.float32)})
    assert len(compilations) == 3
    session.run(None, {"x": np.full((2, 4), -1, np.float32)})
    assert len(compilations) == 4
    assert not any(lowered.pinned for lowered in compilations)


def test_slicing_by_the_counter_does_not_compile_every_iteration(compilations):
    model, feeds = ON_HOST["growing state"], feeds_of(40)
    assert_close(run(model, feeds, CPU), reference(model, feeds))
    assert len(compilations) < 8


@pytest.mark.parametrize(("trips", "going"), [(0, True), (-2, True), (3, False)])
def test_no_iterations_give_the_initial_state_and_an_empty_stack(provider, trips, going):
    feeds = feeds_of(2, trips=trips, going=going)
    y, z = run(COUNTED, feeds, provider)
    assert_close([y, z], [feeds["x"], np.empty((0, 2, 4), np.float32)])
    assert not np.shares_memory(y, feeds["x"])


@pytest.mark.parametrize("trips", [1, 4])
def test_trip_count_from_an_input(provider, trips):
    feeds = feeds_of(2, trips=trips, going=True)
    assert_close(run(COUNTED, feeds, provider), reference(COUNTED, feeds))


@pytest.mark.parametrize(
    "model",
    [PLANNED["scan along other axes, backwards"], ON_HOST["scan with an if on data"]],
    ids=["planned", "on the host"],
)
def test_scanning_nothing_gives_the_initial_state(provider, model):
    y, z = run(model, feeds_of(0), provider)
    assert_close(y, CONSTANTS["w"].sum(0))
    assert z.size == 0


def test_a_default_input_reaches_a_branch():
    model = model_of(f"{ON_SIGN} y = If{BRANCHES}(positive)", ", float[4, 4] w")
    session, x = open_session(model, CPU), np.ones((2, 4), np.float32)
    for feeds in ({"x": x}, {"x": x, "w": noise(4, 4, seed=1)}, {"x": x}):
        assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_body_may_shadow_a_name(provider):
    model = model_of(
        f"""s = Loop(three, "", x) <body = b ({ITER}, float[] x) => (bool on, float[] y) {{
            on = Identity(go)  y = Add(x, x)
        }}>  y = Sub(s, x)"""
    )
    feeds = feeds_of(2)
    assert_close(run(model, feeds, provider), [7 * feeds["x"]])


def test_a_function_may_hold_control_flow(provider):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float[2, 4] x) => (float[] y) {
            a = local.Leak<slope=0.5>(x)  y = local.Leak<slope=0.1>(a) }
        <domain: "local", opset_import: ["": 20]>
        Leak <slope> (v) => (out) {
            total = ReduceSum<keepdims=0>(v)  some = Cast<to=9>(total)
            out = If(some) <
                then_branch = a () => (float[] t) { t = LeakyRelu<alpha: float = @slope>(v) },
                else_branch = b () => (float[] t) { t = Exp(v) }>
        }"""
    ).SerializeToString()
    feeds = feeds_of(2)
    assert_close(run(model, feeds, provider), reference(model, feeds))


def test_unsupported_operators_in_subgraphs_are_listed_with_the_rest():
    model = model_of(
        """d = a.Odd(w)  y = If(yes) <then_branch = a () => (float[] t) { t = Identity(x) },
                                    else_branch = b () => (float[] t) { t = other.Mystery(x) }>"""
    )
    with pytest.raises(errors.NotImplemented, match=r"(?s)Odd.*Mystery"):
        open_session(model, CPU)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"y, z = If{BRANCHES}(yes)", "has 1 outputs, but needs 2"),
        (
            f"y = If{BRANCHES.replace('(x, bias)', '(x, nowhere)')}(yes)",
            "nothing defines .*nowhere",
        ),
        (f"y = If{BRANCHES.replace('(x, w)', '(x, one)')}(yes)", r"^Invalid node 't' \(MatMul\)"),
        (
            (
                "y = Loop(one, yes, x) <body = b (int64 i) => (bool on, float[] t) {"
                " on = Not(yes) t = Neg(x) }>"
            ),
            "has 1 inputs, but needs 3",
        ),
    ],
)
def test_a_faulty_subgraph_is_named(body, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        open_session(model_of(body), CPU)


def test_results_of_different_shapes_cannot_be_stacked():
    model = model_of(
        f"""z, y = Loop(three, "", x) <
            body = b ({ITER}, float[] s) => (bool on, float[] t, float[] u) {{
            on = Identity(go)  t = Concat<axis=0>(s, x)  u = Neg(t)
        }}>"""
    )
    with pytest.raises(errors.InvalidArgument, match="cannot stack"):
        run(model, feeds_of(2), CPU)


@pytest.mark.parametrize(
    ("command", "model", "expected"),
    [
        (["explain"], PLANNED["nested loops"], "run 3 times"),
        (["explain"], ON_HOST["while"], "Segment 2"),
        (["run", "--device", "cpu"], ON_HOST["while"], "Output"),
        (["bench", "--device", "cpu", "--seconds", "0"], SWITCHED, "p50"),
    ],
    ids=["explain a loop", "explain segments", "run", "bench"],
)
def test_commands_make_up_inputs(tmp_path, command, model, expected):
    (tmp_path / "model.onnx").write_bytes(model)
    result = CliRunner().invoke(app, [*command, str(tmp_path / "model.onnx")])
    assert result.exit_code == 0, result.output
    assert expected in result.output

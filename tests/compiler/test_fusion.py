"""What shares a kernel, what is stored and where. All of it is counted, and none of it timed."""

import numpy as np
import onnx
import pytest

from preheat.plan import Space
from tests.support.layers import LAYERS
from tests.support.models import (
    CPU,
    assert_close,
    noise,
    parse_model,
    plan_for,
    random_feeds,
    reference,
    run,
)

CONSTANTS = {
    **{name: noise(32, 32, scale=0.2, seed=n) for n, name in enumerate(["w", "wk", "wv"])},
    "b": noise(32),
    "last": [-1],
    "first": [0],
    "heads": [0, 4, 8],
}

# The kernels that each needs, and its body.
CASES = {
    "elementwise chain": ("pointwise", "a = Add(x, b)  g = Gelu(a)  y = Mul(g, x)"),
    "views": ("pointwise", "r = Reshape(x, heads)  t = Transpose(r)  f = Flatten(t)  y = Exp(f)"),
    "concat": ("pointwise", "e = Exp(x)  c = Concat<axis=1>(e, x)  y = Relu(c)"),
    "softmax": ("reduction", "a = Add(x, b)  y = Softmax(a)"),
    "norm": ("reduction", "a = Add(x, x)  n = LayerNormalization(a, b, b)  y = Gelu(n)"),
    "norm in pieces": (
        "reduction",
        """mean = ReduceMean(x, last)  d = Sub(x, mean)  s = Mul(d, d)  var = ReduceMean(s, last)
        root = Sqrt(var)  y = Div(d, root)""",
    ),
    "epilogue": ("matmul", "p = MatMul(x, w)  s = Add(p, b)  g = Gelu(s)  y = Add(g, x)"),
    "head split": (
        "matmul",
        "p = MatMul(x, w)  h = Reshape(p, heads)  t = Transpose(h)  y = Flatten(t)",
    ),
    "transposed operand": ("matmul", "t = Transpose(x)  y = MatMul(w, t)"),
    "computed operand": ("pointwise matmul", "e = Tanh(x)  y = MatMul(e, w)"),
    "norm after matmul": ("matmul reduction", "p = MatMul(x, w)  y = Softmax(p)"),
    "two directions": ("reduction reduction", "s = Softmax(x)  y = ReduceSum(s, first)"),
    "sibling matmuls": (
        "matmul attention",
        """p = MatMul(x, w)  q = Add(p, b)  k = MatMul(x, wk)  v = MatMul(x, wv)
        kt = Transpose(k)  qk = MatMul(q, kt)  a = Softmax(qk)  y = MatMul(a, v)""",
    ),
    "siblings with epilogues": (
        "matmul matmul",
        "p = MatMul(x, w)  gate = Sigmoid(p)  up = MatMul(x, wk)  y = Mul(gate, up)",
    ),
}


def model_of(body):
    return parse_model(f"f (float[n, 32] x) => (float[?, ?] y) {{ {body} }}", CONSTANTS)


def kinds(plan):
    return [step.kind for step in plan.steps]


@pytest.mark.parametrize("name", CASES)
def test_kernel_count(name):
    expected, body = CASES[name]
    plan = plan_for(model_of(body))
    assert kinds(plan) == expected.split()
    assert bool(plan.slots) == (len(plan.steps) > 1)


@pytest.mark.parametrize("name", CASES)
def test_fused_kernels_match_onnx_runtime(provider, name):
    model = model_of(CASES[name][1])
    feeds = random_feeds(model, n=19)
    assert_close(run(model, feeds, provider), reference(model, feeds))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (CASES["norm after matmul"][1], "works in tiles"),
        (CASES["two directions"][1], "splits among blocks"),
        ("p = MatMul(x, w)  r = Concat<axis=0>(p, p)  y = Exp(r)", "other lanes"),
    ],
)
def test_refusal_says_why(body, reason):
    first, second = plan_for(model_of(body)).steps
    assert first.refusals == ()
    assert reason in second.refusals[0]


def test_one_kernel_writes_several_outputs():
    (step,) = plan_for(LAYERS["pointwise"].model()).steps
    assert sum(buffer.space is Space.OUTPUT for buffer in step.launches[0].buffers) == 2


def stack(layers):
    body = "".join(
        f"""p{i} = MatMul(x{i}, w{i})  g{i} = Gelu(p{i})  s{i} = Add(g{i}, x{i})
        x{i + 1} = LayerNormalization(s{i}, gain{i}) """
        for i in range(layers)
    )
    constants = {f"w{i}": noise(96, 96, scale=0.1, seed=i) for i in range(layers)}
    constants |= {f"gain{i}": noise(96, seed=i) for i in range(layers)}
    return parse_model(f"f (float[n, 96] x0) => (float[n, 96] x{layers}) {{ {body} }}", constants)


def test_twelve_layers_need_no_more_kernels_or_scratch_than_three():
    few, many = plan_for(stack(3)), plan_for(stack(12))
    assert kinds(many) == ["matmul", "reduction"] * 12
    assert set(many.kernels) == set(few.kernels)
    assert len(many.slots) == len(few.slots) == 2


def test_no_kernel_writes_a_slot_that_it_reads():
    for step in plan_for(stack(12)).steps:
        buffers = step.launches[0].buffers
        assert len(set(buffers)) == len(buffers)


def test_reused_slots_keep_results_right(provider):
    model = stack(4)
    feeds = random_feeds(model, n=5)
    assert_close(run(model, feeds, provider), reference(model, feeds))


def test_convolutions_stay_channels_last_after_one_copy():
    model = parse_model(
        """f (float[n, 16, h, w] x) => (float[n, 16, ?, ?] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, wide)  r = Relu(a)
            m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
            b = Conv<pads=[1, 1, 1, 1]>(m, wide)  normed = BatchNormalization(b, c, c, c, c)
            s = Add(normed, m)  d = Conv<group=16>(s, thin)  y = Conv(d, point)
        }""",
        {
            "wide": noise(16, 16, 3, 3),
            "thin": noise(16, 1, 3, 3),
            "point": noise(16, 16, 1, 1),
            "c": np.ones(16, np.float32),
        },
    )
    plan = plan_for(model)
    assert kinds(plan) == ["pointwise", "convolution"] * 3
    # A pointwise kernel's summary lists its loops, innermost last.
    assert all(step.launches[0].summary.split(";")[0].endswith(" x 16") for step in plan.steps[::2])


def test_an_exported_group_norm_reads_its_map_twice_and_by_channels():
    model = parse_model(
        """norm (float[n, 8, 24, 24] x) => (float[n, 8, 24, 24] y) {
            rows = Reshape(x, groups)  normal = InstanceNormalization(rows, gain, gain)
            size = Shape(x)  y = Reshape(normal, size)
        }""",
        {"groups": [0, 2, -1], "gain": noise(2)},
    )
    problems = [step.launches[0].summary.split(";")[0] for step in plan_for(model).steps]
    assert problems == ["40*s0 rows of 128", "2*s0 rows of 20", "s0 x 8 x 24 x 24"]


def test_a_window_far_larger_than_its_map_costs_no_more_than_the_map():
    model = parse_model("""pool (float[1, 8, 9, 9] x) => (float[1, 8, 1, 1] y) {
        y = AveragePool<kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1>(x)
    }""")
    assert plan_for(model).steps[0].launches[0].summary.startswith("8 rows of 81;")


def test_a_wide_pool_folds_one_axis_at_a_time():
    model = parse_model("""pool (float[1, 8, 20, 20] x) => (float[1, 8, 20, 20] y) {
        y = MaxPool<kernel_shape=[13, 13], pads=[6, 6, 6, 6]>(x)
    }""")
    assert kinds(plan_for(model)) == ["pointwise", "pointwise"]


def test_names_from_the_model_never_reach_the_source():
    model = onnx.load_from_string(LAYERS["embedding"].model())
    graph, mark = model.graph, "quokka'\n"
    for node in graph.node:
        node.name = mark + node.op_type
        node.input[:], node.output[:] = ([mark + x for x in xs] for xs in (node.input, node.output))
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = mark + value.name
    for axis in graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = mark + axis.dim_param
    renamed = plan_for(model.SerializeToString())
    assert renamed.kernels == plan_for(LAYERS["embedding"].model()).kernels


def test_rounding_to_tf32_leaves_no_bias(cuda):
    """Dropping the low bits of both operands would shrink every result by 7e-4."""
    weights = np.abs(noise(256, 64))
    model = parse_model(
        "f (float[n, 256] x) => (float[n, 64] y) { a = Abs(x)  y = MatMul(a, w) }", {"w": weights}
    )
    feeds = random_feeds(model, n=64)
    (got,) = run(model, feeds, cuda, use_tf32=True)
    assert abs(np.mean(got / (np.abs(feeds["x"], dtype=np.float64) @ weights)) - 1) < 3e-5


def test_residual_is_rounded_for_the_matmul_and_exact_for_its_other_readers(cuda):
    weights = np.abs(noise(256, 64))
    model = parse_model(
        """f (float[n, 256] x) => (float[n, 64] y, float[n, 256] rest) {
            a = Abs(x)  y = MatMul(a, w)
            top = ReduceMax(y)  zero = Sub(top, top)  rest = Add(a, zero)
        }""",
        {"w": weights},
    )
    feeds = random_feeds(model, n=64)
    got, rest = run(model, feeds, cuda, use_tf32=True)
    assert abs(np.mean(got / (np.abs(feeds["x"], dtype=np.float64) @ weights)) - 1) < 3e-5
    np.testing.assert_array_equal(rest, np.abs(feeds["x"]))


def test_residual_keeps_extreme_values_under_tf32(cuda):
    model = parse_model(
        """f (float[n, 1] x) => (float[n, 256] y) {
            a = Neg(x)  product = MatMul(a, w)  y = Add(product, a)
        }""",
        {"w": np.float32([[0, 2.0**-60] * 128])},
    )
    x = np.float32([[np.finfo(np.float32).max], [-3.4e38], [np.nan], [1e-45], [1 + 2.0**-11], [0]])
    (got,) = run(model, {"x": x}, cuda, use_tf32=True)
    np.testing.assert_array_equal(got, np.broadcast_to(-x, got.shape))


def test_operand_that_is_also_an_output_keeps_all_its_bits(cuda):
    model = parse_model(
        "f (float[n, 32] x) => (float[n, 32] a, float[n, 32] y) { a = Abs(x)  y = MatMul(a, w) }",
        CONSTANTS,
    )
    feeds = random_feeds(model, n=4)
    np.testing.assert_array_equal(run(model, feeds, cuda, use_tf32=True)[0], np.abs(feeds["x"]))


def test_rounding_to_tf32_keeps_extreme_values(cuda):
    model = parse_model(
        "f (float[n, 1] x) => (float[n, 256] y) { a = Neg(x)  y = MatMul(a, w) }",
        {"w": np.float32([[0.5, 0.25] * 128])},
    )
    x = np.float32([[np.finfo(np.float32).max], [np.inf], [np.nan]])
    assert_close(
        run(model, {"x": x}, cuda, use_tf32=True), [-x * np.float32([0.5, 0.25] * 128)], 1e-3
    )


def many_inputs(count, body, kind="float", output="float"):
    inputs = ", ".join(f"{kind}[n, 2] x{n}" for n in range(count))
    return parse_model(f"wide ({inputs}) => ({output}[?, ?] y) {{ {body} }}")


def names(count, stem="x"):
    return ", ".join(f"{stem}{n}" for n in range(count))


def balanced_sum(count):
    sums = (f"x{count + n} = Add(x{2 * n}, x{2 * n + 1})" for n in range(count - 1))
    return many_inputs(count, f"{'  '.join(sums)}  y = Relu(x{2 * count - 2})")


def concat_of_products(count):
    products = "  ".join(f"p{n} = Mul(x{n}, x{count - 1 - n})" for n in range(count // 2))
    return many_inputs(count, f"{products}  y = Concat<axis=1>({names(count // 2, 'p')})")


def checked_divisions(count):
    """Two buffers, but an error flag for each node."""
    steps = "  ".join(f"d{n} = Mod(s{n}, x1)  s{n + 1} = Add(d{n}, x0)" for n in range(count))
    return many_inputs(2, f"s0 = Neg(x0)  {steps}  y = Neg(s{count})", "int32", "int32")


WIDE = {
    "concat": lambda count: many_inputs(count, f"y = Concat<axis=1>({names(count)})"),
    "sum": lambda count: many_inputs(count, f"y = Sum({names(count)})"),
    "balanced sum": balanced_sum,
    "concat of products": concat_of_products,
    "checked divisions": checked_divisions,
}


@pytest.mark.integration
@pytest.mark.parametrize("name", WIDE)
def test_no_kernel_has_hundreds_of_parameters(name):
    plan = plan_for(WIDE[name](600), "sm_60")
    assert max(len(kernel.parameters) for kernel in plan.kernels) < 100
    assert len(plan.steps) < 40


@pytest.mark.parametrize("name", WIDE)
def test_work_that_is_split_for_its_operands_gives_the_same_result(name, provider):
    model = WIDE[name](100)
    feeds = {name: x + 1 for name, x in random_feeds(model, n=3).items()}
    assert_close(run(model, feeds, provider), reference(model, feeds))


def test_a_long_mean_of_float16_does_not_overflow_between_kernels():
    model = many_inputs(100, f"y = Mean({names(100)})", "float16", "float16")
    large = np.full((3, 2), 4096, np.float16)
    assert_close(run(model, {f"x{n}": large for n in range(100)}, CPU), [large])


@pytest.mark.parametrize(("columns", "kernels"), [(32, 1), (33, 2)])
def test_a_second_copy_of_ragged_rows_is_no_epilogue(provider, columns, kernels):
    text = """g (float[n, 32] x) => (float[?, ?] y, float[?, ?] z) {
        y = MatMul(x, w)  z = Identity(y)
    }"""
    model = parse_model(text, {"w": noise(32, columns)})
    assert len(plan_for(model).steps) == kernels
    feeds = random_feeds(model, n=5)
    assert_close(run(model, feeds, provider), reference(model, feeds))


@pytest.mark.parametrize("rows", ["1", "n"])
@pytest.mark.parametrize("bias_shape", [(32,), (1, 1, 32)])
def test_projections_of_one_input_are_one_matmul_whatever_their_bias_looks_like(rows, bias_shape):
    model = parse_model(
        f"""g (float[{rows}, 1, 32] x) => (float[{rows}, 1, 1] y) {{
            p = MatMul(x, w)  q = Add(p, b)  k = MatMul(x, wk)
            t = Transpose<perm=[0, 2, 1]>(k)  y = MatMul(q, t)
        }}""",
        CONSTANTS | {"b": noise(*bias_shape)},
    )
    assert len(plan_for(model).steps) == 2
    feeds = random_feeds(model, n=3)
    assert_close(run(model, feeds, CPU), reference(model, feeds))

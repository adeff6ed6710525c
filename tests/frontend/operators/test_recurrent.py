"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

from preheat import errors
from tests.support.isolated import run_every_size_class
from tests.support.models import (
    assert_close,
    noise,
    open_session,
    parse_model,
    plan_for,
    reference,
    run,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, HIDDEN = 5, 6
BOTH = 'direction="bidirectional"'


class Layer:
    """One operator, with those of its optional operands that `given` names."""

    def __init__(self, op, attributes="", given="b h c", dtype=np.float32):
        self.directions, self.dtype = 1 + (BOTH in attributes), dtype
        order = ["b", "lengths", "h", "c", "p"][: 5 if op == "LSTM" else 3]
        self.given = [name for name in order if name in given.split()]
        operands = ", ".join(name if name in self.given else '""' for name in order)
        kind = "float" if dtype == np.float32 else "float16"
        inputs = [f"{kind}[?, ?, {FEATURES}] x"]
        inputs += [f"{kind}[?, ?, {HIDDEN}] {name}" for name in self.given if name in "hc"]
        inputs += ["int32[?] lengths"] * ("lengths" in self.given)
        outputs = ["y", "last_h", "last_c"][: 3 if op == "LSTM" else 2]
        width = GATES[op] * HIDDEN
        shapes = {
            "w": (width, FEATURES),
            "r": (width, HIDDEN),
            "b": (2 * width,),
            "p": (3 * HIDDEN,),
        }
        self.model = parse_model(
            f"""layer ({", ".join(inputs)})
                => ({", ".join(f"{kind}[] {name}" for name in outputs)}) {{
                {", ".join(outputs)}
                    = {op}<hidden_size={HIDDEN}{attributes and ", "}{attributes}>
                    (x, w, r, {operands})
            }}""",
            {
                name: noise(self.directions, *shape, scale=0.4, dtype=dtype)
                for name, shape in shapes.items()
                if name in ("w", "r", *self.given)
            },
        )

    def feeds(self, steps, batch):
        feeds = {"x": noise(steps, batch, FEATURES, dtype=self.dtype)}
        for seed, name in enumerate(name for name in self.given if name in "hc"):
            feeds[name] = noise(self.directions, batch, HIDDEN, seed=seed, dtype=self.dtype)
        if "lengths" in self.given:
            feeds["lengths"] = np.resize(np.array([steps - 1, steps, 0, 1], np.int32), batch)
        return feeds


CASES = [
    *((op, "", "") for op in GATES),
    *((op, 'direction="reverse"', "b h c") for op in GATES),
    *((op, BOTH, "b lengths h c") for op in GATES),
    *((op, "clip=0.5", "b h c") for op in GATES),
    ("RNN", f'{BOTH}, activations=["Relu", "Softsign"]', "b"),
    ("RNN", 'activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1]', "h"),
    ("GRU", f"{BOTH}, linear_before_reset=1", "b lengths h"),
    ("GRU", "linear_before_reset=1", ""),
    (
        "GRU",
        'activations=["HardSigmoid", "Elu"], activation_alpha=[0.3, 0.7], activation_beta=[0.4]',
        "b",
    ),
    ("LSTM", BOTH, "b h c p"),
    ("LSTM", "clip=0.5", "c p"),
    ("LSTM", "input_forget=1", "b h c p"),
    (
        "LSTM",
        (
            'activations=["Sigmoid", "LeakyRelu", "ScaledTanh"],'
            " activation_alpha=[0.2, 1.5], activation_beta=[0.6]"
        ),
        "b c",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_one_variant_matches_onnxruntime_at_every_length(provider, case):
    layer = Layer(*case)
    session = open_session(layer.model, provider)
    for steps, batch in [(3, 4), (2, 1), (1, 2)]:
        feeds = layer.feeds(steps, batch)
        assert_close(session.run(None, feeds), reference(layer.model, feeds))
    assert len(session._engine.variants) == 1


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout_only_moves_axes(provider, op):
    usual = Layer(op, BOTH, "b lengths h c")
    feeds = usual.feeds(3, 2)
    y, *states = reference(usual.model, feeds)
    swapped = {name: x if name == "lengths" else x.swapaxes(0, 1) for name, x in feeds.items()}
    got = run(Layer(op, f"{BOTH}, layout=1", "b lengths h c").model, swapped, provider)
    assert_close(got, [np.moveaxis(y, 2, 0), *(x.swapaxes(0, 1) for x in states)])


def test_half_precision_stays_close_to_single(provider):
    single, half = Layer("LSTM"), Layer("LSTM", dtype=np.float16)
    want = [x.astype(np.float16) for x in reference(single.model, single.feeds(4, 2))]
    assert_close(run(half.model, half.feeds(4, 2), provider), want, 4e-3)


def test_no_steps_leave_the_state_alone(provider):
    layer = Layer("LSTM", BOTH)
    feeds = layer.feeds(0, 2)
    empty = np.empty((0, 2, 2, HIDDEN), np.float32)
    assert_close(run(layer.model, feeds, provider), [empty, feeds["h"], feeds["c"]])


@pytest.mark.parametrize("length", [-1, 4])
def test_impossible_sequence_length_is_refused(provider, length):
    layer = Layer("GRU", given="lengths")
    feeds = layer.feeds(3, 2) | {"lengths": np.array([1, length], np.int32)}
    with pytest.raises(errors.InvalidArgument, match="sequence_lens"):
        run(layer.model, feeds, provider)


def test_state_of_another_batch_is_refused(provider):
    layer = Layer("GRU")
    with pytest.raises(errors.InvalidArgument, match="initial state"):
        run(layer.model, layer.feeds(3, 2) | {"h": noise(1, 3, HIDDEN)}, provider)


def test_kernels_stay_inside_their_buffers(cuda):
    layer = Layer("LSTM", BOTH, "b lengths h c")
    for feeds, outputs in run_every_size_class(layer.model, [layer.feeds(3, 2)]):
        assert_close(outputs, reference(layer.model, feeds))


@pytest.mark.parametrize(
    ("op", "attributes", "kinds"),
    [
        ("RNN", "", ["matmul"]),
        ("GRU", "", ["matmul", "pointwise", "matmul"]),
        ("GRU", "linear_before_reset=1", ["matmul", "pointwise"]),
        ("LSTM", "", ["matmul", "pointwise"]),
    ],
)
def test_a_step_takes_few_kernels(op, attributes, kinds):
    plan = plan_for(Layer(op, attributes).model)
    (repeat,) = plan.repeats
    assert [plan.steps[number].kind for number in repeat.steps] == kinds


def test_a_single_step_needs_no_loop():
    model = parse_model(
        "cell (float[1, batch, 4] x) => (float[] y) { y = RNN<hidden_size=4>(x, w, w) }",
        {"w": noise(1, 4, 4)},
    )
    assert plan_for(model).repeats == ()


def test_a_wide_state_that_is_not_whole_vectors_keeps_its_place(cuda):
    model = parse_model(
        "layer (float[3, 1, 2] x) => (float[3, 1, 1, 257] y) { y = RNN<hidden_size=257>(x, w, r) }",
        {"w": noise(1, 257, 2), "r": noise(1, 257, 257, scale=0.05)},
    )
    feeds = {"x": noise(3, 1, 2)}
    assert_close(run(model, feeds, cuda), reference(model, feeds))

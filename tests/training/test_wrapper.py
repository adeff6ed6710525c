"""A training script should not be able to tell the wrapper from its model."""

import copy
import inspect
import io
import pkgutil
import tomllib

import pytest
import torch
from torch import nn

from preheat import dims
from preheat.errors import InvalidArgument
from preheat.plan import GpuTarget
from preheat.training import ORTModule, backend
from tests.support.paths import ROOT
from tests.training.support import (
    TOLERANCE,
    VOCABULARY,
    Calls,
    Decoder,
    assert_same_gradients,
    distance,
    eager_and_wrapped,
    graph_count,
    left_to_pytorch,
    tokens,
)


def test_it_shares_the_models_state_and_class():
    model = Decoder()
    wrapped = ORTModule(model)
    assert wrapped.module is model is ORTModule(wrapped).module
    assert isinstance(wrapped, ORTModule)
    assert isinstance(wrapped, Decoder)
    assert [*wrapped.state_dict()] == [*model.state_dict()]
    assert all(a is b for a, b in zip(wrapped.parameters(), model.parameters(), strict=True))
    assert inspect.signature(wrapped.forward) == inspect.signature(model.forward)
    assert "labels" in inspect.signature(type(wrapped).forward).parameters
    wrapped.load_state_dict((other := Decoder()).state_dict())
    wrapped.eval().double()
    assert not model.training
    assert model.out.bias.equal(other.out.bias.double())
    wrapped.forward = print
    assert model.forward != print


def test_copies_are_wrapped_and_independent():
    wrapped = ORTModule(Decoder())
    torch.save(wrapped, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (copy.deepcopy(wrapped), loaded):
        assert isinstance(other, ORTModule)
        assert other.out.weight.equal(wrapped.out.weight)
        assert other.out.weight is other.module.out.weight is not wrapped.out.weight


@pytest.mark.parametrize("thing", [print, nn.DataParallel(nn.ReLU())])
def test_what_cannot_be_wrapped_is_named(thing):
    with pytest.raises(TypeError, match=type(thing).__name__):
        ORTModule(thing)


def test_accumulation_frozen_weights_hooks_and_evaluation(best_device):
    model = Decoder().to(best_device)
    model.norm.requires_grad_(False)
    eager, wrapped = eager_and_wrapped(model)
    calls = []
    wrapped.register_forward_hook(lambda *_: calls.append(1))
    batches = [tokens(rows, length, best_device) for rows, length in ((3, 7), (3, 7), (2, 40))]
    for each in (eager, wrapped):
        # All the forward passes come first, so that none may reuse another's memory.
        for loss in [each(ids, labels=ids)["loss"] for ids in batches]:
            loss.backward()
    assert_same_gradients(wrapped, eager)
    assert (len(calls), graph_count(wrapped)) == (3, 1)
    with torch.no_grad():
        ours, theirs = (each.eval()(batches[0])["logits"] for each in (wrapped, eager))
    assert not ours.requires_grad
    assert distance(ours, theirs) < TOLERANCE


@pytest.mark.parametrize(
    ("either_device", "dtype"),
    [("cpu", torch.bfloat16), ("cuda", torch.bfloat16), ("cuda", torch.float16)],
    indirect=["either_device"],
)
def test_autocast_and_a_scaler(either_device, dtype, bound):
    eager, wrapped = eager_and_wrapped(Decoder().to(either_device))
    ids = tokens(device=either_device)
    for model in (eager, wrapped):
        scaler = torch.amp.GradScaler(either_device, init_scale=128)
        with torch.autocast(either_device, dtype):
            given = model(ids, labels=ids)
        assert given["logits"].dtype is dtype
        scaler.scale(given["loss"]).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_same_gradients(wrapped, eager, 8 * torch.finfo(dtype).eps)
    assert not left_to_pytorch(wrapped)
    for part, sizes in bound:
        if isinstance(part.plan.target, GpuTarget):  # A CPU's matmuls take only float32.
            stored = [dims.evaluate(need, sizes) for slot in part.plan.slots for need in slot]
            assert 4 * ids.numel() * VOCABULARY not in stored, "float32 logits"


@pytest.mark.parametrize("kind", ["plain", "changes an input", "gives views"])
def test_only_what_a_gradient_reaches_gets_one(kind):
    def heads(x, *, a, b):
        if kind == "changes an input":
            x.mul_(2)
        y = (x * b).tanh()
        return (x * a).sum(), *((y[1:], y[:1], x[0]) if kind == "gives views" else (y,)), x > 0

    eager, wrapped = eager_and_wrapped(Calls(heads, a=torch.randn(4), b=torch.randn(4)))
    x = torch.randn(3, 4)
    for used in ([0], [1], [0, 1]):
        for model in (eager, wrapped):
            model.zero_grad()
            results = model(x.clone())
            sum(results[position].sum() for position in used).backward()
        assert_same_gradients(wrapped, eager)


@pytest.mark.parametrize("changes_input", [False, True])
def test_an_unused_result_may_be_infinite_or_complex(changes_input):
    def heads(x, *, weight):
        if changes_input:
            x.mul_(2)
        used, unused = (y := x * weight).chunk(2, 1)
        spectrum = torch.fft.rfft(y)
        return used.sum() + spectrum.abs().sum(), (y * 0).log(), (unused * 0).log(), spectrum

    eager, wrapped = eager_and_wrapped(Calls(heads, weight=torch.randn(4)))
    x = torch.randn(3, 4)
    for model in (eager, wrapped):
        model(x.clone())[0].backward()
    assert_same_gradients(wrapped, eager)


def test_a_changed_input_passes_on_its_gradient():
    def scale(x, *, a, b):
        x.mul_(a)
        return b.sin()

    eager, wrapped = eager_and_wrapped(Calls(scale, a=torch.randn(4), b=torch.randn(4)))
    leaves = [torch.ones(3, 4, requires_grad=True) for _ in range(2)]
    for model, leaf in zip((eager, wrapped), leaves, strict=True):
        model(x := leaf * 2)
        x.square().sum().backward()
    assert_same_gradients(wrapped, eager)
    assert distance(leaves[1].grad, leaves[0].grad) < TOLERANCE


def test_a_gradient_may_be_sparse_or_have_no_memory():
    eager, wrapped = eager_and_wrapped(
        Calls(lambda x, *, weight: (x * weight).sin(), weight=torch.randn(4))
    )
    x = torch.randn(3, 4)
    for model in (eager, wrapped):
        nn.functional.embedding(torch.tensor([1]), model(x), sparse=True).sum().backward()
        model(x).sgn().sum().backward()
    assert_same_gradients(wrapped, eager)


def test_a_buffer_may_change_after_it_is_used():
    def normalised(x, variance, *, shift):
        y = (x + shift) * variance.rsqrt()
        variance.lerp_(x.square().mean(0), 0.5)
        return y

    eager, wrapped = eager_and_wrapped(Calls(normalised, shift=torch.randn(4)))
    x = torch.randn(3, 4)
    for model in (eager, wrapped):
        model(x, torch.full([4], 2.0)).sum().backward()
    assert_same_gradients(wrapped, eager)


def test_models_of_one_class_do_not_use_up_each_others_compilations():
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            (wrapped := ORTModule(Calls(torch.sin), strict=True))(torch.randn(3))
            assert graph_count(wrapped) == 1


def test_what_has_no_lowering_stays_with_pytorch_and_buffers_are_updated(best_device):
    layers = nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(6, 3)
    eager, wrapped = eager_and_wrapped(nn.Sequential(*layers).to(best_device))
    x = torch.randn(5, 2, 8).to(best_device)
    with torch.backends.cudnn.flags(enabled=False):
        for model in (eager, wrapped):
            model(x).square().sum().backward()
    assert_same_gradients(wrapped, eager)
    assert distance(wrapped[1].running_var, eager[1].running_var) < TOLERANCE
    assert "aten.convolution_backward.default" in left_to_pytorch(wrapped)
    shares = [float(word[:-1]) for word in wrapped.explain().split() if word.endswith("%")]
    assert sum(shares) == pytest.approx(100, abs=1)


def test_a_graph_break_and_a_result_that_shares_an_inputs_memory():
    def broken(x, *, weight):
        y = (x * weight).sin()
        return y * 2 if y.sum().item() > -1e9 else y, x[1:]

    eager, wrapped = eager_and_wrapped(Calls(broken, weight=torch.randn(4)))
    x = torch.randn(3, 4)
    for model in (eager, wrapped):
        result, part = model(x)
        result.sum().backward()
        assert part.data_ptr() == x[1].data_ptr()
    assert_same_gradients(wrapped, eager)


def test_a_gradient_that_would_be_wrong_is_an_error():
    wrapped, ids = ORTModule(Decoder(), strict=True), tokens()
    given = wrapped(ids, labels=ids)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(given["loss"], wrapped.out.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(given["loss"], given["logits"], create_graph=True)
    loss = wrapped(ids, labels=ids)["loss"]
    ids.zero_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_forward_hook_may_retain_the_gradient_of_a_result():
    class Network(torch.nn.Sequential):
        def forward(self, x):
            return (logits := self[0](x)), logits.sin().sum()

    grads, x = [], torch.randn(3, 4)
    for model in eager_and_wrapped(Network(torch.nn.Linear(4, 4))):
        model[0].register_forward_hook(lambda _module, _inputs, result: result.retain_grad())
        logits, loss = model(x)
        (loss + logits.sum()).backward()
        grads.append(logits.grad)
    assert distance(grads[1], grads[0]) < TOLERANCE


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    name = project["entry-points"]["torch_dynamo_backends"]["preheat"]
    assert pkgutil.resolve_name(name) is backend.preheat


def test_torch_compile_passes_options(builds):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.GELU()), torch.randn(2, 4)
    with torch.inference_mode():
        given = torch.compile(model, backend=backend.preheat, options={"strict": True})(x)
        assert distance(given, model(x)) < TOLERANCE
    assert len(builds) == 1
    with pytest.raises(InvalidArgument, match="no option 'fast'"):
        backend.preheat(None, [], options={"fast": True})


def test_a_class_that_wraps_each_subclasss_forward_does_not_wrap_the_wrappers():
    class Doubling(nn.Module):
        def __init_subclass__(cls):
            forward = cls.forward
            cls.forward = lambda self, x: 2 * forward(self, x)

    class Negation(Doubling):
        def forward(self, x):
            return -x

    assert ORTModule(Negation(), strict=True)(torch.ones(2)).tolist() == [-2, -2]


def test_the_wrapper_is_the_same_key_as_its_model():
    model = nn.Linear(2, 2)
    assert {model: "found"}[ORTModule(model)] == {ORTModule(model): "found"}[model]
    assert ORTModule(model) != nn.Linear(2, 2)

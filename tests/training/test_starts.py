"""What is kept for the next process, and what happens when compiling fails."""

import warnings

import pytest
import torch
from torch import nn

from preheat.engine import Backend
from preheat.errors import Fail
from preheat.training import ORTModule, tracing
from tests.training.support import (
    TOLERANCE,
    Calls,
    Decoder,
    assert_same_gradients,
    distance,
    eager_and_wrapped,
    tokens,
)


@pytest.fixture
def traced(monkeypatch):
    found, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *given: found.append(1) or trace(*given))
    return found


def fail_to_build(monkeypatch):
    def build(*_):
        raise Fail("The assembler is missing.")

    monkeypatch.setattr(Backend, "build", build)


def compare(model, *inputs, **options):
    torch.compiler.reset()
    model.zero_grad()
    eager, wrapped = eager_and_wrapped(model, **options)
    ours, theirs = wrapped(*inputs), eager(*inputs)
    assert distance(ours, theirs) < TOLERANCE
    (ours.square().sum() + theirs.square().sum()).backward()
    assert_same_gradients(wrapped, eager)
    return wrapped


def test_a_second_start_neither_traces_nor_compiles(traced, builds):
    model = nn.Sequential(nn.Linear(4, 3), nn.GELU())
    compare(model, torch.randn(5, 4))
    compare(model, torch.randn(9, 4))
    assert (len(traced), len(builds)) == (1, 2)
    model[0].bias.requires_grad_(False)
    compare(model, torch.randn(9, 4))
    with torch.autocast("cpu"):
        assert ORTModule(model, strict=True)(torch.randn(9, 4)).dtype is torch.bfloat16
    assert len(traced) == 3
    with torch.backends.cudnn.flags(enabled=False):  # It decides which operators are traced.
        compare(model, torch.randn(9, 4))
    assert len(traced) == 4


def test_stored_traces_bring_their_guards(traced):
    """The trace assumes that `x` has the four rows that are sliced."""

    def scaled(x, y, *, weight):
        return x.sum(0) * weight + (x[:4] * weight).sum(0) + y.sum(0)

    model = Calls(scaled, weight=torch.randn(3))
    compare(model, torch.randn(6, 3), torch.randn(5, 3))
    wrapped = compare(model, torch.randn(7, 3), torch.randn(8, 3))
    assert len(traced) == 1
    short = torch.randn(3, 3), torch.randn(8, 3)
    assert distance(wrapped(*short), model(*short)) < TOLERANCE
    assert len(traced) == 2


def test_a_graph_with_an_operator_of_the_users_is_traced_afresh(traced):
    @torch.library.custom_op("user::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    model = Calls(lambda x, *, weight: twice(x * weight).sin(), weight=torch.randn(3))
    for factor in (2, 3):
        twice.register_autograd(lambda _, grad, factor=factor: grad * factor)
        compare(model, torch.randn(4, 3))
    assert len(traced) == 2


def test_a_search_stores_its_results(cache_dir):
    compare(nn.Linear(32, 48, bias=False), torch.randn(16, 32), tune=True)
    assert any((cache_dir / "tuning").glob("*.entry"))


def test_pytorch_goes_on_after_one_warning(monkeypatch):
    fail_to_build(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrapped = compare(nn.Linear(4, 3), torch.randn(5, 4), strict=False)
        with torch.no_grad():
            wrapped(torch.randn(5, 4))
    assert sum("The assembler is missing" in str(x.message) for x in caught) == 1
    assert "The assembler is missing" in wrapped.explain()


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_strict_model_raises(monkeypatch, by_variable):
    fail_to_build(monkeypatch)
    if by_variable:
        monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")
    with pytest.raises(Fail, match="The assembler is missing"):
        ORTModule(nn.Linear(4, 3), strict=not by_variable)(torch.randn(5, 4))


def test_a_backward_pass_that_cannot_be_compiled_keeps_its_masks(monkeypatch):
    ids, model = tokens(), Decoder(0.3)
    failing, working = ORTModule(model), eager_and_wrapped(model)[1]
    losses = []
    for each in (failing, working):
        torch.manual_seed(2)
        losses.append(each(ids, labels=ids)["loss"])
    with monkeypatch.context() as patch:
        fail_to_build(patch)
        with pytest.warns(UserWarning, match="The assembler is missing"):
            losses[0].backward()
    losses[1].backward()
    assert_same_gradients(failing, working)
    failing(ids, labels=ids)["loss"].backward()


def test_a_fault_of_the_callers_is_reported_as_pytorch_would():
    wrapped = ORTModule(nn.Linear(4, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            wrapped(torch.randn(5, 6))
        wrapped(torch.randn(5, 4))
    assert "preheat" in wrapped.explain()

"""A bundle holds every branch that `preheat build` can reach, and the command lists the others."""

import numpy as np
import pytest

from preheat import InferenceSession
from preheat.cache import Store
from preheat.cli import main
from tests.support.models import assert_close, noise, parse_model, reference

MERGED_DECODER = """f (float[b, new] x, float[b, past] cache, float[b, total] mask,
    bool[1] use_cache) => (float[?, ?] y) {
    y = If(use_cache) <
        then_branch = a () => (float[?, ?] p) {
            all = Concat<axis=1>(cache, x)  p = Mul(all, mask)
        },
        else_branch = b () => (float[?, ?] q) { q = Add(x, mask) }>
}"""
ON_DATA = """f (float[n] x) => (float[?] y) {
    total = ReduceSum<keepdims=0>(x)  far = Constant<value=float {1000}>()
    up = Greater(total, far)
    z = If(up) <
        then_branch = a () => (float[?] p) {
            least = ReduceMin<keepdims=0>(x)
            all = Greater(least, far)
            p = If(all) <then_branch = c () => (float[?] r) { r = Concat<axis=0>(x, x) },
                         else_branch = d () => (float[?] s) { s = Abs(x) }>
        },
        else_branch = b () => (float[?] q) { q = Neg(x) }>
    y = Relu(z)
}"""
ON_A_SIZE = """f (float[n] x, float[n] z) => (float[?] y) {
    count = Size(x)  limit = Constant<value=int64 {100}>()
    long = Greater(count, limit)
    y = If(long) <then_branch = a () => (float[?] p) { p = Add(x, z) },
                  else_branch = b () => (float[?] q) { q = Mul(x, z) }>
}"""
ON_AN_INTEGER = """f (float[n] x, int64 rate) => (float[?] y) {
    usual = Constant<value=int64 {16000}>()
    is_usual = Equal(rate, usual)
    y = If(is_usual) <then_branch = a () => (float[?] p) { p = Abs(x) },
                      else_branch = b () => (float[?] q) { q = Neg(x) }>
}"""
UNREACHABLE = """f (float[n] x) => (float[?] y) {
    total = ReduceSum<keepdims=0>(x)  far = Constant<value=float {1000}>()
    up = Greater(total, far)
    [choice] y = If(up) <
        then_branch = a () => (float[?] p) { k = Constant<value_ints=[7]>()  p = Reshape(x, k) },
        else_branch = b () => (float[?] q) { q = Neg(x) }>
}"""


def decoder_call(new, past):
    feeds = {"x": noise(1, new), "cache": noise(1, past), "mask": noise(1, past + new)}
    return feeds | {"use_cache": np.array([past > 0])}


@pytest.fixture
def serves(tmp_path, monkeypatch, capsys):
    """Builds a bundle, checks the calls with no compiler, and gives what the command left out."""

    def check(text, calls, given=None):
        (path := tmp_path / "m.onnx").write_bytes(model := parse_model(text))
        words = ["build", str(path), "-o", str(bundle := tmp_path / "m.preheat")]
        if given:
            np.savez(tmp_path / "call.npz", **given)
            words += ["--inputs", str(tmp_path / "call.npz")]
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*words, "--target", "sse"])
        Store.open().clear()
        monkeypatch.setenv("PREHEAT_COMPILE", "never")
        session = InferenceSession(bundle)
        for feeds in calls:
            assert_close(session.run(None, feeds), reference(model, feeds))
        return " ".join(capsys.readouterr().out.partition("--inputs.")[2].split())

    return check


@pytest.mark.parametrize("given", [None, decoder_call(5, 0), decoder_call(2, 6)])
def test_a_merged_decoder_runs_its_prompt_and_its_steps(serves, given):
    calls = [decoder_call(9, 0), decoder_call(1, 9), decoder_call(1, 10)]
    assert serves(MERGED_DECODER, calls, given) == ""


def test_branches_on_data_are_forced_at_every_depth(serves):
    calls = [{"x": np.array(x, np.float32)} for x in ([-1, 2], [5000, -1, 2], [2000, 3000])]
    assert serves(ON_DATA, calls) == ""


def test_a_branch_on_a_size_gets_a_size_that_takes_it(serves):
    assert serves(ON_A_SIZE, [{"x": noise(n), "z": noise(n, seed=1)} for n in (3, 500)]) == ""


def test_an_integer_gets_the_value_that_the_model_names_and_the_rest_are_listed(serves):
    left_out = serves(ON_AN_INTEGER, [{"x": noise(5), "rate": np.array(16000)}])
    assert left_out == "- Values of the input 'rate' other than 1 and 16000."


def test_a_branch_that_made_up_inputs_do_not_fit_is_listed(serves):
    left_out = serves(UNREACHABLE, [{"x": noise(5)}])
    assert left_out.startswith("- The then_branch of node 'choice' (If). With made-up inputs:")
    assert "Reshape" in left_out

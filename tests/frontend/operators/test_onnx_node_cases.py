"""All of ONNX's own conformance cases. Those that do not pass are in `onnx_node_misses.toml`."""

import re
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from packaging.specifiers import SpecifierSet

from preheat import errors
from tests.support.models import CPU, CUDA, run

pytestmark = pytest.mark.integration

MISSES = tomllib.loads(Path(__file__).with_name("onnx_node_misses.toml").read_text())
SHARDS = 8


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases()


def applies(miss, provider):
    releases = SpecifierSet(miss.get("onnx", ""), prereleases=True)
    return miss.get("provider", provider) == provider and onnx.__version__ in releases


def listing(case, provider):
    """The table of misses that names the case, if one does."""
    name = case.name.removeprefix("test_")
    for kind, misses in MISSES.items():
        patterns = (miss["cases"] for miss in misses if applies(miss, provider))
        if any(re.fullmatch(pattern, name, re.VERBOSE) for pattern in patterns):
            return kind
    return None


def as_value(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return data if data is None or isinstance(data, list) else np.array(data)


def compare(got, want, case):
    if not isinstance(want, np.ndarray):
        assert type(got) is type(want)
        assert len(got or ()) == len(want or ())
        for item, expected in zip(got or (), want or (), strict=True):
            compare(item, as_value(expected), case)
        return
    want = want.astype(object) if want.dtype.kind == "U" else want
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if "float" not in want.dtype.name:
        np.testing.assert_array_equal(got, want)
        return
    # As in ONNX's own runner: bfloat16 is coarser than the cases' usual tolerance.
    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, case.atol)


def outcome(case, provider):
    """The table that the case belongs in, or `None` if it passes; and what went wrong."""
    ((inputs, outputs),) = case.data_sets
    names = [value.name for value in case.model.graph.input]
    feeds = dict(zip(names, map(as_value, inputs), strict=True))
    try:
        results = run(case.model.SerializeToString(), feeds, provider)
    except errors.NotImplemented as refusal:
        return "refused", refusal
    except Exception as fault:  # noqa: BLE001 - every failing case is reported
        return "broken", fault
    try:
        for got, want in zip(results, map(as_value, outputs), strict=True):
            compare(got, want, case)
    except AssertionError as difference:
        return "different", difference
    return None, None


@pytest.mark.parametrize(
    "provider", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=["cpu", "cuda"]
)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_cases_pass_or_are_listed(cases, shard, provider, monkeypatch):
    if provider == CPU:
        monkeypatch.setenv("PREHEAT_CACHE_SIZE", "0")  # Storing these costs more than it saves.
    surprises = []
    for case in cases[shard::SHARDS]:
        kind, fault = outcome(case, provider)
        listed = listing(case, provider)
        if kind not in ((None, "different") if listed == "marginal" else (listed,)):
            surprises.append(f"{case.name}: {kind or 'passes'}: {fault!r:.400}")
    assert not surprises, "\n".join(surprises)

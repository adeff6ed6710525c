"""Small files that ask for too much, or that mean harm. docs/security.md states what is refused."""

import io
import json
import re
import subprocess
import sys
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import preheat
from preheat import errors
from preheat.cache import Store, encoding
from preheat.compiler import pipeline
from preheat.compiler.frontend.onnx import limits, lower, read_model
from preheat.genai.folder.config import Config, ModelConfig
from preheat.runtime.cpu import host_target
from preheat.sources import ModelSource
from tests.support.genai import TINY
from tests.support.models import parse_model, plan_for
from tests.support.protos import external, proto
from tests.support.stored import assert_runs, feeds_for, save_model

HEADER = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'
HUGE = 2**40


def calling(levels, body, last="r = Relu(v)"):
    """Functions that each have `body`, in which NEXT is the one below."""
    texts = [
        f"F{n} (v) => (r) {{ {body.replace('NEXT', f'local.F{n + 1}')} }}" for n in range(levels)
    ]
    texts.append(f"F{levels} (v) => (r) {{ {last} }}")
    return proto("y = local.F0(x)", functions=" ".join(HEADER + text for text in texts))


def within_branches(levels, node):
    for level in range(levels):
        inner = helper.make_graph([node], "b", [], [onnx.ValueInfoProto(name=node.output[0])])
        other = helper.make_graph([], "b", [], [onnx.ValueInfoProto(name="x")])
        node = helper.make_node("If", ["c"], [f"y{level}"], then_branch=inner, else_branch=other)
    return node


def nested(levels):
    model = proto(f"c = Constant<value = bool {{1}}>()  y = Identity(y{levels - 1})")
    model.graph.node.append(within_branches(min(levels, 30), helper.make_node("Neg", ["x"], ["n"])))
    graph = model.graph
    for _ in range(levels if levels > 30 else 0):  # Protobuf cannot copy what is this deep.
        graph = graph.node.add().attribute.add().g
        graph.name = "deep"
    return model


def computing(body, signature="(float[2] x) => (float[] y)", **constants):
    return onnx.load_from_string(parse_model(f"g {signature} {{ {body} }}", constants))


TWICE = "t = NEXT(v)  r = NEXT(t)"
BRANCHING = """c = Constant<value = bool {1}>()
    r = If<then_branch = a () => (t) { t = NEXT(v) },
           else_branch = b () => (e) { e = Neg(v) }>(c)"""
WIDE = f"w = Constant<value = float[9000] {{{','.join('1' * 9000)}}}>()  r = Relu(v)"
SQUARES = " ".join(f"a{n} = Add(v{n}, one)  v{n + 1} = Mul(a{n}, a{n})" for n in range(40))
COUNTING = {"zero": 0, "huge": HUGE, "one": 1}

DEMANDS = {
    "doubling calls": (lambda: calling(60, TWICE), "limit of 1,000,000 nodes"),
    "copied tensors": (lambda: calling(16, TWICE, WIDE), "bytes of nodes"),
    "deep calls": (lambda: calling(2000, "r = NEXT(v)"), "64 levels of calls"),
    "mutual calls": (lambda: calling(3, TWICE, "r = local.F1(v)"), "'F1' calls itself"),
    "branches in calls": (lambda: calling(40, BRANCHING), "24 levels of subgraphs"),
    "deep branches": (lambda: nested(25), "24 levels of subgraphs"),
    "deeper than protobuf": (lambda: nested(200), "nested too deeply"),
    "deepest allowed": (lambda: nested(limits.DEEPEST_SUBGRAPH), "accepted"),
    "declared axes": (
        lambda: computing("y = Relu(x)", f"(float[{','.join('1' * 33)}] x) => (float[] y)"),
        "input 'x'.*33 axes",
    ),
    "declared size": (
        lambda: computing("y = Relu(x)", f"(float[0, {HUGE}, {HUGE}] x) => (float[] y)"),
        r"input 'x'.*2\*\*48 elements",
    ),
    "computed size": (
        lambda: computing("y = Expand(x, s)", s=[HUGE, HUGE, 1]),
        r"\(Expand\).*2\*\*48 elements",
    ),
    "computed axes": (lambda: computing("y = Unsqueeze(x, s)", s=range(40)), "41 axes"),
    "long shape": (lambda: computing("y = Reshape(x, s)", s=range(1, 10**5)), "99999 axes"),
    "costly setting": (
        lambda: computing("r = Range(zero, huge, one)  y = Reshape(x, r)", **COUNTING),
        r"over 2\*\*22 elements",
    ),
    "long transform": (
        lambda: computing("y = DFT(x, n)", "(float[1, 4, 1] x) => (float[] y)", n=2**31 - 1),
        r"over 2\*\*24 points",
    ),
    "costly fold": (
        lambda: computing("e = Expand(w, s)  y = ReduceSum(e)", w=np.float32([1, 2]), s=[HUGE, 2]),
        "accepted",
    ),
    "growing formula": (
        lambda: computing(
            f"v0 = Shape(x)  {SQUARES}  y = Cast<to = 1>(v40)", "(float[n] x) => (float[] y)", one=1
        ),
        "accepted",
    ),
}

UNDER_A_CAP = """
import json, pathlib, resource, sys
from preheat import errors
from preheat.compiler.frontend.onnx import lower, read_model
import psutil

room = psutil.Process().memory_info().data + (256 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        outcome = lower(read_model(path), None) and "accepted"
    except errors.ALL as error:
        outcome = str(error)
    print(json.dumps([path.stem, outcome]), flush=True)
"""


def archive(members, compression=zipfile.ZIP_DEFLATED):
    manifest = json.dumps({"format": "preheat-bundle", "version": 1, "model": "m"})
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression, compresslevel=1) as writer:
        for name, data in ({"manifest.json": manifest} | members).items():
            writer.writestr(name, data)
    return file.getvalue()


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_great_demands_are_settled_in_little_memory(tmp_path, subtests):
    files = {name: (make().SerializeToString(), said) for name, (make, said) in DEMANDS.items()}
    files["packed zeros"] = archive({"m": bytes(100 << 20)}), "would unpack to 104,857,"
    files["other packing"] = archive({"m": b"0"}, zipfile.ZIP_BZIP2), "other than deflate"
    for name, (data, _) in files.items():
        (tmp_path / f"{name}.preheat").write_bytes(data)
    printed = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, tmp_path])
    outcomes = dict(map(json.loads, printed.splitlines()))
    for name, (_, said) in files.items():
        with subtests.test(name):
            assert re.search(said, outcomes[name])


def test_function_cannot_replace_an_operator():
    """ONNX's own bodies would call it, where the count of nodes does not look."""
    model = proto(
        "y = Neg(x)",
        functions='<domain: "", opset_import: ["" : 20]> Neg (v) => (r) { r = Neg(v) }',
    )
    assert [node.operator for node in read_model(model.SerializeToString()).nodes] == ["Neg"]


def test_constant_with_two_values_is_refused():
    with pytest.raises(errors.InvalidGraph, match="exactly one value"):
        read_model(
            proto('y = Constant<value_float = 1.0, value_string = "a">()').SerializeToString()
        )


def test_opset_of_any_size_is_refused():
    model = proto("y = local.Unknown(x)")
    model.opset_import[1].version = HUGE
    with pytest.raises(errors.NotImplemented, match=f"opset {HUGE}"):
        read_model(model.SerializeToString())


def test_file_that_has_many_spellings_is_held_once(tmp_path):
    np.ones(3, np.float32).tofile(tmp_path / "w.bin")
    model = proto("y = Relu(x)")
    for n in range(3):
        model.graph.initializer.append(external(location="./" * n + "w.bin"))
        model.graph.initializer[-1].name = f"w{n}"
    onnx.save(model, tmp_path / "m.onnx")
    read_model(source := ModelSource(tmp_path / "m.onnx"))
    assert (len(source.externals), len({*map(id, source.externals.values())})) == (3, 1)


def test_bundle_cannot_pass_for_a_model(tmp_path):
    bundle = archive({"m": proto("y = Neg(x)").SerializeToString()})
    for name in ("m.onnx", "upload", "m.preheat"):
        (tmp_path / name).write_bytes(bundle)
    for given in (bundle, tmp_path / "m.onnx", tmp_path / "upload"):
        with pytest.raises(errors.InvalidProtobuf, match=r"trust it as a program.*\.preheat"):
            preheat.InferenceSession(given)
    assert read_model(tmp_path / "m.preheat").outputs == ("y",)


@pytest.mark.parametrize("data", [b"[", b"[]", b'[["eval", "1"]]', b'[["Plan", [7]]]'])
def test_what_is_no_plan_has_one_error(data):
    with pytest.raises(encoding.Undecodable):
        encoding.decode(data)


def test_entries_that_pass_their_checksum_and_cannot_be_decoded_are_rebuilt(tmp_path):
    preheat.InferenceSession(model := save_model(tmp_path / "m.onnx")).run(None, feeds_for(0))
    for kind in ("plans", "kernels"):
        for key in [*Store.open().keys(kind)]:
            assert Store.open().put(kind, key, b'[["Plan"]]\n')
    assert_runs(preheat.InferenceSession(model))


# Names

SLY = "\"'); raise SystemExit # {0} %s \x1b[2J\nMARK"


def test_names_stay_out_of_kernels_and_generated_python(tmp_path):
    text = """g (float[n] x) => (float[n] y, int64[1, ?] z) { y = Relu(x)  z = NonZero(y) }"""
    model = onnx.load_from_string(parse_model(text))
    for value in (*model.graph.input, *model.graph.output):
        value.name += SLY
        value.type.tensor_type.shape.dim[-1].dim_param = SLY
    for node in model.graph.node:
        node.name, node.input[0], node.output[0] = SLY, node.input[0] + SLY, node.output[0] + SLY
    options = preheat.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = preheat.InferenceSession(model.SerializeToString(), options)
    y, z = session.run(None, {f"x{SLY}": np.float32([-1, 2])})
    assert (y.tolist(), z.tolist()) == ([0, 2], [[1]])
    events = json.loads(Path(session.end_profiling()).read_text())
    assert f"{SLY}_kernel_time" in [event["name"] for event in events]

    del model.graph.node[1], model.graph.output[1]
    lowered = lower(read_model(data := model.SerializeToString()), None)
    plans = plan_for(data), pipeline.plan_by_rule(lowered, host_target())
    sources = [kernel.source for plan in plans for kernel in plan.kernels]
    assert sources
    assert "MARK" not in "".join(sources)


def test_errors_hold_nothing_that_a_terminal_would_act_on():
    model = proto("y = Relu(x)")
    model.graph.node[0].op_type = "\x1b]0;title\x07"
    with pytest.raises(errors.NotImplemented, match=r"operator \\x1b\]0;title\\x07"):
        read_model(model.SerializeToString())


def test_names_that_are_not_utf8_are_escaped():
    data = proto("[node] y = Relu(QQ)", "(float[3] QQ) => (float[3] y)")
    model = read_model(
        data.SerializeToString().replace(b"QQ", b"\xe9t").replace(b"node", b"n\xffde")
    )
    assert (model.nodes[0].name, model.nodes[0].inputs) == (r"n\xffde", (r"\xe9t",))
    assert model.interface.inputs[0].name == r"\xe9t"


# GenAI


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    TINY.write(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model.decoder.num_hidden_layers", HUGE),
        ("model.decoder.head_size", -1),
        ("model.context_length", 10**400),
        ("model.eos_token_id", [1, "2"]),
        ("model.decoder.filename", "model.preheat"),
        ("model.decoder.filename", "a\0.onnx"),
        ("model.decoder.session_options.provider_options", [{"cuda": 1}]),
        ("model.decoder.session_options.provider_options", "cuda"),
        ("model.decoder.session_options.intra_op_num_threads", HUGE),
    ],
    ids=lambda x: f"{x!r:.30}",
)
def test_absurd_setting_is_named(folder, path, value):
    def describe(config):
        config.overlay(json.dumps(reduce(lambda x, key: {key: x}, path.split(".")[::-1], value)))
        ModelConfig.of(config)

    section, _, key = path.rpartition(".")
    with pytest.raises(errors.Misuse, match=rf"is invalid at {section}(\.{key}[\[:]|: `{key}` )"):
        describe(Config(folder))


def test_json_of_any_depth_is_refused(folder):
    with pytest.raises(errors.Misuse, match="not valid JSON"):
        Config(folder).overlay("[" * 10**5)

"""Strings, sequences, optionals and maps, with ONNX Runtime's conventions."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

from preheat import errors
from preheat.cli import app
from preheat.compiler.frontend.onnx import read_model
from preheat.host import OPERATORS
from preheat.runtime.cpu import host_target
from tests.support.host_models import CLASSIFIER, model_of
from tests.support.models import CPU, assert_close, noise, open_session, parse_model, reference, run
from tests.support.stored import printed_json, python

WORDS = np.array([["ab cd", "Éß", ""], ["the", "a;b  c", "ab cd"]], object)
X = noise(3, 4)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray):
        assert_close(got, want)
    elif isinstance(want, list):
        for item, expected in zip(got, want, strict=True):
            assert_same(item, expected)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert got == pytest.approx(want, abs=1e-5)
    else:
        assert got == want


def assert_matches(model, feeds, provider=CPU):
    assert_same(run(model, feeds, provider), reference(model, feeds))


TOKENIZER = 'y = com.microsoft.Tokenizer<pad_value="#", '
ON_STRINGS = {
    "string": [
        "y = Identity(x)",
        "t = Transpose(x)  u = Unsqueeze(t, first)  v = Squeeze(u)  y = Flatten<axis=0>(v)",
        "s = Shape(x)  t = Transpose(x)  y = Reshape(t, s)",
        "y = Concat<axis=-1>(x, x)",
        "row = Gather(x, last)  y = Gather(row, zero)",
        "y = Slice(x, back, first, second, back)",
        "y = ai.onnx.ml.ArrayFeatureExtractor(x, pair)",
        'c = Constant<value_string="the">()  same = Equal(x, c)  y = Where(same, x, c)',
        "y = Tile(x, pair)",
        "a, y = Split<axis=1>(x, pair)",
        "y = GatherND(x, pair)",
        "y = Unique<axis=1>(x)",
        "flat = Reshape(x, back)  y = Unique<sorted=0>(flat)",
        "y = StringConcat(x, x)",
        'y, n = StringSplit<delimiter=" ">(x)',
        "y, n = StringSplit<maxsplit=1>(x)",
        """flat = Reshape(x, back)
        y = StringNormalizer<case_change_action="UPPER", stopwords=["The"],
            locale="C.UTF-8">(flat)""",
        TOKENIZER + 'mark=1, mincharnum=1, separators=[" ", "(;)"]>(x)',
        TOKENIZER + 'mark=0, mincharnum=1, separators=[""]>(x)',
        TOKENIZER + 'mark=0, mincharnum=2, tokenexp="[a-zA-Z0-9_]+">(x)',
        TOKENIZER + 'mark=0, mincharnum=1, tokenexp="a|ab|\\\\pL">(x)',
        'y = ai.onnx.ml.LabelEncoder<keys_strings=["the"], values_strings=["a"]>(x)',
        """n = ai.onnx.ml.CategoryMapper<cats_strings=["the", ""], cats_int64s=[4, 5]>(x)
        m = Add(n, one)  y = ai.onnx.ml.CategoryMapper<cats_strings=["v"], cats_int64s=[5]>(m)""",
        "pieces = SplitToSequence<axis=1>(x)  y = SequenceAt(pieces, one)",
    ],
    "float": [
        'y = ai.onnx.ml.OneHotEncoder<cats_strings=["the", "ab cd"]>(x)',
        'y = ai.onnx.ml.LabelEncoder<keys_strings=["the"], values_floats=[0.5]>(x)',
        """y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
            ngram_counts=[0, 2], ngram_indexes=[2, 0, 1], weights=[1., 2., 3.],
            pool_strings=["the", "ab cd", "the", "ab cd"]>(x)""",
    ],
    "bool": ['y = RegexFullMatch<pattern="\\\\w+( [[:lower:]]+)?">(x)'],
    "int32": ["y = com.microsoft.MurmurHash3<seed=7, positive=0>(x)"],
}


@pytest.mark.parametrize(
    ("result", "body"), [(result, body) for result, bodies in ON_STRINGS.items() for body in bodies]
)
def test_operators_on_strings(result, body):
    assert_matches(model_of(f"(string[m, n] x) => ({result}[] y)", body), {"x": WORDS})


@pytest.mark.parametrize(
    ("source", "result", "x"),
    [
        ("float", "string", np.float32([1, 0.1, 1e10, 1e-5, np.nan, -np.inf, -0.0])),
        ("int64", "string", np.array([-3, 2**62])),
        ("bool", "string", np.array([True, False])),
        ("string", "float", np.array(["1e3", " -.5x", "INF", "NaN", "0x10"], object)),
        ("string", "int64", np.array(["-4", "3.7", "+9007199254740993"], object)),
    ],
)
def test_casts_to_and_from_strings(source, result, x):
    code = onnx.TensorProto.DataType.Value(result.upper())
    assert_matches(
        model_of(f"({source}[n] x) => ({result}[n] y)", f"y = Cast<to={code}>(x)"), {"x": x}
    )


def test_a_classifier_gives_labels_and_maps(provider):
    session = open_session(CLASSIFIER, provider)
    for rows in (1, 5):
        feeds = {"x": noise(rows, 4)}
        assert_same(session.run(None, feeds), reference(CLASSIFIER, feeds))


def test_maps_of_many_classes():
    labels = list(range(200, 0, -1))
    body = f"y = ai.onnx.ml.ZipMap<classlabels_int64s={labels}>(x)"
    assert_matches(
        model_of("(float[] x) => (seq(map(int64, float)) y)", body), {"x": noise(2, 200)}
    )


@pytest.mark.parametrize(
    ("signature", "body", "entries"),
    [
        (
            "(map(string, float) x) => (float[] y)",
            'v = ai.onnx.ml.DictVectorizer<string_vocabulary=["b", "a"]>(x)  y = Exp(v)',
            {"a": 1.5, "z": 2.0},
        ),
        ("(map(int64, float) x) => (float[] y)", "y = ai.onnx.ml.CastMap(x)", {3: 1.5, 1: 2.0}),
        (
            "(map(int64, float) x) => (string[] y)",
            'y = ai.onnx.ml.CastMap<cast_to="TO_STRING", map_form="SPARSE", max_map=4>(x)',
            {3: 1.5, 9: 2.0},
        ),
    ],
)
def test_maps_as_inputs(signature, body, entries):
    assert_matches(model_of(signature, body), {"x": entries})


DISSOLVED = {
    "unbind": """s = SplitToSequence<keepdims=0>(x, one)  a = SequenceAt(s, zero)
        b = SequenceAt(s, last)  y = Mul(a, b)""",
    "chunks": """s = SplitToSequence(x, two)  n = SequenceLength(s)  at = Sub(n, one)
        y = SequenceAt(s, at)""",
    "listed lengths": """s = SplitToSequence(x, pair)  t = SequenceErase(s, zero)
        u = SequenceInsert(t, x)  y = ConcatFromSequence<axis=0>(u)""",
    "stack": """e = Exp(x)  s = SequenceEmpty()  t = SequenceInsert(s, x)
        u = SequenceInsert(t, e, zero)  y = ConcatFromSequence<axis=-1, new_axis=1>(u)""",
    "read in a loop": """s = SplitToSequence<keepdims=0>(x)  n = SequenceLength(s)
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[] e) {
            on = Identity(go)  row = SequenceAt(s, i)  e = Exp(row) }>""",
}
HELD = {
    "appended in a loop": """s = SequenceEmpty()
        t = Loop(two, "", s) <
            body = b (int64 i, bool go, seq(float[]) a) => (bool on, seq(float[]) c) {
            on = Identity(go)  stop = Add(i, second)  top = Slice(x, first, stop)
            c = SequenceInsert(a, top) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "mapped": """s = SplitToSequence(x, pair)
        t = SequenceMap(s, naught) <body = b (float[] a, float c) => (float[] e) { e = Max(a, c) }>
        y = ConcatFromSequence<axis=0>(t)""",
    "chosen by a branch": """total = ReduceSum<keepdims=0>(x)  up = Greater(total, naught)
        s = If(up) <then_branch = a () => (seq(float[]) t) { t = SequenceConstruct(x, x) },
                    else_branch = b () => (seq(float[]) t) { t = SplitToSequence(x) }>
        y = SequenceAt(s, last)""",
    "optional": "o = Optional(x)  v = OptionalGetElement(o)  y = Neg(v)",
}


@pytest.mark.parametrize("name", [*DISSOLVED, *HELD])
def test_sequences_inside_a_model(provider, name):
    model = model_of("(float[n, 4] x) => (float[] y)", (DISSOLVED | HELD)[name])
    session = open_session(model, provider)
    for x in (X, -X):
        assert_same(session.run(None, {"x": x}), reference(model, {"x": x}))


@pytest.mark.parametrize("name", DISSOLVED)
def test_a_known_sequence_needs_no_host(name, builds):
    model = model_of("(float[n, 4] x) => (float[] y)", DISSOLVED[name])
    assert not any(node.on_host for node in read_model(model).nodes)
    run(model, {"x": X}, CPU)
    assert [signature.ranks for signature in builds] == [{"x": 2}]


PASSING = model_of(
    """(seq(float[2]) items, optional(float[2]) maybe, string[n] words)
    => (seq(float[2]) more, optional(float[2]) same, bool has, string[n] again)""",
    """item = SequenceAt(items, zero)  more = SequenceInsert(items, item)  same = Identity(maybe)
    has = OptionalHasElement(maybe)  again = Identity(words)""",
)
PASSED = {"items": [noise(2), noise(5)], "maybe": noise(2), "words": WORDS[0]}


@pytest.mark.parametrize(
    "change",
    [{}, {"maybe": None}, {"words": ["a", "b"]}, {"words": np.array(["a", "é"])}],
    ids=["plain", "empty optional", "list of strings", "unicode array"],
)
def test_forms_of_feeds(change):
    assert_matches(PASSING, PASSED | change)


def test_an_optional_input_may_be_left_out():
    assert run(PASSING, {"items": [noise(2)], "words": [b"a"]}, CPU)[1:] == [None, False, "a"]


def test_outputs_share_nothing_with_feeds_or_each_other():
    more, same, _, again = run(PASSING, PASSED, CPU)
    arrays = [*more, same, again, *PASSED["items"], PASSED["maybe"], PASSED["words"]]
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


def test_a_repeated_call_still_looks_at_its_strings():
    session = open_session(
        model_of("(string[n] x) => (string[n] y)", "y = StringConcat(x, x)"), CPU
    )
    results = [session.run(None, {"x": np.array([x], object)})[0].item() for x in ("a", 3, b"b")]
    assert results == ["aa", "33", "bb"]


@pytest.mark.parametrize("model", [PASSING, CLASSIFIER], ids=["containers", "classifier"])
def test_types_are_described_as_onnxruntime_does(model):
    def described(session):
        return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]

    assert described(open_session(model, CPU)) == described(onnxruntime.InferenceSession(model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"items": noise(2)}, "'items' must be a list"),
        ({"items": [np.zeros(2)]}, "'items' has type float64"),
        ({"items": []}, r"node 'item' \(SequenceAt\): position 0 is out of range"),
        ({"words": np.zeros(2)}, "'words' has type float64, but the model declares string"),
        ({"words": [b"\xff"]}, "not UTF-8"),
        ({"maybe": noise(3)}, "axis 0 must be 2"),
    ],
)
def test_a_faulty_feed_is_named(change, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        run(PASSING, PASSED | change, CPU)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Exp(x)", "cannot be a tensor of strings"),
        ("s = SequenceConstruct(x)  y = Transpose(s)", "cannot be a sequence of strings"),
        ("y = Shape(x)", r"declared tensor\(string\), but is a tensor of numbers"),
        ('m = RegexFullMatch<pattern="(">(x)  y = Where(m, x, x)', "not a regular expression"),
        ('y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_strings=["c"]>(x)', "2 keys"),
    ],
)
def test_a_faulty_model_is_refused_at_once(body, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        open_session(model_of("(string[n] x) => (string[] y)", body), CPU)


START = """
import json, sys, numpy as np, preheat
labels, chances = preheat.InferenceSession(sys.argv[1]).run(None, {"x": np.eye(4, dtype="f4")})
imported = [x for x in sys.modules if x.startswith(("onnx", "preheat.compiler"))]
print(json.dumps([labels.tolist(), len(chances), imported]))
"""


@pytest.mark.integration
@pytest.mark.parametrize("bundled", [False, True], ids=["cache", "bundle"])
def test_a_partitioned_model_starts_without_the_compiler(tmp_path, monkeypatch, bundled):
    (path := tmp_path / "model.onnx").write_bytes(CLASSIFIER)
    labels, _ = run(path, {"x": np.eye(4, dtype=np.float32)}, CPU)
    if bundled:
        arguments = [str(path), "-o", str(path := tmp_path / "model.preheat")]
        built = CliRunner().invoke(app, ["build", *arguments, "--target", host_target().name])
        assert built.exit_code == 0, built.output
        monkeypatch.setenv("PREHEAT_CACHE_DIR", str(tmp_path / "empty"))
    assert printed_json(python(START, path)) == [labels.tolist(), 4, []]


def test_explain_lists_each_host_call(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(CLASSIFIER)
    output = CliRunner().invoke(app, ["explain", str(path)]).output
    assert [line for line in output.splitlines() if line.startswith(("Segment", "Host"))] == [
        "Segment 1",
        "Host call 1: node 'label' (LinearClassifier)",
        "Host call 2: node 'chances' (ZipMap)",
    ]


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (CLASSIFIER, ["label", "chances/maybe", "chances/no", "chances/yes"]),
        (PASSING, ["more/0", "more/1", "more/2", "same", "has", "again"]),
    ],
    ids=["classifier", "containers"],
)
def test_run_makes_up_and_saves_any_value(tmp_path, model, names):
    (path := tmp_path / "model.onnx").write_bytes(model)
    saved = tmp_path / "out.npz"
    result = CliRunner().invoke(app, ["run", str(path), "--device", "cpu", "-o", str(saved)])
    assert result.exit_code == 0, result.output
    with np.load(saved) as arrays:
        assert list(arrays) == names


@pytest.mark.parametrize(
    ("inputs", "body", "feeds"),
    [
        ("int64 a", "y = Reshape(x, a)", {"a": np.array(6)}),
        ("int64[?, ?] a", "y = Reshape(x, a)", {"a": [[6]]}),
        ("int64 a", "y = Slice(x, a, a)", {"a": np.array(0)}),
        ("int64[?, ?] a", "y = Slice(x, a, a)", {"a": [[0]]}),
        ("float a, float b", "r = Range(naught, a, b)  y = Cast<to=8>(r)",
         {"a": np.float32(1e30), "b": np.float32(1)}),
        ("map(int64, int64) a",
         "v = ai.onnx.ml.DictVectorizer<int64_vocabulary=[1]>(a)  y = Cast<to=8>(v)",
         {"a": {1: 2**70}}),
    ],
)  # fmt: skip
def test_bad_inputs_are_not_taken_for_a_bug(inputs, body, feeds):
    model = model_of(f"(string[n, 3] x, {inputs}) => (string[] y)", body)
    with pytest.raises(errors.InvalidArgument, match="The inputs do not fit"):
        run(model, {"x": WORDS, **feeds}, CPU)


@pytest.mark.parametrize("bug", [TypeError, AttributeError, KeyError, IndexError, ValueError])
def test_a_bug_in_a_host_operator_is_not_blamed_on_the_inputs(monkeypatch, bug):
    def broken(x):
        raise bug("oops")

    monkeypatch.setitem(OPERATORS, "NonZero", replace(OPERATORS["NonZero"], function=broken))
    model = parse_model("f (float[n] x) => (int64[1, ?] y) { y = NonZero(x) }")
    with pytest.raises(errors.Fail, match=r"preheat has a bug.*NonZero.*oops") as raised:
        run(model, {"x": np.ones(3, np.float32)}, CPU)
    assert type(raised.value.__cause__) is bug

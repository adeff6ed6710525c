"""`InferenceSession`: feeds, outputs, descriptions, errors and variants."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import preheat
from preheat import InferenceSession, errors
from preheat.engine import engine
from tests.support.models import parse_model

SUM_AND_DIFFERENCE = parse_model("""
    pair (float[rows, 3] a, float[rows, 3] b) => (float[rows, 3] sum, float[rows, 3] difference) {
        sum = Add(a, b)
        difference = Sub(a, b)
    }""")
RESHAPE = parse_model("""
    reshape (float[24] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }""")
SUM_OVER = parse_model("""
    sum (float[2, 2, 2] x, int64[1] axes) => (float[?, ?] y) {
        y = ReduceSum<keepdims = 0>(x, axes)
    }""")
SUM_OF_ROWS = parse_model("""
    sum (float[n, 2] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }""")
WITH_DEFAULT = parse_model("""
    shift (float[?, n] x, float[1] offset) => (float[?, n] y) <float[1] offset = {10}> {
        y = Add(x, offset)
    }""")

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.ones((2, 3), np.float32)
CUBE = np.arange(8, dtype=np.float32).reshape(2, 2, 2)


def variants(session):
    return list(session._engine.variants)


def sum_over(session, axis):
    (result,) = session.run(None, {"x": CUBE, "axes": np.array([axis])})
    assert_array_equal(result, CUBE.sum(axis))


class TestOpening:
    @pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
    def test_model_is_a_string_a_path_or_bytes(self, tmp_path, form):
        path = tmp_path / "model.onnx"
        path.write_bytes(SUM_AND_DIFFERENCE)
        session = InferenceSession(form(path))
        path.unlink()
        assert_array_equal(session.run(None, {"a": A, "b": B}), [A + B, A - B])

    def test_other_kinds_of_model_are_refused(self):
        with pytest.raises(TypeError, match="not ModelProto"):
            InferenceSession(onnx.load_model_from_string(SUM_AND_DIFFERENCE))

    def test_missing_file_is_named(self, tmp_path):
        with pytest.raises(errors.NoSuchFile, match=r"absent\.onnx"):
            InferenceSession(tmp_path / "absent.onnx")

    def test_corrupt_file_is_named(self, tmp_path):
        (tmp_path / "broken.onnx").write_text("not a model")
        with pytest.raises(errors.InvalidProtobuf, match=r"broken\.onnx"):
            InferenceSession(tmp_path / "broken.onnx")

    def test_importing_preheat_leaves_the_compiler_unloaded(self):
        listing = "import sys, preheat; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
        assert not {"preheat.compiler", "onnx", "triton", "ml_dtypes", "rich"} & set(loaded)


class TestDescriptions:
    @pytest.mark.parametrize("model", [SUM_AND_DIFFERENCE, WITH_DEFAULT], ids=["plain", "default"])
    @pytest.mark.parametrize("method", ["get_inputs", "get_overridable_initializers"])
    def test_inputs_match_onnxruntime(self, model, method):
        ours, theirs = (
            [(x.name, x.type, x.shape) for x in getattr(library.InferenceSession(model), method)()]
            for library in (preheat, onnxruntime)
        )
        assert ours == theirs

    def test_outputs_are_as_declared(self):
        outputs = InferenceSession(WITH_DEFAULT).get_outputs()
        assert outputs == [preheat.NodeArg("y", "tensor(float)", [None, "n"])]

    def test_metadata_matches_onnxruntime(self):
        proto = onnx.load_model_from_string(SUM_AND_DIFFERENCE)
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 7
        proto.doc_string, proto.graph.doc_string = "the model", "the graph"
        onnx.helper.set_model_props(proto, {"characters": "abc"})
        ours = vars(InferenceSession(proto.SerializeToString()).get_modelmeta())
        theirs = onnxruntime.InferenceSession(proto.SerializeToString()).get_modelmeta()
        assert ours == {name: getattr(theirs, name) for name in ours}


class TestSessionOptions:
    def test_defaults_match_onnxruntime(self):
        ours, theirs = preheat.SessionOptions(), onnxruntime.SessionOptions()
        for name in (name for name in ours.__slots__ if not name.startswith("_")):
            expected = getattr(theirs, name)
            assert getattr(ours, name) == getattr(expected, "value", expected), name

    def test_session_keeps_its_options(self):
        options = preheat.SessionOptions()
        options.add_session_config_entry("session.disable_prepacking", "1")
        kept = InferenceSession(SUM_AND_DIFFERENCE, options).get_session_options()
        assert kept.get_session_config_entry("session.disable_prepacking") == "1"

    def test_a_setting_that_cannot_be_kept_is_refused(self):
        with pytest.raises(AttributeError, match="enable_nothing"):
            preheat.SessionOptions().enable_nothing = True

    def test_providers_in_the_place_of_options_are_refused(self):
        with pytest.raises(TypeError, match="sess_options"):
            InferenceSession(SUM_AND_DIFFERENCE, ["CUDAExecutionProvider"])


class TestRunning:
    def test_outputs_come_in_the_order_asked_for(self, provider):
        session = InferenceSession(SUM_AND_DIFFERENCE, providers=[provider])
        feeds = {"b": B, "a": A}
        assert_array_equal(session.run([], feeds), [A + B, A - B])
        assert_array_equal(session.run(["difference"], feeds), [A - B])
        assert_array_equal(session.run(["difference", "sum", "sum"], feeds), [A - B, A + B, A + B])

    def test_feeds_may_take_any_form(self, provider):
        session = InferenceSession(SUM_AND_DIFFERENCE, providers=[provider])
        forms = [
            A.tolist(),
            A.astype(">f4"),
            np.asfortranarray(A),
            A[::-1, ::-1],
            np.broadcast_to(A[0], A.shape),
            np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(A.shape),
        ]
        for form in forms * 2:
            assert_array_equal(session.run(["sum"], {"a": form, "b": B}), [np.add(form, B)])

    def test_outputs_belong_to_the_caller(self, provider):
        model = parse_model("""
            views (float[2, 3] x) => (float[2, 3] same, float[3, 2] turned, float[2] fixed) {
                same = Identity(x)
                turned = Transpose(x)
                fixed = Constant<value_floats = [1.0, 2.0]>()
            }""")
        session, x = InferenceSession(model, providers=[provider]), A.copy()
        first = session.run(None, {"x": x})
        for output in first:
            assert output.flags.c_contiguous
            output.fill(-1)
        for output, expected in zip(session.run(None, {"x": x}), [A, A.T, [1, 2]], strict=True):
            assert_array_equal(output, expected)
        assert all((output == -1).all() for output in first)

    def test_an_initializer_is_a_default(self, provider):
        session = InferenceSession(WITH_DEFAULT, providers=[provider])
        assert_array_equal(session.run(None, {"x": A}), [A + 10])
        assert_array_equal(session.run(None, {"x": A, "offset": [2]}), [A + 2])
        assert_array_equal(session.run(None, {"x": A, "offset": None}), [A + 10])

    def test_threads_share_a_session(self):
        session = InferenceSession(SUM_OVER)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda call: sum_over(session, call % 3), range(300)))
        assert len(variants(session)) == 3

    def test_a_dropped_session_is_freed_at_once(self, provider):
        session = InferenceSession(SUM_AND_DIFFERENCE, providers=[provider])
        session.run(None, {"a": A, "b": B})
        variant = weakref.ref(variants(session)[0])
        gc.disable()
        try:
            del session
            assert variant() is None
        finally:
            gc.enable()


class TestBadCalls:
    @pytest.mark.parametrize(
        ("feeds", "message"),
        [
            ({"a": A, "b": B, "c": B}, "no input named 'c'. Its inputs are: 'a', 'b'"),
            ({"a": A}, "missing from the feed: 'b'"),
            ({"a": A, "b": None}, "missing from the feed: 'b'"),
            ({"a": A, "b": np.ones((2, 3))}, "'b' has type float64.*declares float32"),
            ({"a": A, "b": B.astype(str)}, "'b' has type str"),
            ({"a": A, "b": B[0]}, r"'b' has shape \(3,\), but its rank must be 2"),
            ({"a": A, "b": B[:, :2]}, r"'b' has shape \(2, 2\), but axis 1 must be 3"),
            ({"a": A, "b": np.ones((5, 3), np.float32)}, "'[ab]'"),
            ({"a": A, "b": [[1, 2, 3], [4]]}, "'b' is a list that does not make a float32 tensor"),
            ({"a": A, "b": 1.0}, "'b' must be a NumPy array or a list, not float"),
        ],
    )
    def test_error_names_the_input_and_leaves_the_session_usable(self, feeds, message):
        session = InferenceSession(SUM_AND_DIFFERENCE)
        session.run(None, {"a": A, "b": B})
        with pytest.raises(errors.InvalidArgument, match=message):
            session.run(None, feeds)
        assert_array_equal(session.run(["sum"], {"a": A, "b": B}), [A + B])

    @pytest.mark.parametrize("library", [preheat, onnxruntime])
    def test_missing_input_is_a_value_error(self, library):
        with pytest.raises(ValueError, match="'b'"):
            library.InferenceSession(SUM_AND_DIFFERENCE).run(None, {"a": A})

    def test_unknown_output_is_named(self):
        with pytest.raises(errors.InvalidArgument, match="no output named 'product'"):
            InferenceSession(SUM_AND_DIFFERENCE).run(["product"], {"a": A, "b": B})

    def test_output_names_are_not_one_string(self):
        with pytest.raises(TypeError, match=r"\['sum'\]"):
            InferenceSession(SUM_AND_DIFFERENCE).run("sum", {"a": A, "b": B})

    def test_output_names_are_read_once(self):
        names = iter(["difference", "sum"])
        outputs = InferenceSession(SUM_AND_DIFFERENCE).run(names, {"a": A, "b": B})
        assert_array_equal(outputs, [A - B, A + B])

    @pytest.mark.parametrize("feeds", [A, [A, B], None, ["a", "b"]])
    def test_feeds_are_given_by_name(self, feeds):
        with pytest.raises(TypeError, match=r"must be a dict .* 'a', 'b'"):
            InferenceSession(SUM_AND_DIFFERENCE).run(None, feeds)

    def test_index_out_of_range_leaves_the_session_usable(self, provider):
        model = parse_model(
            "lookup (int64[n] ids) => (float[n, 3] y) { y = Gather(table, ids) }", {"table": A}
        )
        session = InferenceSession(model, providers=[provider])
        for _ in range(3):
            with pytest.raises(errors.InvalidArgument, match="out of range"):
                session.run(None, {"ids": np.array([0, 2])})
            assert_array_equal(session.run(None, {"ids": np.array([1, -2])}), [A[::-1]])


class TestVariants:
    def test_the_variant_compiled_at_the_start_serves_every_batch(self, provider):
        session = InferenceSession(SUM_AND_DIFFERENCE, providers=[provider])
        (first,) = variants(session)
        for rows in (1, 7, 2, 7):
            x = np.full((rows, 3), rows, np.float32)
            assert_array_equal(session.run(["sum"], {"a": x, "b": x}), [2 * x])
        assert variants(session) == [first]

    def test_a_value_that_is_a_size_is_read_on_every_call(self, provider):
        session = InferenceSession(RESHAPE, providers=[provider])
        feeds = {"x": np.arange(24, dtype=np.float32), "shape": np.empty(2, np.int64)}
        for shape in [(4, 6), (2, 12)] * 2:
            feeds["shape"][:] = shape
            assert_array_equal(session.run(None, feeds), [feeds["x"].reshape(shape)])
        assert len(variants(session)) == 1

    def test_the_least_recently_used_variant_makes_room(self, monkeypatch):
        monkeypatch.setattr(engine, "MAX_VARIANTS", 2)
        session = InferenceSession(SUM_OVER)
        for axis in (0, 1, 0, 2):
            sum_over(session, axis)
        assert [v.signature.pinned["axes"].item() for v in variants(session)] == [0, 2]
        assert {b.variant for b in session._engine._bindings.values()} <= set(variants(session))
        sum_over(session, 1)

    def test_a_call_at_a_new_shape_counts_as_a_use(self, monkeypatch):
        monkeypatch.setattr(engine, "MAX_VARIANTS", 2)
        session = InferenceSession(SUM_OF_ROWS)
        for rows, axis in enumerate((0, 1, 0, -1), 2):
            session.run(None, {"x": np.ones((rows, 2), np.float32), "axes": np.array([axis])})
        assert [v.signature.pinned["axes"].item() for v in variants(session)] == [0, -1]

    def test_remembered_shapes_are_bounded(self, monkeypatch):
        monkeypatch.setattr(engine, "MAX_BINDINGS", 4)
        session = InferenceSession(WITH_DEFAULT)
        for length in range(1, 10):
            session.run(None, {"x": np.zeros((2, length), np.float32)})
        assert len(session._engine._bindings) == 4

    def test_a_repeated_call_is_not_validated_again(self, monkeypatch):
        session = InferenceSession(SUM_AND_DIFFERENCE)
        session.run(None, {"a": A, "b": B})
        monkeypatch.delattr(engine, "conform")
        assert_array_equal(session.run(["difference"], {"a": B, "b": A}), [B - A])

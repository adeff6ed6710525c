"""Reading models: what is accepted, and what each refusal says."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from preheat import errors
from preheat.compiler.frontend.onnx import lower, read_model
from preheat.compiler.ir import oracle
from preheat.dtypes import DType
from preheat.plan import Declaration
from tests.support.protos import external, proto

X = np.array([-1, 2, 3], np.float32)
WEIGHTS = np.array([10, 20, 30], np.float32)


def read(*args, **kwargs):
    return read_model(proto(*args, **kwargs).SerializeToString())


def output_of(model):
    lowered = lower(model, {"x": X})
    return oracle.run(lowered.graph, {"x": X}, lowered.signature.bind({"x": X}))[0].tolist()


# Files


@pytest.mark.parametrize("kind", [str, lambda path: path, lambda p: p.read_bytes()])
def test_reads_paths_and_bytes(tmp_path, kind):
    onnx.save(proto("y = Relu(x)"), tmp_path / "model.onnx")
    assert output_of(read_model(kind(tmp_path / "model.onnx"))) == [0, 2, 3]


@pytest.mark.parametrize("name", ["absent.onnx", "."])
def test_unreadable_path_is_named(tmp_path, name):
    with pytest.raises(errors.NoSuchFile, match=tmp_path.name):
        read_model(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "diagnosis"),
    [
        (b"", "empty"),
        (proto("y = Relu(x)").SerializeToString()[:30], "truncated"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"PK\x03\x04 an archive", "it is a ZIP archive"),
        (b"\x14\0\0\0ORTM\0\0", "the ORT format"),
        (b"\x89PNG an image", "other format"),
    ],
)
def test_says_what_a_file_is_when_it_is_not_a_model(tmp_path, data, diagnosis):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(errors.InvalidProtobuf, match=rf"model\.onnx.*{diagnosis}"):
        read_model(tmp_path / "model.onnx")


# The graph


def test_interface_keeps_names_unknowns_and_defaults():
    model = proto("y = Add(x, w)", "(float[batch, ?, -1, 3] x, float[3] w) => (float[] y)")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    helper.set_model_props(model, {"labels": "abc"})
    interface = read_model(model.SerializeToString()).interface
    assert interface.inputs == (Declaration("x", DType.FLOAT32, ("batch", None, None, 3)),)
    assert interface.optional_inputs == (Declaration("w", DType.FLOAT32, (3,)),)
    assert interface.outputs == (Declaration("y", DType.FLOAT32, None),)
    assert interface.metadata.custom_metadata_map == {"labels": "abc"}

    model.ir_version = 3
    assert read_model(model.SerializeToString()).interface.optional_inputs == ()


def test_nodes_may_come_in_any_order():
    assert output_of(read("y = Neg(b)  b = Add(a, a)  a = Relu(x)")) == [0, -4, -6]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[sum] y = Add(x, ghost)", "'sum'.*'ghost'"),
        ("z = Relu(x)", "output 'y'"),
        ("[first] a = Add(x, y)  [second] y = Relu(a)", "cycle.*'first'"),
        ("y = Relu(x)  [again] y = Neg(x)", "'again'.*already defined"),
        ("y = Add(x)", r"'y' \(Add\).*1 inputs"),
        ("y = Add(, x)", "'A' is missing"),
        ("y, z = Relu(x)", "2 outputs"),
        ("y = Relu<slope=1.0>(x)", "no attribute 'slope'"),
        ("y = Softmax<axis=1.0>(x)", "'axis' must be of kind INT"),
        ("y = Concat(x, x)", "'axis' is missing"),
    ],
)
def test_malformed_graph_is_refused_on_reading(body, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        read(body)


def test_everything_unsupported_is_reported_together():
    body = """
        [first] a = local.Gelu(x)  [second] b = local.Gelu(x)  [custom] c = local.Relu(x)
        [narrow] d = Cast<to=14>(x)  y = Relu(x)"""
    with pytest.raises(errors.NotImplemented) as caught:
        read(body, "(float[3] x, seq(seq(float[1])) lists) => (float[3] y)")
    for expected in (
        "local.Gelu (opset 1), in node 'first' (Gelu), node 'second'",
        "local.Relu (opset 1), in node 'custom'",
        "complex64, in node 'narrow'",
        "seq of seq, in input 'lists'",
    ):
        assert expected in str(caught.value)


@pytest.mark.parametrize(("opset", "message"), [(6, "opset 6"), (19, "Gelu"), (999, "opset 999")])
def test_operator_outside_its_opsets_is_unsupported(opset, message):
    with pytest.raises(errors.NotImplemented, match=message):
        read("y = Gelu(x)", opset=opset)


def test_old_opset_is_accepted_for_an_operator_that_has_not_changed():
    assert output_of(read("y = Relu(x)", opset=6)) == [0, 2, 3]


def test_initializer_with_too_little_data_is_named():
    model = proto("y = Add(x, w)")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[3], raw_data=b"1234")
    with pytest.raises(errors.InvalidGraph, match="initializer 'w'"):
        read_model(model.SerializeToString())


FUNCTIONS = """
    <domain: "local", opset_import: ["" : 20]>
    Leak <slope: float = 0.5> (v) => (r) { t = LeakyRelu<alpha: float = @slope>(v)  r = Neg(t) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Twice (v) => (r) { t = local.Leak(v)  r = local.Leak<slope = 2.0>(t) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Forever (v) => (r) { r = local.Forever(v) }"""


def test_local_functions_nest_and_keep_their_values_apart():
    model = read("t = local.Twice(x)  y = Add(t, x)", functions=FUNCTIONS)
    assert output_of(model) == [-1.5, 6, 9]


@pytest.mark.parametrize(
    ("state", "update", "factor"), [("t", "Add(t, t)", -5), ("a", "Add(a, b)", 0)]
)
def test_body_in_a_function_may_hide_its_values(state, update, factor):
    function = f"""<domain: "local", opset_import: ["" : 20]>
    F (a, b) => (r) {{
        t = Neg(a)  twice = Constant<value_int = 2>()
        last = Loop(twice, "", t) <body = g (i, going, {state}) => (going, next) {{
            next = {update} }}>
        r = Add(last, t)
    }}"""
    assert output_of(read("y = local.F(x, x)", functions=function)) == (factor * X).tolist()


def test_two_inputs_cannot_share_a_name():
    with pytest.raises(errors.InvalidGraph, match="two inputs named 'x'"):
        read("y = Neg(x)", "(float[3] x, int64[2] x) => (float[3] y)")


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = local.Forever(x)", "calls itself"), ("y = local.Leak<tilt=1.0>(x)", "'tilt'")],
)
def test_bad_function_call_is_refused(body, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        read(body, functions=FUNCTIONS)


# External data


@pytest.fixture
def folder(tmp_path):
    """A model's folder with its weights, beside a file that the model must not reach."""
    (tmp_path / "model" / "sub").mkdir(parents=True)
    WEIGHTS.tofile(tmp_path / "model" / "w.bin")
    WEIGHTS.tofile(tmp_path / "outside.bin")
    return tmp_path / "model"


def save(folder, **entries):
    model = proto("y = Add(x, w)")
    model.graph.initializer.append(external(**entries))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_loads(path):
    assert output_of(read_model(path)) == (X + WEIGHTS).tolist()


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "w.bin"},
        {"location": "sub/../w.bin", "length": 12},
        {"location": "w.bin", "length": 0, "checksum": "never verified"},
        {"location": "sub/packed.bin", "offset": 5},
    ],
)
def test_external_data_inside_the_folder_loads(folder, entries):
    (folder / "sub" / "packed.bin").write_bytes(b"12345" + WEIGHTS.tobytes() + b"678")
    assert_loads(save(folder, **entries))


def test_an_attribute_can_be_external(folder):
    model = proto("y = Add(x, w)")
    model.graph.node.append(
        helper.make_node("Constant", [], ["w"], value=external(location="w.bin"))
    )
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert_loads(folder / "model.onnx")


def test_symlink_that_stays_inside_loads(folder):
    (folder / "link.bin").symlink_to("w.bin")
    assert_loads(save(folder, location="link.bin"))


def test_hub_cache_of_symlinks_loads(folder, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(save(folder, location="weights"))
    (snapshot / "weights").symlink_to(folder / "w.bin")
    assert_loads(snapshot / "model.onnx")


@pytest.fixture
def download(tmp_path):
    """Lays a file out as huggingface_hub does, and gives its path in the snapshot."""
    store = tmp_path / "hub" / "blobs"
    store.mkdir(parents=True)
    (store / ".huggingface-shared-blobs").write_text("1")

    def put(repository, name, data, blob, shared=True):
        root = store.parent / f"models--a--{repository}"
        own, link = root / "blobs" / blob, root / "snapshots" / "0" / "onnx" / name
        for each in (own.parent, link.parent, store / blob[:2]):
            each.mkdir(parents=True, exist_ok=True)
        if shared:
            own.symlink_to(f"../../blobs/{blob[:2]}/{blob}")
        own.write_bytes(data)
        link.symlink_to(f"../../../blobs/{blob}")
        return link

    return put


@pytest.mark.parametrize("model_is_shared", [False, True])
@pytest.mark.parametrize("data_is_shared", [False, True])
def test_hub_cache_with_shared_blobs_loads(folder, download, model_is_shared, data_is_shared):
    graph = save(folder, location="w.bin").read_bytes()
    download("b", "w.bin", WEIGHTS.tobytes(), "bb01", data_is_shared)
    assert_loads(download("b", "model.onnx", graph, "aa01", model_is_shared))


@pytest.mark.parametrize(
    "location",
    [
        "../../../../blobs/aa/aa02",
        "../../../../models--a--other/blobs/aa02",
        "../../../../models--a--other/snapshots/0/onnx/w.bin",
        "to_the_store",
        "through_a_blob",
    ],
)
def test_hub_cache_gives_no_way_to_other_files(folder, download, location):
    other = download("other", "w.bin", WEIGHTS.tobytes(), "aa02")
    model = download("b", "model.onnx", save(folder, location=location).read_bytes(), "aa01")
    (model.parent / "to_the_store").symlink_to(other.resolve())
    (blob := model.parents[3] / "blobs" / "cc01").symlink_to(folder / "w.bin")
    (model.parent / "through_a_blob").symlink_to(blob)
    with pytest.raises(errors.InvalidGraph, match="outside the model's folder"):
        read_model(model)


def test_folder_that_an_installer_hard_linked_loads(folder, tmp_path):
    installed = tmp_path / "installed"
    installed.mkdir()
    (installed / "model.onnx").hardlink_to(save(folder, location="w.bin"))
    (installed / "w.bin").hardlink_to(folder / "w.bin")
    assert_loads(installed / "model.onnx")


def test_files_are_not_needed_after_reading(folder):
    model = read_model(save(folder, location="w.bin"))
    with (folder / "w.bin").open("r+b") as file:
        file.write(bytes(12))
    (folder / "model.onnx").unlink()
    assert output_of(model) == (X + WEIGHTS).tolist()


@pytest.mark.parametrize(
    "location",
    [
        pytest.param("../outside.bin", id="CVE-2022-25882"),
        pytest.param("sub/../../outside.bin", id="CVE-2024-27318"),
        pytest.param("link.bin", id="CVE-2026-27489"),
        pytest.param("up/outside.bin", id="linked-folder"),
        pytest.param("../model-2/w.bin", id="shared-prefix"),
    ],
)
def test_external_data_cannot_leave_the_folder(folder, tmp_path, location):
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "up").symlink_to(tmp_path)
    (tmp_path / "model-2").mkdir()
    WEIGHTS.tofile(tmp_path / "model-2" / "w.bin")
    with pytest.raises(errors.InvalidGraph, match=r"initializer 'w'.*outside the model's folder"):
        read_model(save(folder, location=location))


def test_hard_link_is_refused(folder, tmp_path):
    """CVE-2026-34446."""
    (folder / "link.bin").hardlink_to(tmp_path / "outside.bin")
    with pytest.raises(errors.InvalidGraph, match="hard link"):
        read_model(save(folder, location="link.bin"))


def test_reading_writes_nothing_where_a_model_points(folder, tmp_path):
    """CVE-2025-51480."""
    path = save(folder, location="../planted.bin")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(errors.InvalidGraph):
        read_model(path)
    assert set(tmp_path.rglob("*")) == before


def test_absolute_location_is_refused_even_inside_the_folder(folder):
    with pytest.raises(errors.InvalidGraph, match="not a relative path"):
        read_model(save(folder, location=folder / "w.bin"))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": ""}, "not a relative path"),
        ({"location": "w\0.bin"}, "not a relative path"),
        ({"location": "sub"}, "not a regular file"),
        ({"offset": -4}, "offset.*'-4'"),
        ({"offset": "start"}, "offset.*'start'"),
        ({"offset": 4}, "needs 16 bytes.*has 12"),
        ({"length": 8}, "length 8.*needs 12"),
        pytest.param({"__class__": "x"}, "unknown key", id="CVE-2026-34445-key"),
        pytest.param({"length": 2**60}, "needs 12", id="CVE-2026-34445-length"),
        pytest.param({"shape": [2**20, 2**20]}, "has 12", id="CVE-2026-34445-shape"),
    ],
)
def test_malformed_external_data_is_refused(folder, entries, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        read_model(save(folder, **{"location": "w.bin"} | entries))


@pytest.mark.parametrize("location", ["absent.bin", "loop.bin"])
def test_missing_external_data_is_named(folder, location):
    (folder / "loop.bin").symlink_to("loop.bin")
    with pytest.raises(errors.NoSuchFile, match=f"initializer 'w'.*{location}"):
        read_model(save(folder, location=location))


def test_bytes_do_not_look_in_the_working_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(errors.NoSuchFile, match="given as bytes"):
        read_model(save(folder, location="w.bin").read_bytes())


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_large_tensors_are_views_of_the_file(place):
    weights = np.arange(30_000, dtype=np.float32)
    tensor = onnx.numpy_helper.from_array(weights, "w")
    model = proto("y = Add(x, w)" if place != "branch" else "c = Constant<value=bool {1}>()")
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.append(helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        branch = helper.make_graph([], "b", [], [onnx.ValueInfoProto(name="w")], [tensor])
        choice = helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
        model.graph.node.append(choice)
    data = model.SerializeToString()
    read = read_model(data)
    found = [*read.initializers.values()]
    for node in read.nodes:
        found += [x for x in node.attributes.values() if getattr(x, "size", 0) > 1]
        found += [x for block in node.blocks.values() for x in block.initializers.values()]
    assert found
    for array in found:
        assert np.array_equal(array, weights)
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))
    with pytest.raises(errors.InvalidProtobuf, match="truncated"):
        read_model(data[:-20_000])

"""`OrtValue`, DLPack and `IOBinding`. Tests that take `ort` run on ONNX Runtime too."""

import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import preheat
from preheat import OrtValue
from preheat.engine import Engine
from preheat.errors import InvalidArgument
from preheat.runtime.gpu.driver import DEFAULT_STREAM
from tests.support.models import CPU, CUDA, assert_close, noise, open_session, parse_model

W = noise(8, 8)
LAYER = parse_model(
    """f (float[n, 8] x, float[n, 8] b) => (float[n, 8] y, float[n, 8] z) {
        p = MatMul(x, w)  y = Add(p, b)  q = MatMul(y, w)  z = Add(q, x)
    }""",
    {"w": W},
)
X, B = noise(2, 9, 8)


def expected(x=X, b=B):
    y = x @ W + b
    return [y, y @ W + x]


@pytest.fixture(params=[onnxruntime, preheat], ids=["onnxruntime", "preheat"])
def ort(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def on(device, array):
    return OrtValue.ortvalue_from_numpy(array.copy(), device)


def bound(session, inputs, outputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        bind = binding.bind_output if isinstance(value, str) else binding.bind_ortvalue_output
        bind(name, value)
    return binding


# The same as ONNX Runtime


def test_a_value_describes_and_shares_its_array(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
    assert (value.shape(), value.data_type(), value.element_type()) == ([9, 8], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 288)
    kinds = value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor()
    assert (value.has_value(), *kinds) == (True, True, False, False)
    assert value.data_ptr() == value.numpy().ctypes.data == x.ctypes.data
    value.update_inplace(B.ravel())
    assert_close([x, np.asarray(value), np.from_dlpack(value)], [B] * 3)
    with pytest.raises(RuntimeError):
        value.update_inplace(B[1:])


def test_values_of_other_types_and_layouts(ort):
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    halves = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16)
    assert (halves.data_type(), halves.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    blanks = [ort.OrtValue.ortvalue_from_shape_and_type([2, 3], kind) for kind in (np.int64, 7)]
    assert {(*x.shape(), x.data_type()) for x in blanks} == {(2, 3, "tensor(int64)")}
    assert_close(ort.OrtValue.ortvalue_from_numpy(X.T).numpy(), X.T)
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(np.array(["text"]))


def test_values_are_feeds(ort):
    session = ort.InferenceSession(LAYER)
    feeds = {"x": ort.OrtValue.ortvalue_from_numpy(X), "b": ort.OrtValue.from_dlpack(B)}
    assert_close(session.run(None, feeds | {"b": B}), expected())
    assert_close([x.numpy() for x in session.run_with_ort_values(["z"], feeds)], expected()[1:])


def test_bound_outputs_come_in_order_and_are_written_again(ort):
    session, x, y = ort.InferenceSession(LAYER), X.copy(), np.empty_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("b", B)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    assert [value.has_value() for value in binding.get_outputs()] == [False, True]
    session.run_with_iobinding(binding)
    z, copies = binding.get_outputs()[0], binding.copy_outputs_to_cpu()
    x *= 2
    session.run_with_iobinding(binding)
    assert_close(copies, expected()[::-1])
    assert_close([y, z.numpy()], expected(x))


@pytest.mark.parametrize("wrong", [np.zeros((6, 8), np.float32), np.zeros((9, 8), np.int32)])
def test_an_output_that_does_not_fit_is_refused_untouched(ort, wrong):
    session = ort.InferenceSession(LAYER)
    inputs = {"x": ort.OrtValue.ortvalue_from_numpy(X), "b": ort.OrtValue.ortvalue_from_numpy(B)}
    binding = bound(session, inputs, {"y": ort.OrtValue.ortvalue_from_numpy(wrong)})
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not wrong.any()


def test_misused_bindings(ort):
    session = ort.InferenceSession(LAYER)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="nonesuch"):
        binding.bind_cpu_input("nonesuch", X)
    with pytest.raises(ValueError, match="shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="issing"):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(LAYER).run_with_iobinding(binding)


# On each device


def test_any_session_serves_memory_on_any_device(provider, device):
    session = open_session(LAYER, provider)
    binding = bound(session, {"b": on("cpu", B)}, {"y": device, "z": "cpu"})
    for seed, rows in enumerate([5, 5, 5, 0, 40, 5, 5]):
        x, b = noise(2, rows, 8, seed=seed)
        binding.bind_ortvalue_input("x", on(device, x))
        binding.bind_cpu_input("b", b)
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == [device, "cpu"]
        assert_close(binding.copy_outputs_to_cpu(), expected(x, b))
    assert_close(session.run(["z"], {"x": on(device, X), "b": B}), expected()[1:])


def test_outputs_may_overwrite_inputs(provider, device):
    session = open_session(LAYER, provider)
    x, b = on(device, X), on(device, B)
    binding, want = bound(session, {"x": x, "b": b}, {"y": x, "z": b}), [X, B]
    for _ in range(3):
        session.run_with_iobinding(binding)
        assert_close([x.numpy(), b.numpy()], want := expected(*want))


@pytest.mark.parametrize("offset", [1, 4])
def test_pointers_need_no_alignment(provider, device, offset):
    def shifted(array):
        return on(device, np.frombuffer(bytes(offset) + array.tobytes() + b"\xff" * 4, np.uint8))

    session, x, z = open_session(LAYER, provider), shifted(X), shifted(X)
    binding = bound(session, {"b": on(device, B)}, {})
    binding.bind_input("x", device, 0, np.float32, X.shape, x.data_ptr() + offset)
    binding.bind_output("z", device, 0, np.float32, X.shape, z.data_ptr() + offset)
    for _ in range(3):
        session.run_with_iobinding(binding)
        found = z.numpy().tobytes()
        assert (found[:offset], found[-4:]) == (bytes(offset), b"\xff" * 4)
        assert_close(np.frombuffer(found[offset:-4], np.float32), expected()[1].ravel())


def test_values_on_the_device_may_steer_the_model(provider, device):
    model = parse_model(
        "f (float[n, 8] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"
    )
    session, shape = open_session(model, provider), on(device, np.array([1, 1]))
    binding = bound(session, {"x": on(device, X), "shape": shape}, {"y": device})
    for target in ([8, 9], [2, 36], [8, 9]):
        shape.update_inplace(np.array(target))
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [X.reshape(target)])


def test_a_model_that_the_host_drives_takes_bindings(provider, device):
    model = parse_model(
        """f (float[n, 8] x) => (float[?, 8] y) {
            total = ReduceSum<keepdims = 0>(x)  up = Greater(total, zero)
            y = If(up) <
                then_branch = a () => (float[?, 8] u) { u = Concat<axis = 0>(x, x) },
                else_branch = b () => (float[?, 8] v) { v = Neg(x) }>
        }""",
        {"zero": np.float32(0)},
    )
    session, x = open_session(model, provider), on(device, X)
    binding = bound(session, {"x": x}, {"y": device})
    for given, want in ((abs(X), np.tile(abs(X), (2, 1))), (-abs(X), abs(X))):
        x.update_inplace(given)
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].device_name() == device
        assert_close(binding.copy_outputs_to_cpu(), [want])


def test_a_bound_input_is_checked_like_any_other(provider, device):
    session = open_session(LAYER, provider)
    for wrong, words in ((X.astype(np.float16), "type float16"), (X[:, :7], "axis 1 must be 8")):
        binding = bound(session, {"x": on(device, wrong), "b": on(device, B)}, {"y": device})
        with pytest.raises(InvalidArgument, match=f"'x'.*{words}"):
            session.run_with_iobinding(binding)


def test_values_are_copied_and_pickled(device):
    value, other = on(device, X), on(device, B)
    clone = pickle.loads(pickle.dumps(value))
    preheat.copy_tensors([other], [value])
    assert (clone.device_name(), clone.data_ptr() == value.data_ptr()) == (device, False)
    assert_close([clone.numpy(), value.numpy()], [X, B])
    with pytest.raises(InvalidArgument, match="int32"):
        value.update_inplace(X.astype(np.int32))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, bool])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_dlpack_shares_memory_and_keeps_it_alive(device, dtype, version):
    value = on(device, array := X.astype(dtype))
    address, owner = value.data_ptr(), getattr(value._value, "owner", value._value)
    alive, capsule = weakref.ref(owner), value.__dlpack__(max_version=version)
    twin = OrtValue.from_dlpack(capsule)
    with pytest.raises(InvalidArgument, match="only once"):
        OrtValue.from_dlpack(capsule)
    del value, owner, capsule
    assert (twin.data_ptr(), twin.device_name(), alive() is not None) == (address, device, True)
    assert_close(twin.numpy(), array)
    del twin
    assert alive() is None


def test_pytorch_tensors_pass_without_a_copy():
    torch = pytest.importorskip("torch")
    for dtype in (torch.bfloat16, torch.bool, torch.int64):
        value = OrtValue.from_dlpack(tensor := torch.tensor(X).to(dtype))
        back = torch.from_dlpack(value)
        assert (back.data_ptr(), back.dtype, back.shape) == (tensor.data_ptr(), dtype, X.shape)
    feeds = {"x": torch.tensor(X.T.copy()).T, "b": torch.tensor(B)}
    assert_close(open_session(LAYER, CPU).run(None, feeds), expected())
    with pytest.raises(InvalidArgument, match="contiguous"):
        OrtValue.from_dlpack(feeds["x"])


def test_a_pointer_that_is_not_the_gpus_is_refused(cuda):
    binding = open_session(LAYER, cuda).io_binding()
    for device, pointer in (("cuda", X.ctypes.data), ("cuda", 0), ("cpu", 0)):
        with pytest.raises(InvalidArgument, match="pointer for 'x'"):
            binding.bind_input("x", device, 0, np.float32, X.shape, pointer)


# What the GPU is asked to do


def test_tensors_on_the_gpu_are_used_in_place_by_one_graph(fake_driver):
    session = open_session(LAYER, CUDA)
    inputs = {"x": on("cuda", X), "b": on("cuda", B)}
    binding, copies = bound(session, inputs, {"y": on("cuda", X), "z": "cuda"}), fake_driver.copies
    for _ in range(4):
        session.run_with_iobinding(binding)
    assert (fake_driver.copies - copies, fake_driver.graphs, fake_driver.replays) == (0, 1, 3)
    assert_close(binding.copy_outputs_to_cpu(), expected())


def test_ever_new_addresses_share_a_graph_and_recurring_ones_get_their_own(fake_driver):
    session = open_session(LAYER, CUDA)
    binding = bound(session, {"b": on("cuda", B)}, {"y": "cuda"})
    values = [on("cuda", X * n) for n in range(12)]

    def call(n):
        binding.bind_ortvalue_input("x", values[n])
        copies = fake_driver.copies
        session.run_with_iobinding(binding)
        made = fake_driver.copies - copies
        assert_close(binding.copy_outputs_to_cpu(), expected(X * n)[:1])
        return made

    assert [call(n) for n in range(12)] == [0] + [3] * 11
    assert (fake_driver.graphs, fake_driver.replays) == (1, 10)
    assert [call(n) for n in (10, 11) * 3] == [0] * 6
    assert (fake_driver.graphs, fake_driver.replays) == (3, 14)


@pytest.mark.parametrize(("own", "writer"), [(0, DEFAULT_STREAM), (77, 77), (77, DEFAULT_STREAM)])
def test_a_call_follows_the_work_on_its_stream_and_the_default_one(fake_driver, own, writer):
    session = preheat.InferenceSession(
        LAYER, providers=[(CUDA, {"user_compute_stream": own, "use_tf32": 0})]
    )
    x = on("cuda", X)
    binding = bound(session, {"x": x, "b": on("cuda", B)}, {"y": "cuda", "z": "cpu"})
    for scale in range(2, 5):
        fake_driver.copy_in(x.data_ptr(), X * scale, fake_driver.foreign_stream(writer))
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), expected(X * scale))
    assert fake_driver.replays == 2


def test_synchronize_inputs_waits_for_any_stream(fake_driver):
    x = on("cuda", X)
    binding = bound(open_session(LAYER, CUDA), {"x": x}, {})
    fake_driver.copy_in(x.data_ptr(), B, fake_driver.foreign_stream(77))
    binding.synchronize_inputs()
    assert_close(x.numpy(), B)


def test_freed_values_are_reused_and_make_way(fake_driver):
    fake_driver.capacity = 3 << 14
    for size in range(31_000, 32_000, 100):
        OrtValue.ortvalue_from_shape_and_type([size], np.uint8, "cuda")
    assert fake_driver.allocations == 1
    x = noise(250, 8)
    assert_close(open_session(LAYER, CUDA).run(None, {"x": x, "b": x}), expected(x, x))
    gc.collect()
    assert not fake_driver.memory


# A binding that has not changed takes a shorter way.


def test_an_unchanged_binding_sees_new_contents_and_new_bindings(provider, monkeypatch):
    session, device = open_session(LAYER, provider), "cuda" if provider == CUDA else "cpu"
    x = on(device, X.copy())
    binding = bound(session, {"x": x, "b": on(device, B)}, {"y": device, "z": "cpu"})
    for scale in range(1, 6):
        x.update_inplace(X * scale)
        with monkeypatch.context() as patch:
            if scale > 2:
                patch.delattr(Engine, "run_into")
            session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), expected(X * scale))
    binding.bind_cpu_input("x", -X)
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), expected(-X))


def test_an_unchanged_binding_follows_an_input_that_steers_the_model(provider):
    model = parse_model("f (float[6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    session, to = open_session(model, provider), np.array([2, 3])
    binding = bound(
        session, {"x": on("cpu", noise(6)), "s": OrtValue.ortvalue_from_numpy(to)}, {"y": "cpu"}
    )
    for shape in [(2, 3)] * 3 + [(3, 2)]:
        to[:] = shape
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [noise(6).reshape(shape)])


def test_an_unchanged_binding_draws_new_random_numbers(provider):
    model = parse_model("f (float[8] x) => (float[8] y) { y = RandomUniformLike(x) }")
    session, draws = open_session(model, provider), set()
    binding = bound(session, {"x": on("cpu", noise(8))}, {"y": "cpu"})
    for _ in range(5):
        session.run_with_iobinding(binding)
        draws.add(binding.copy_outputs_to_cpu()[0].tobytes())
    assert len(draws) == 5


def test_an_unchanged_binding_follows_its_session_to_another_provider(fake_driver):
    session = open_session(LAYER, CUDA)
    binding = bound(session, {"x": on("cpu", X), "b": on("cpu", B)}, {"y": "cpu", "z": "cpu"})
    for _ in range(3):
        session.run_with_iobinding(binding)
    replays = fake_driver.replays
    session.set_providers(["CPUExecutionProvider"])
    session.run_with_iobinding(binding)
    assert fake_driver.replays == replays
    assert_close(binding.copy_outputs_to_cpu(), expected())

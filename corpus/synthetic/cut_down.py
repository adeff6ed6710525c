"""One block each of ResNet-50, BERT and Phi-3.5, just wide enough to get the largest tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from corpus.layout import Array, Builder, Feeds, write_case


def _noise(*shape: int, scale: float = 1) -> Array:
    return scale * np.random.default_rng(shape).standard_normal(shape)


def _write(
    path: Path, dtype: str, text: str, constants: Mapping[str, object], feeds: Feeds
) -> list[Feeds]:
    """`real` in the text stands for `dtype`, to which all floats are converted."""

    def typed(value: object) -> Array:
        array = np.asarray(value)
        return array.astype(dtype) if array.dtype.kind == "f" else array

    graph = onnx.parser.parse_graph(text.replace("real", dtype.removesuffix("32")))
    graph.initializer.extend(
        onnx.numpy_helper.from_array(typed(x), n) for n, x in constants.items()
    )
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return [{name: typed(x) for name, x in feeds.items()}]


def resnet(dtype: str, path: Path) -> list[Feeds]:
    text = """resnet (real[n, 3, 224, 224] x) => (real[n, 256, 1, 1] y) {
        c0 = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, stem)  r0 = Relu(c0)
        p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r0)
        c1 = Conv(p, widen, bias)  r1 = Relu(c1)
        c2 = Conv<pads=[1, 1, 1, 1]>(r1, mix, bias)  sum = Add(c2, r1)  r2 = Relu(sum)
        y = GlobalAveragePool(r2)
    }"""
    constants = {
        "stem": _noise(64, 3, 7, 7, scale=0.1),
        "widen": _noise(256, 64, 1, 1, scale=0.1),
        "mix": _noise(256, 256, 3, 3, scale=0.02),
        "bias": _noise(256),
    }
    return _write(path, dtype, text, constants, {"x": _noise(3, 3, 224, 224)})


def bert(dtype: str, path: Path) -> list[Feeds]:
    heads = "\n".join(
        f"{x}0 = MatMul(x, w{x})  {x}1 = Reshape({x}0, split)  {x} = Transpose<perm={order}>({x}1)"
        for x, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    text = f"""bert (int64[n, s] ids, real[n, 1, 1, s] mask) => (real[n, s, 512] y) {{
        e = Gather(words, ids)  x = LayerNormalization(e, gain, bias)
        {heads}
        qk = MatMul(q, k)  scaled = Mul(qk, scale)  masked = Add(scaled, mask)  p = Softmax(masked)
        a = MatMul(p, v)  a1 = Transpose<perm=[0, 2, 1, 3]>(a)  a2 = Reshape(a1, join)
        o = MatMul(a2, wq)  o1 = Add(o, bias)  o2 = Gelu(o1)  o3 = Add(o2, x)
        y = LayerNormalization(o3, gain, bias)
    }}"""
    constants: dict[str, object] = {"split": [0, 0, 8, 64], "join": [0, 0, 512], "scale": 0.125}
    constants |= dict(zip(("wq", "wk", "wv"), _noise(3, 512, 512, scale=0.04), strict=True))
    constants |= {"words": _noise(50, 512), "gain": 1 + _noise(512) / 8, "bias": _noise(512)}
    ids = np.arange(3 * 77).reshape(3, 77) % 50
    feeds = {"ids": ids, "mask": np.where(ids > 40, -1e4, 0)[:, None, None]}
    return _write(path, dtype, text, constants, feeds)


def phi(tokens: int, past: int, path: Path) -> list[Feeds]:
    """One decoder layer, with Phi-3.5's heads of 96 and its int4 weights in blocks of 128."""
    nbits = "com.microsoft.MatMulNBits<K=384, bits=4, block_size=128"
    text = f"""phi (real[n, s, 384] x, int64[n, t] mask,
                    real[n, 4, p, 96] keys, real[n, 4, p, 96] values)
            => (real[n, s, 384] y, real[n, 4, t, 96] new_keys, real[n, 4, t, 96] new_values) {{
        count = ReduceSum(mask, one)  last = Sub(count, one)  lengths = Cast<to=6>(last)
        shape = Shape(mask)  length = Gather(shape, second)  total = Cast<to=6>(length)
        h = SimplifiedLayerNormalization(x, gain)
        qkv = {nbits}, N=1152>(h, codes1152, scales1152)
        a, new_keys, new_values = com.microsoft.GroupQueryAttention<
            num_heads=4, kv_num_heads=4, do_rotary=1
        >(qkv, "", "", keys, values, lengths, total, cos, sin)
        o = {nbits}, N=384>(a, codes384, scales384)
        y = com.microsoft.SkipSimplifiedLayerNormalization(o, x, gain)
    }}"""
    angles = np.arange(256)[:, None] / 1e4 ** (np.arange(48) / 48)
    constants: dict[str, object] = {"one": [1], "second": 1, "gain": 1 + _noise(384) / 8}
    constants |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    for n in (384, 1152):
        constants[f"codes{n}"] = np.random.default_rng(n).integers(0, 256, (n, 3, 64), np.uint8)
        constants[f"scales{n}"] = _noise(n, 3, scale=0.01)
    keys, values = _noise(2, 1, 4, past, 96)
    feeds = {"x": _noise(1, tokens, 384), "keys": keys, "values": values}
    return _write(
        path, "float16", text, constants, feeds | {"mask": np.ones((1, past + tokens), np.int64)}
    )


def scatter_add(dtype: str, path: Path) -> list[Feeds]:
    """A scatter-add whose sums are small whole numbers, and so exact in any order."""
    text = """scatter (real[r, 70] x, int64[n, 70] rows, real[n, 70] updates) => (real[r, 70] y) {
        y = ScatterElements<reduction="add">(x, rows, updates)
    }"""
    rows = np.random.default_rng(0).integers(-5, 5, (90, 70))
    feeds = {"x": _noise(5, 70).round(), "rows": rows, "updates": _noise(90, 70).round()}
    return _write(path, dtype, text, {}, feeds)


_IN_ANY_TYPE: dict[str, Callable[[str, Path], list[Feeds]]] = {
    "resnet": resnet,
    "bert": bert,
    "scatter-add": scatter_add,
}
MODELS: Mapping[str, Builder] = {
    f"{name}-{dtype}": partial(write, dtype)
    for name, write in _IN_ANY_TYPE.items()
    for dtype in ("float32", "float16")
} | {"phi-prompt": partial(phi, 40, 0), "phi-token": partial(phi, 1, 70)}


def write_all(folder: Path) -> list[Path]:
    for name, write in MODELS.items():
        write_case(folder / name, write)
    return [folder / name for name in MODELS]

"""The operators of `ai.onnx.ml` that look up strings, or that take or give maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from preheat.dtypes import Array, DType
from preheat.host.conversion import cast
from preheat.host.registry import Function, OperandError, defines, require

_MOST_SPELLED_OUT = 128


@defines("ai.onnx.ml.ZipMap", factory=True)
def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Function:
    labels: Sequence[Any] = classlabels_int64s or classlabels_strings
    require(bool(classlabels_int64s) != bool(classlabels_strings), "it needs one list of labels")
    count, as_dicts = len(labels), _dict_maker(labels)

    def run(x: Array) -> list[dict[Any, float]]:
        if x.ndim not in (1, 2) or x.shape[-1] != count:
            raise OperandError(f"it has {count} labels for scores of shape {x.shape}")
        # `zip` reuses one tuple, where a list for each row would wake the garbage collector.
        return as_dicts(zip(*[iter(x.ravel().tolist())] * count))  # noqa: B905 - a keyword is slow

    return run


def _dict_maker(labels: Sequence[Any]) -> Callable[[Iterable[Any]], list[dict[Any, float]]]:
    """Generates ZipMap's function. A dict literal is three times as fast as `dict(zip())`.

    Keys are sorted, as in ONNX Runtime.
    """
    order = sorted(range(len(labels)), key=labels.__getitem__)
    if len(labels) > _MOST_SPELLED_OUT:
        pairs = [(labels[n], n) for n in order]
        return lambda rows: [{label: row[n] for label, n in pairs} for row in rows]
    # Only positions enter the source. The labels reach it as variables.
    display = ", ".join(f"label{n}: score{n}" for n in order)
    scores = "".join(f"score{n}, " for n in range(len(labels)))
    scope = {f"label{n}": label for n, label in enumerate(labels)}
    maker: Function = eval(f"lambda rows: [{{{display}}} for {scores} in rows]", scope)
    return maker


@defines("ai.onnx.ml.LabelEncoder", factory=True, fixed_axes=None)
def label_encoder(
    *,
    classes_strings: Sequence[str] | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_strings: Sequence[str] | None = None,
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_strings: Sequence[str] | None = None,
    values_tensor: Array | None = None,
) -> Function:
    if classes_strings is not None:
        return category_mapper(
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )
    keys = _only("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _only("values", values_floats, values_int64s, values_strings, values_tensor)
    default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
    return _look_up(keys, values, default if default_tensor is None else default_tensor.item())


@defines("ai.onnx.ml.CategoryMapper", factory=True, fixed_axes=None)
def category_mapper(
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Function:
    numbers, words = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    to_numbers = _look_up(words, numbers, default_int64)
    to_words = _look_up(numbers, words, default_string)
    return lambda x: (to_numbers if x.dtype.hasobject else to_words)(x)


def _look_up(keys: Array, values: Array, default: object) -> Function:
    """A function that maps keys to values. The last duplicate wins, and NaN matches NaN."""
    require(len(keys) == len(values), f"it has {len(keys)} keys for {len(values)} values")
    find = dict(zip(keys.tolist(), values.tolist(), strict=True)).get
    for_nan = values[np.isnan(keys)] if keys.dtype.kind == "f" else values[:0]

    def run(x: Array) -> Array:
        if x.dtype != keys.dtype:
            raise OperandError(f"its keys are {DType.of(keys)}, but its input is {DType.of(x)}")
        found = map(find, x.ravel().tolist(), itertools.repeat(default))
        result = np.fromiter(found, values.dtype, x.size).reshape(x.shape)
        if len(for_nan):
            result[np.isnan(x)] = for_nan[-1]
        return result

    return run


def _only(name: str, *forms: Any) -> Array:
    typed = zip(forms, (np.float32, np.int64, object, None), strict=True)
    given = [np.array(data, dtype).reshape(-1) for data, dtype in typed if data is not None]
    require(len(given) == 1, f"it needs exactly one list of {name}")
    return given[0]


@defines("ai.onnx.ml.DictVectorizer", factory=True, fixed_axes=[0, 1], library_checks=True)
def dict_vectorizer(
    *,
    dtype: DType,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Function:
    """`dtype` is that of the map's values, which the reader adds."""
    vocabulary: Sequence[Any] = int64_vocabulary or string_vocabulary
    require(vocabulary, "it has no vocabulary")
    absent = itertools.repeat("" if dtype is DType.STRING else 0)
    return lambda entries: np.array([list(map(entries.get, vocabulary, absent))], dtype.numpy)


@defines("ai.onnx.ml.CastMap", factory=True, fixed_axes=[0], library_checks=True)
def cast_map(*, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Function:
    types = {"TO_FLOAT": DType.FLOAT32, "TO_INT64": DType.INT64, "TO_STRING": DType.STRING}
    require(cast_to in types, f"cast_to is {cast_to!r}")
    require(map_form in ("DENSE", "SPARSE"), f"map_form is {map_form!r}")
    to = types[cast_to]

    def convert(values: list[Any]) -> Array:
        if values and isinstance(values[0], str):
            return cast(np.array(values, object), to=to)
        numbers = np.array(values, np.float32)
        if to is DType.STRING:
            return np.array([f"{number:f}" for number in numbers.tolist()], object)
        return numbers.astype(to.numpy)

    def run(entries: Mapping[int, Any]) -> Array:
        keys = sorted(key for key in entries if map_form == "DENSE" or key < max_map)
        values = convert([entries[key] for key in keys])
        if map_form == "DENSE":
            return values[None]
        require(min(keys, default=0) >= 0, "a key is negative")
        row = np.full((1, max_map), "0.f" if to is DType.STRING else 0, to.numpy)
        row[0, keys] = values
        return row

    return run

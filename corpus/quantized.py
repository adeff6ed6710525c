"""Cases that ONNX Runtime's quantiser makes from other cases."""

from __future__ import annotations

import shutil
from pathlib import Path
from types import SimpleNamespace

from corpus.layout import Feeds
from corpus.samples import photos


def resnet50_qdq(path: Path, resnet50: Path) -> list[Feeds]:
    """Static int8 with a scale for each channel, in QuantizeLinear and DequantizeLinear pairs."""
    from onnxruntime import quantization

    calibration = iter([{"pixel_values": photos((batch, 224, 224))} for batch in (2, 4)])
    shutil.copyfile(resnet50, path)  # The quantiser writes scratch files beside its source.
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(calibration, None)),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        reduce_range=True,  # Without it, ONNX Runtime's sums saturate on CPUs that lack VNNI.
    )
    return [{"pixel_values": photos((batch, 224, 224))} for batch in (1, 8, 3)]

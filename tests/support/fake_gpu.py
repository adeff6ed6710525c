"""Makes the CUDA provider interpret its kernels on a pretended H100."""

from preheat.compiler import pipeline
from preheat.compiler.codegen import triton
from preheat.errors import EPFail
from preheat.plan import GpuTarget
from preheat.runtime import gpu as runtime
from tests.support.fake_driver import FakeDriver


def install(monkeypatch):
    device = runtime.Device("Fake H100", GpuTarget.named("sm_90"), FakeDriver())

    def open_device(ordinal):
        if ordinal != 0:
            raise EPFail(f"device_id is {ordinal}, and the number of visible GPUs is 1.")
        return device

    monkeypatch.setattr(runtime, "open_device", open_device)
    monkeypatch.setattr(runtime, "has_usable_gpu", lambda: True)
    monkeypatch.setattr(runtime, "uses_amd", lambda: False)
    monkeypatch.setattr(pipeline, "build_kernels", lambda plan, *_: dict.fromkeys(plan.kernels))
    monkeypatch.setattr(triton, "build_each", lambda kernels, target: ((k, None) for k in kernels))
    return device.driver

import os

import pytest

from preheat.runtime import gpu


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def hopper(request):
    """A device of sm_90."""
    if request.param == "fake":
        request.getfixturevalue("fake_driver")
    if (device := gpu.open_gpu(0)).target.name != "sm_90":
        pytest.skip("needs an H100 or H200")
    return device


@pytest.fixture(params=["installed", "newest"])
def each_triton(request, monkeypatch):
    """The release that the compile workers import."""
    if request.param == "newest":
        folder = os.environ.get("PREHEAT_TEST_NEWEST_TRITON") or pytest.skip("no other Triton")
        monkeypatch.syspath_prepend(folder)

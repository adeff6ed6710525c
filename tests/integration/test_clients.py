"""Published libraries, unchanged, on ONNX Runtime and under `preheat exec`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.corpus

INSTALLED = ROOT / "build" / "clients"


def results(*command):
    folders = filter(None, [str(INSTALLED), str(ROOT), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(folders), "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, *command],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("client", ["rapidocr", "fastembed", "silero_vad"])
def test_a_client_gets_onnxruntimes_results(client):
    if not (INSTALLED / client).is_dir():
        pytest.skip(f"{client} is not installed: see tests/clients/requirements.txt")
    script = ROOT / "tests" / "clients" / f"use_{client}.py"
    theirs, ours = results(script), results("-m", "preheat", "exec", script)
    assert [x["by"].partition(".")[0] for x in (theirs, ours)] == ["onnxruntime", "preheat"]
    assert ours["exact"] == theirs["exact"] != []
    np.testing.assert_allclose(ours["close"], theirs["close"], rtol=0, atol=1e-4)

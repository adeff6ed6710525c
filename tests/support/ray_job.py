"""A driver on a Ray cluster of its own: `python -m tests.support.ray_job FOLDER`.

The cluster stays on loopback, and asks nothing of any other host.
"""

import contextlib
import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from preheat.distributed import Predictor
from preheat.errors import InvalidArgument
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples/embed_folder.py"


def start_cluster(home):
    # Even with usage statistics off, Ray asks each cloud's metadata server who it is, unless this
    # file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(
        HOME=str(home),
        PREHEAT_CACHE_DIR=str(home / "workers"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps it to loopback.
    )
    import ray

    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=str(home),
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )
    os.environ["PREHEAT_CACHE_DIR"] = str(home / "driver")
    return ray


def embed_with_a_death(folder):
    """The example, in which the worker that finishes the second batch is killed."""
    spec = importlib.util.spec_from_file_location("example", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))

    class Mortal(example.Embedder):
        def __call__(self, batch):
            result = super().__call__(batch)
            with (folder / "batches").open("a") as log:
                print(os.getpid(), "preheat.compiler" in sys.modules, file=log)
            if len((folder / "batches").read_text().splitlines()) > 1:
                with contextlib.suppress(FileExistsError):
                    (folder / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

    example.Embedder = Mortal
    paths = (folder / name for name in ("model.onnx", "tokenizer.json", "texts", "vectors"))
    sys.argv[1:] = map(str, paths)
    example.main()


def use_on_the_driver(folder):
    bundle = Predictor.compile(folder / "model.onnx")
    ids = np.ones((3, 2), np.int64)
    batch = {"input_ids": ids, "attention_mask": ids, "token_type_ids": ids, "row": np.arange(3)}
    assert list(Predictor(bundle)(batch)) == ["row", "last_hidden_state"]
    with pytest.raises(InvalidArgument, match="no output named 'states'"):
        Predictor(bundle, ["states"])
    with pytest.raises(InvalidArgument, match="missing from the feed: 'attention_mask'"):
        Predictor(bundle)({"input_ids": ids, "token_type_ids": ids})
    with pytest.raises(InvalidArgument, match="sm_90"):
        Predictor.compile(folder / "model.onnx", targets=["h100"])

    built = Predictor.compile(folder / "total.preheat")
    with pytest.raises(InvalidArgument, match=r"'total' has shape \(\), so it is no column"):
        Predictor(built)({"x": np.ones(3, np.float32)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as short:  # It holds sockets, whose paths have a limit.
        ray = start_cluster(Path(short))
        try:
            embed_with_a_death(given := Path(sys.argv[1]))
            use_on_the_driver(given)
        finally:
            ray.shutdown()

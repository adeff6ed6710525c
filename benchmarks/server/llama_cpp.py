"""llama-server and its 4-bit models, from a source tree of llama.cpp that is built in `build/`."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np

from benchmarks.server.harness import request
from corpus.language import SMOLLM2
from corpus.random_phi import Phi
from preheat import machine

_Q4_0 = np.dtype([("scale", np.float16), ("codes", np.uint8, 16)])
"""A block of 32 weights."""


def smollm2(source: Path) -> Path:
    """Q4_0 throughout, as the GenAI folder is. It is made once, by llama.cpp's own tools."""
    if not (model := source / "build" / "smollm2-q4_0.gguf").exists():
        patterns = ["*.json", "merges.txt", "model.safetensors"]
        checkpoint = huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=patterns)
        whole, partial = model.with_name("smollm2-f32.gguf"), model.with_suffix(".partial")
        convert = [sys.executable, str(source / "convert_hf_to_gguf.py"), checkpoint]
        subprocess.run([*convert, "--outtype", "f32", "--outfile", whole], check=True)
        quantize = source / "build" / "bin" / "llama-quantize"
        subprocess.run([quantize, "--pure", whole, partial, "Q4_0"], check=True)
        partial.rename(model)
        whole.unlink()
    return model


def random_phi(source: Path, phi: Phi) -> Path:
    """That shape in Q4_0, with random weights and made-up tokens. It is made once."""
    if (model := source / "build" / f"phi-{phi.layers}-q4_0.gguf").exists():
        return model
    sys.path.append(str(source / "gguf-py"))
    import gguf

    random, writer = np.random.default_rng(0), gguf.GGUFWriter(None, "phi3")
    writer.add_block_count(phi.layers)
    writer.add_context_length(phi.context)
    writer.add_embedding_length(phi.hidden)
    writer.add_feed_forward_length(phi.inner)
    writer.add_head_count(phi.heads)
    writer.add_head_count_kv(phi.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{x:02X}>" for x in range(256))]
    writer.add_token_list([*tokens, *(f"t{x}" for x in range(len(tokens), phi.vocabulary))])

    def add_matrix(name: str, rows: int, columns: int) -> None:
        blocks = np.empty((rows, columns // 32), _Q4_0)
        blocks["scale"] = random.choice([-0.2, 0.2], blocks.shape) / columns**0.5
        blocks["codes"] = random.integers(0, 256, blocks["codes"].shape, np.uint8)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.view(np.uint8), raw_dtype=kind)

    gains = np.ones(phi.hidden, np.float32)
    add_matrix("token_embd", phi.vocabulary, phi.hidden)
    for layer in (f"blk.{x}" for x in range(phi.layers)):
        writer.add_tensor(f"{layer}.attn_norm.weight", gains)
        add_matrix(f"{layer}.attn_qkv", (phi.heads + 2 * phi.kv_heads) * phi.head_size, phi.hidden)
        add_matrix(f"{layer}.attn_output", phi.hidden, phi.hidden)
        writer.add_tensor(f"{layer}.ffn_norm.weight", gains)
        add_matrix(f"{layer}.ffn_up", 2 * phi.inner, phi.hidden)
        add_matrix(f"{layer}.ffn_down", phi.hidden, phi.inner)
    writer.add_tensor("output_norm.weight", gains)
    add_matrix("output", phi.vocabulary, phi.hidden)
    writer.write_header_to_file(partial := model.with_suffix(".partial"))
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(model)


@contextlib.contextmanager
def llama_server(
    source: Path, model: Path, slots: int, context: int, *options: str
) -> Iterator[str]:
    """Its URL, once it is ready. `context` is for each slot."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(source / "build" / "bin" / "llama-server"), "-m", str(model)]
    command += f"--host 127.0.0.1 --port {port} --offline --no-webui --log-disable".split()
    command += ["-t", str(machine.physical_cores())]
    # No prompt comes twice, so saving each one's cache would only cost it time.
    command += f"-np {slots} -c {slots * context} --cache-ram 0".split()
    with subprocess.Popen([*command, *options]) as process:
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server ended with status {process.returncode}")
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(ConnectionError), request(url, "/health") as reply:
        return reply.status == 200
    return False

"""Two ranks generate with a sharded model, on the CPU or on one GPU."""

import contextlib
import io
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

import preheat.genai as og
from preheat import cli
from preheat.distributed import Communicator
from preheat.errors import InvalidArgument
from preheat.genai.core import kv_cache
from tests.distributed.scenarios.common import raises
from tests.distributed.scenarios.logits import open_shard, use_device
from tests.support.genai import begin, drain, finish, start, tokens_of
from tests.support.models import noise

PROMPT = [5, 80, 17, 200, 31, 9]
_found = {}


def set_up(device, folders):
    """`folders` holds the models `tiny`, `other` with other weights, and `odd` with 3 heads."""
    kv_cache._LEAST_TOKENS = 0  # Or a cache would start with room for the whole context.
    comm = Communicator()
    use_device(device, comm.rank)
    _found.update(device=device, folders=Path(folders), comm=comm)
    _found.update(sharded=_open("tiny", comm), whole=comm.rank or _open("tiny", None, "cpu"))


def _compile_once():
    os.environ["PREHEAT_CACHE_DIR"] = str(_found["folders"] / "cache")


def _open(name, comm, device=None):
    _compile_once()
    return open_shard(_found["folders"] / name, device or _found["device"], comm)


def _start(model, prompt=PROMPT, **options):
    return start(_found[model], prompt, **{"max_length": 20} | options)


def _everyones(value):
    return _found["comm"]._group.world.share(value)


def _as_the_whole_model(generate):
    got, want = generate("sharded"), _found["comm"].rank or generate("whole")
    assert got == _everyones(want)[0]


def check_a_cache_that_grows_gives_the_whole_models_text():
    def generate(model):
        generator, cache = _start(model, max_length=370), _found[model]._core.runner.cache
        before = cache.capacity
        generator.append_tokens(np.arange(350) % 256)
        assert cache.capacity > before
        return finish(generator)

    _as_the_whole_model(generate)


def check_beams_give_the_whole_models_texts():
    _as_the_whole_model(lambda x: finish(_start(x, num_beams=2, num_return_sequences=2), 2))


def check_an_engine_gives_the_whole_models_texts():
    def generate(model):
        _compile_once()
        engine = og.Engine(_found[model])
        prompts = [[*range(70), n] for n in range(3)]
        requests = [begin(engine, x, max_generated_tokens=n + 3) for n, x in enumerate(prompts)]
        events = drain(engine)
        return [tokens_of(events[x]) for x in requests]

    _as_the_whole_model(generate)


def _write_adapter(scale):
    folder, tensors = _found["folders"] / f"adapter {_found['comm'].rank} {scale}", {}
    for seed, module in enumerate(["self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj"]):
        for factor, shape in (("A", (3, 96)), ("B", (96, 3))):
            name = f"layers.0.{module}.lora_{factor}.weight"
            tensors[name] = noise(*shape, scale=scale, seed=seed)
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    return folder


def check_an_adapter_gives_the_whole_models_texts():
    def generate(model):
        _compile_once()
        adapters, texts = og.Adapters(_found[model]), []
        adapters.load(_write_adapter(0.2), "a")
        for has_adapter in (False, True):
            generator = _start(model)
            if has_adapter:
                generator.set_active_adapter(adapters, "a")
            texts += finish(generator)
        assert texts[0] != texts[1]
        return texts

    _as_the_whole_model(generate)


def check_ranks_with_different_adapters_are_stopped():
    adapters, rank = og.Adapters(_found["sharded"]), _found["comm"].rank
    with raises(RuntimeError, "rank 0: the adapter .*rank 1: the adapter "):
        adapters.load(_write_adapter(0.2 + rank), "a")
    with raises(RuntimeError, ["Rank 1 failed .*no adapter", "^There is no adapter"][rank]):
        adapters.load(_found["folders"] / "absent" if rank else _write_adapter(0.2), "a")


def check_a_prompts_logits_are_the_whole_models():
    _compile_once()
    _as_the_whole_model(lambda x: _start(x).get_output("logits").argmax(axis=2).tolist())


def check_ranks_draw_the_same_tokens_without_a_seed():
    texts = [finish(_start("sharded", do_sample=True, temperature=3.0)) for _ in range(3)]
    assert _everyones(texts) == [texts] * 2
    assert any(text != texts[0] for text in texts)


def check_ranks_with_different_prompts_are_stopped():
    with raises(InvalidArgument, "rank 0: the model's run over 6 tokens.*rank 1: "):
        _start("sharded", np.add(PROMPT, _found["comm"].rank))
    _as_the_whole_model(lambda model: finish(_start(model)))


def check_heads_that_do_not_divide_are_refused():
    with raises(RuntimeError, "has 3, .* among 2 ranks. The counts of ranks that work are: 1, 3."):
        _open("odd", _found["comm"])


def check_all_fail_if_one_cannot_load():
    _compile_once()
    rank = _found["comm"].rank
    with raises(RuntimeError, ["Rank 1 failed .*no folder", "^There is no folder"][rank]):
        og.Model(_found["folders"] / ["tiny", "absent"][rank], communicator=_found["comm"])


def check_ranks_with_different_weights_are_stopped():
    with raises(RuntimeError, "rank 0: the model .*rank 1: the model "):
        _open(["tiny", "other"][_found["comm"].rank], _found["comm"])


def _chat(typed, *options):
    _compile_once()
    said, noted = io.StringIO(), io.StringIO()
    device = "cpu" if _found["device"] == "cpu" else "cuda"
    command = ["chat", str(_found["folders"] / "tiny"), "--device", device, "--max-tokens", "8"]
    with (
        mock.patch("sys.stdin", io.StringIO(typed)),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(noted),
        raises(SystemExit, "^0$"),
    ):
        cli.main([*command, *options])
    return said.getvalue(), noted.getvalue()


def check_the_first_rank_chats_as_one_process_would():
    typed, rank = f"Hello\n{'long ' * 90}\nAgain\n", _found["comm"].rank
    said, noted = _chat("" if rank else typed, "--tensor-parallel")
    if rank:
        assert (said, noted) == ("", "")
    else:
        assert said == _chat(typed)[0]
        assert (noted.count("tokens read"), noted.count("Error: The prompt")) == (2, 1)


def check_ctrl_c_stops_an_answer_on_every_rank():
    decode, pieces = og.TokenizerStream.decode, []

    def interrupted(stream, token):
        pieces.append(token)
        if len(pieces) == 3 and _found["comm"].rank == 1:
            signal.raise_signal(signal.SIGINT)
        return decode(stream, token)

    with mock.patch.object(og.TokenizerStream, "decode", interrupted):
        _, noted = _chat("Hello\nAgain\n", "--tensor-parallel")
    assert _everyones(len(pieces)) == [3 + 8] * 2
    assert _found["comm"].rank or noted.count("; stopped]") == 1

"""`Engine`: many requests at once, each of which gets what it would alone."""

import gc
import shutil
from concurrent import futures
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest

import preheat.genai as og
from corpus.reference import worst_error
from preheat.genai.core.fair_lock import FairLock
from preheat.genai.core.kv_cache import KVCache
from preheat.genai.core.model_runner import ModelRunner
from preheat.genai.core.scheduler import Scheduler
from tests.support.genai import (
    ALL_OF_CHURN,
    END,
    TINY,
    Reference,
    assert_as_alone,
    begin,
    churn,
    drain,
    edited_graph,
    finish,
    open_model,
    some_tokens,
    start,
    tokens_of,
    write_concatenating_folder,
    write_folder,
)

SWITCH = 12
PROMPT = some_tokens(6).tolist()
Flags, Reason = og.EngineEventFlags, og.FinishReason


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    phi = replace(TINY, rotary_switch=SWITCH, block=0)
    return write_folder(tmp_path_factory.mktemp("rope"), phi)


@pytest.fixture(scope="module")
def model(folder):
    return open_model(folder, batching={"block_size": 4})


@pytest.fixture
def engine(model):
    return og.Engine(model)


def test_each_request_gets_its_own_logits_under_churn_and_preemption(folder):
    limits = {"block_size": 4, "num_blocks": 14, "max_scheduled_tokens": 9}
    assert churn(open_model(folder, batching=limits), Reference(folder), 40) == ALL_OF_CHURN


def test_each_request_gets_its_own_logits_with_a_gpus_steps_overlapped(folder, small_gpu):
    model = open_model(folder, "cuda", batching={"block_size": 4, "num_blocks": 14})
    churn(model, Reference(folder), 4)


@pytest.mark.gpu
def test_each_request_gets_its_own_logits_on_a_real_gpu(folder):
    limits = {"block_size": 4, "num_blocks": 30, "max_scheduled_tokens": 20}
    assert "prefix hit" in churn(
        open_model(folder, "cuda", batching=limits), Reference(folder), 100
    )


def test_each_request_gets_its_own_logits_from_a_decoder_that_concatenates_its_cache(tmp_path):
    folder = write_concatenating_folder(tmp_path)
    churn(open_model(folder, batching={"block_size": 4, "num_blocks": 14}), Reference(folder), 10)


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_folder_with_paged_attention_gives_the_dense_folders_logits(folder, tmp_path, is_pruned):
    """It is written as onnxruntime-genai's builder writes one, which no CPU can run there."""
    declare, node = onnx.helper.make_tensor_value_info, onnx.helper.make_node
    with edited_graph(paged := shutil.copytree(folder, tmp_path / "paged")) as graph:
        tables = {"block_table": 2, "cumulative_sequence_lengths": 1, "past_sequence_lengths": 1}
        tables |= {"logits_indices": 1} if is_pruned else {}
        caches = [declare(x.name, 1, ["blocks", 4, 1, 32]) for x in graph.input[2:]]
        del graph.input[:]
        graph.input.extend([declare("input_ids", 7, ["tokens"]), *caches])
        graph.input.extend(declare(x, 6, [None] * rank) for x, rank in tables.items())
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        for x in graph.node:
            x.input[:] = ["block_table" if name == "attention_mask" else name for name in x.input]
            if x.op_type == "GroupQueryAttention":
                x.op_type, x.input[5:7] = "PagedAttention", [*list(tables)[1:3], "block_table"]
        if is_pruned:
            head = graph.node.pop()
            graph.node.append(node("Gather", [head.input[0], "logits_indices"], ["picked"]))
            graph.node.append(node("MatMul", ["picked", head.input[1]], ["logits"]))
    churn(open_model(paged, batching={"block_size": 4}), Reference(folder), 5)


def test_events_equal_onnxruntime_genais(tmp_path):
    peer, folder = pytest.importorskip("onnxruntime_genai"), write_folder(tmp_path)
    (greedy,) = finish(start(open_model(folder), PROMPT, max_length=12))

    def story(og):
        engine, options = (
            og.Engine(open_model(folder, og=og, eos_token_id=eos)),
            og.RequestOptions(),
        )
        options.set_max_session_tokens(24)
        request, buffer, told = (
            engine.create_request(options=options),
            engine.create_event_buffer(4),
            [],
        )

        def run(steps=99):
            while engine.has_pending_requests() and (steps := steps - 1) >= 0:
                for x in engine.run(buffer):
                    usage = x.usage.prompt_tokens, x.usage.generated_tokens
                    told.append((int(x.flags), x.token, int(x.finish_reason), x.turn_id, usage))

        begin(engine, PROMPT, og, request, max_generated_tokens=2)
        run()
        request.rewind_to_start_of_turn(1)
        begin(engine, PROMPT, og, request)
        run()
        begin(engine, [1, 2], og, request, min_generated_tokens=4, repetition_penalty=1.5)
        run(2)
        told.append([request.cancel_turn(3), request.cancel_turn(3)])
        run()
        begin(engine, [3], og, request, min_generated_tokens=4)
        run()
        return told

    eos = [END, greedy[-2]]
    assert story(og) == story(peer)


def test_a_seed_gives_the_same_tokens_in_any_company(engine):
    kinds = [{"top_k": 0}, {"top_k": 0, "top_p": 0.8}, {"top_k": 7}, {"top_k": 100}, {"top_k": 1}]
    usual = {"do_sample": True, "seed": 0, "max_generated_tokens": 8, "temperature": 2}
    alone = [[begin(engine, PROMPT, **usual, **x), drain(engine)] for x in kinds]
    together = [begin(engine, PROMPT, **usual, **x) for x in kinds]
    events = drain(engine, capacity=2)
    assert [tokens_of(events[x]) for x in together] == [tokens_of(y[x]) for x, y in alone]
    assert len({tuple(tokens_of(x)) for x in events.values()}) > 3


def test_no_option_compiles_anything(engine, builds, monkeypatch):
    monkeypatch.setattr("preheat.engine.plan_cache.PlanCache.find", lambda *_: None)
    for count in (1, 3, 70, 259):
        sampling = {"do_sample": True, "top_k": count % 259, "top_p": 1 / count}
        begin(engine, [1] * count, max_generated_tokens=3, logprobs=count % 64, **sampling)
        begin(engine, PROMPT, max_generated_tokens=2, presence_penalty=count, logit_bias={count: 1})
        drain(engine)
    assert not builds


def test_penalties_and_biases_are_each_requests_own(folder, engine):
    reference, usual = Reference(folder), {"max_generated_tokens": 12, "logprobs": 4}
    kinds = [
        {"presence_penalty": -1.5, "frequency_penalty": 0.7, "logit_bias": {5: 9.0, 7: 8.5}},
        {"repetition_penalty": 1.6, "logit_bias": {PROMPT[0]: 7.0, END: -np.inf}},
        {},
    ]
    requests = [begin(engine, PROMPT, **usual, **x) for x in kinds]
    events = drain(engine)
    for request, kind in zip(requests, kinds, strict=True):

        def processed(text, kind=kind):
            logits, penalty = reference(text), kind.get("repetition_penalty", 1)
            logits[text] = np.where(logits < 0, logits * penalty, logits / penalty)[text]
            counts = np.bincount(text[len(PROMPT) :], minlength=len(logits))
            logits -= kind.get("frequency_penalty", 0) * counts
            logits -= kind.get("presence_penalty", 0) * (counts > 0)
            for token, bias in kind.get("logit_bias", {}).items():
                logits[token] += bias
            return logits

        assert_as_alone(PROMPT, events[request], processed)
        assert all(x.token == next(iter(x.top_logprobs)) for x in events[request][:-1])


def test_a_stop_string_may_span_tokens_and_split_a_character(model, engine):
    first, second = og.Tokenizer(model).encode("é").tolist()
    alternating = {"logit_bias": {first: 99, second: 90}, "frequency_penalty": 18}
    request = begin(engine, PROMPT, stop_strings=["x", "éé", "ééé"], **alternating)
    *_, last = events = drain(engine)[request]
    assert tokens_of(events) == [first, second] * 2
    assert (last.flags, last.finish_reason) == (
        Flags.TOKEN | Flags.TURN_FINISHED,
        Reason.STOP_STRING,
    )
    assert (last.matched_stop_string_index, last.usage.generated_tokens) == (1, 4)


def test_the_end_token_can_be_ignored(engine):
    ended, endless = (
        begin(engine, PROMPT, logit_bias={END: 99}, max_generated_tokens=2, ignore_eos=x)
        for x in (False, True)
    )
    events = drain(engine)
    assert (tokens_of(events[ended]), tokens_of(events[endless])) == ([], [END, END])


@pytest.mark.parametrize(
    "sampling", [{"top_k": 1}, {"top_k": 5}, {"top_k": 0, "top_p": 0.5}], ids=str
)
def test_logits_that_leave_no_choice_harm_no_other_request(model, engine, sampling):
    usual = {"do_sample": True, "max_generated_tokens": 3, "logprobs": 2, **sampling}
    hopeless = [
        begin(engine, PROMPT, logit_bias=dict.fromkeys(range(260), -np.inf), **usual),
        begin(engine, PROMPT, logit_bias={1: 3e38, 2: -1e300}, repetition_penalty=1e-38, **usual),
        begin(engine, PROMPT, temperature=1e-300, repetition_penalty=1e-300, **usual),
    ]
    other = begin(engine, PROMPT, max_generated_tokens=3)
    events = drain(engine)
    assert all(0 <= x < 260 for request in hopeless for x in tokens_of(events[request]))
    assert [PROMPT + tokens_of(events[other])] == finish(start(model, PROMPT, max_length=9))


def test_a_step_that_fails_on_a_gpu_ends_its_turn_and_the_engine_goes_on(folder, small_gpu):
    """Its fourth position lies past the end of the RoPE tables."""
    model = open_model(folder, "cuda", batching={"block_size": 4, "num_blocks": 14})
    engine = og.Engine(model)
    scheduler = model._core.scheduler
    scheduler.config = replace(scheduler.config, rope_switch=2, long_rope_offset=409)
    request = begin(engine, [1, 2], ignore_eos=True)
    *good, failure = drain(engine)[request]
    assert (len(good), failure.error_code) == (2, og.EngineErrorCode.ENGINE_EXECUTION_FAILURE)
    assert "too few positions" in failure.error
    request = begin(engine, [1], max_generated_tokens=1)
    assert len(tokens_of(drain(engine)[request])) == 1


def test_a_request_that_cannot_fit_fails_alone(folder):
    engine = og.Engine(open_model(folder, batching={"block_size": 4, "num_blocks": 3}))
    long, short = begin(engine, [1] * 13), begin(engine, [1], max_generated_tokens=3)
    events = drain(engine)
    (failure,) = events[long]
    assert failure.flags == Flags.FAILED | Flags.TURN_FINISHED
    assert failure.error_code == og.EngineErrorCode.REQUEST_UNSERVICEABLE
    assert "a KV cache of 13 tokens" in failure.error
    assert len(tokens_of(events[short])) == 3


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([260], {}, "260 is not in the vocabulary"),
        ([1] * 400, {}, "no room for an answer"),
        ([1], {"temperature": -1}, "temperature is -1.0, but must be at least 0"),
        ([1], {"max_generated_tokens": -1}, "not negative"),
        ([1], {"stop_strings": [""]}, "1 to 1024 bytes"),
        ([1], {"stop_strings": "end"}, "a list"),
        ([1], {"logit_bias": {260: 1}}, "260 is not in the vocabulary"),
        ([1], {"logit_bias": {1: np.nan}}, "must be a number"),
        ([1], {"logit_bias": {1: 10**400}}, "must be a number"),
        ([1], {"logprobs": 65}, "at most 64"),
    ],
)
def test_a_faulty_turn_is_explained(engine, prompt, options, message):
    with pytest.raises(RuntimeError, match=message):
        begin(engine, prompt, **options)
    assert not engine.has_pending_requests()


def test_a_request_has_one_turn_at_a_time_and_none_once_closed(engine):
    request = begin(engine, PROMPT)
    with pytest.raises(RuntimeError, match="Turn 1 is still going"):
        request.begin_turn([1])
    request.close()
    assert not engine.has_pending_requests()
    with pytest.raises(RuntimeError, match="closed"):
        request.begin_turn([1])


def test_generators_share_steps_and_free_their_blocks(model, monkeypatch):
    prompts, steps, run = [some_tokens(3, seed) for seed in range(6)], [], ModelRunner.start
    alone = [finish(start(model, x, max_length=11, min_length=11)) for x in prompts]
    generators = [start(model, x, max_length=11, min_length=11) for x in prompts]
    monkeypatch.setattr(ModelRunner, "start", lambda *x: (steps.append(None), run(*x))[1])
    for generator in generators * 8:
        generator.generate_next_token()
    assert list(map(finish, generators)) == alone
    assert len(steps) == 7
    del generators, generator
    gc.collect()
    assert model._core.scheduler.blocks.used == 0


def test_threads_may_generate_begin_and_cancel_at_once(model, engine):
    def work(prompt):
        for _ in range(5):
            request = begin(engine, prompt)
            yield finish(start(model, prompt, max_length=40))
            request.cancel_turn(1)

    prompts = [some_tokens(3 + n, n) for n in range(4)]
    alone = [finish(start(model, x, max_length=40)) for x in prompts]
    with futures.ThreadPoolExecutor(len(prompts)) as pool:
        jobs = [pool.submit(list, work(x)) for x in prompts]
        while futures.wait(jobs, 0.001).not_done:
            drain(engine)
    assert [x.result() for x in jobs] == [[x] * 5 for x in alone]


def interrupt(generator, *place):
    """Ctrl-C in that method, while the generator makes its next token."""
    with mock.patch.object(*place, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        generator.generate_next_token()


def test_ctrl_c_in_a_step_or_around_its_lock_loses_nothing(model):
    generator = start(model, PROMPT, max_length=11)
    for _ in range(2):
        generator.generate_next_token()  # It is chosen already, and the next one needs a step.
        for place in ((ModelRunner, "wait"), (Scheduler, "postprocess"), (FairLock, "release")):
            interrupt(generator, *place)
    assert finish(generator) == finish(start(model, PROMPT, max_length=11))


def test_ctrl_c_between_two_steps_of_beams_never_gives_a_wrong_text(model):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_length": len(PROMPT) + 12}
    wanted, generator = finish(start(model, PROMPT, **options), 3), start(model, PROMPT, **options)
    for _ in range(8):
        interrupt(generator, FairLock, "__enter__")
        generator.generate_next_token()
    assert finish(generator, 3) == wanted

    generator = start(model, PROMPT, **options)
    interrupt(generator, KVCache, "start_flush")
    with pytest.raises(RuntimeError, match="interrupted while it chose its beams"):
        generator.generate_next_token()
    generator.rewind_to(0)
    generator.append_tokens(PROMPT)
    assert finish(generator, 3) == wanted


def test_beams_share_the_blocks_of_their_prompt(model):
    gc.collect()
    generator = start(model, some_tokens(80), num_beams=4)
    for _ in range(3):
        generator.generate_next_token()
    assert model._core.scheduler.blocks.used <= 80 // 4 + 4


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_cache_in_float8_holds_the_nearest_keys(folder, tmp_path, is_fused):
    folder = folder if is_fused else write_concatenating_folder(tmp_path)
    models = open_model(folder), open_model(folder, batching={"kv_cache_dtype": "float8"})
    exact, rounded = (start(x, PROMPT) for x in models)
    for generator in (exact, rounded):
        generator.append_tokens([7])
    keys, wanted = (x.get_output("present.0.key") for x in (rounded, exact))
    np.testing.assert_array_equal(keys, wanted.astype(ml_dtypes.float8_e4m3fn).astype("f4"))
    assert 1e-4 < worst_error([rounded.get_logits()], [exact.get_logits()]) < 0.05


def test_a_cache_in_float8_is_refused_on_an_older_gpu(folder, card):
    card("sm_80")
    with pytest.raises(RuntimeError, match="float8 needs sm_89 or later"):
        open_model(folder, "cuda", batching={"kv_cache_dtype": "float8"})


def test_a_models_files_may_come_from_memory(folder, model, tmp_path):
    config = og.Config(copy := shutil.copytree(folder, tmp_path / "copy"))
    config.clear_providers()
    for name in ("model.onnx", "model.onnx.data"):
        config.add_model_data(name, (copy / name).read_bytes())
        (copy / name).unlink()
    ours, theirs = (finish(start(x, PROMPT, max_length=9)) for x in (og.Model(config), model))
    assert ours == theirs
    config.remove_model_data("model.onnx")
    with pytest.raises(RuntimeError, match="Cannot read"):
        og.Model(config)


def test_another_models_options_are_refused(folder, engine):
    """A bias for a token past this vocabulary would land on the next request's logits."""
    options = og.TurnOptions(og.Engine(open_model(folder)).create_request())
    with pytest.raises(RuntimeError, match="another Model"):
        engine.create_request().begin_turn(PROMPT, options)


def test_a_generator_ends_at_its_own_models_end_token(folder, model):
    (alone,) = finish(start(model, PROMPT, max_length=10))
    params = og.GeneratorParams(open_model(folder, eos_token_id=alone[-2]))
    params.set_search_options(max_length=10)
    generator = og.Generator(model, params)
    generator.append_tokens(PROMPT)
    assert finish(generator) == [alone]


def test_the_least_top_p_leaves_the_best_token(model):
    sampled = start(model, PROMPT, max_length=10, do_sample=True, top_k=0, top_p=1e-300)
    assert finish(sampled) == finish(start(model, PROMPT, max_length=10))

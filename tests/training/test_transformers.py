"""Transformers' own models beside eager PyTorch, in float32 and without dropout."""

import pytest
import torch

from tests.training.support import (
    TOLERANCE,
    VOCABULARY,
    distance,
    eager_and_wrapped,
    graph_count,
    left_to_pytorch,
    tokens,
)

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_attention_heads": 2}
ONE_LAYER = {**SIZES, "num_hidden_layers": 1, "intermediate_size": 48}
MODELS = {
    "BertForMaskedLM": {**ONE_LAYER, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "GPT2LMHeadModel": {**ONE_LAYER, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "LlamaForCausalLM": {**ONE_LAYER, "num_key_value_heads": 1},
    "T5ForConditionalGeneration": {
        **SIZES,
        "num_layers": 1,
        "d_kv": 16,
        "d_ff": 48,
        "dropout_rate": 0,
        "decoder_start_token_id": 0,
    },
}


def batch(rows, length, device):
    ids = tokens(rows, length, device)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, inputs):
    model.zero_grad()
    (loss := model(**inputs).loss).backward()
    return loss.detach()


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_a_hundred_steps_match_eager(name, best_device):
    kind = getattr(transformers, name)
    eager, wrapped = eager_and_wrapped(kind(kind.config_class(**MODELS[name])).to(best_device))

    counts = []
    for inputs in (batch(3, 17, best_device), batch(5, 70, best_device)):
        assert distance(step(wrapped, inputs), step(eager, inputs)) < TOLERANCE
        counts.append(graph_count(wrapped))
        pairs = zip(wrapped.named_parameters(), eager.parameters(), strict=True)
        for (path, ours), theirs in pairs:
            if path.endswith("key.bias"):  # A softmax ignores it, so both sides have only noise.
                assert ours.grad.norm() < 1e-8
            else:
                assert distance(ours.grad, theirs.grad) < TOLERANCE, path

    batches = [batch(4, length, best_device) for length in (8, 11, 16)]
    curves = []
    for model in (wrapped, eager):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for iteration in range(100):
            losses.append(step(model, batches[iteration % 3]))
            optimizer.step()
        curves.append(torch.stack(losses))
    assert curves[1][-1] < curves[1][0] * 0.7
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert counts == [graph_count(wrapped)] * 2, wrapped.explain()
    assert not left_to_pytorch(wrapped)


def test_gradients_of_hidden_states_and_of_the_kv_cache_match_eager(best_device):
    config = transformers.GPT2Config(**MODELS["GPT2LMHeadModel"])
    eager, wrapped = eager_and_wrapped(transformers.GPT2LMHeadModel(config).to(best_device))
    inputs, seen = batch(3, 17, best_device), []
    for model in (wrapped, eager):
        given = model(**inputs, output_hidden_states=True, use_cache=True)
        (cache,) = given.past_key_values.layers
        wanted = [given.logits, *given.hidden_states, cache.keys, cache.values, *model.parameters()]
        seen.append(torch.autograd.grad(given.loss + given.logits.square().mean(), wanted))
    assert all(distance(*pair) < TOLERANCE for pair in zip(*seen, strict=True))

"""The models of the training benchmark, and each way of running their step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

EAGER, OURS = "eager", "preheat"
SIDES = {
    OURS: "preheat",
    "preheat+FusedAdam": "preheat with FusedAdam",
    EAGER: "Eager",
    "compile": "torch.compile",
    "reduce-overhead": "torch.compile, reduce-overhead",
}
_LEARNING_RATE = 1e-5
"""Small, so that different dropout masks do not lead the sides apart."""


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    config: str
    batch: int
    length: int
    is_padded: bool
    layers: int = 12
    sizes: Mapping[str, Any] = field(default_factory=dict)
    """Where they are not Transformers' defaults."""


_LLAMA_3_2_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
CASES = {
    "bert": Case("BERT-base", "BertForMaskedLM", "BertConfig", 32, 128, is_padded=True),
    "gpt2": Case("GPT-2", "GPT2LMHeadModel", "GPT2Config", 8, 1024, is_padded=False),
    "llama": Case(
        "Eight layers of Llama-3.2-1B",
        "LlamaForCausalLM",
        "LlamaConfig",
        2,
        2048,
        False,
        8,
        _LLAMA_3_2_1B,
    ),
}


def build(case: Case, device: str, layers: int | None) -> tuple[Any, dict[str, Any]]:
    """Transformers' default dropout, with seeded weights and one seeded batch."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": layers or case.layers, **case.sizes}
    config = getattr(transformers, case.config)(use_cache=False, **sizes)
    with torch.device(device):
        model = getattr(transformers, case.model)(config).train()
        tokens = torch.randint(config.vocab_size, (case.batch, case.length))
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if case.is_padded:
            lengths = torch.randint(case.length // 2, case.length + 1, (case.batch, 1))
            batch["attention_mask"] = (torch.arange(case.length) < lengths).long()
    return model, batch


def prepare(side: str, model: Any, batch: dict[str, Any]) -> tuple[Any, Callable[[], Any]]:
    """The wrapped model, and a step of training that gives its loss."""
    import torch

    device = batch["input_ids"].device.type
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    if side.startswith(OURS):
        from preheat import training

        model = training.ORTModule(model, strict=True)
        if side != OURS:
            optimizer = training.FusedAdam(
                model.parameters(), _LEARNING_RATE, eps=1e-8, weight_decay=0.01
            )
    elif side != EAGER:
        model = torch.compile(model, mode=None if side == "compile" else side)

    def step() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().clone()

    return model, step

"""Fine-tunes a pretrained language model on text files, with Transformers' Trainer and one line.

pip install ".[train,cuda]" transformers accelerate
python examples/finetune.py notes/*.txt
torchrun --nproc-per-node 8 examples/finetune.py notes/*.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from preheat.training import ORTModule

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("texts", nargs="+", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="finetuned")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="tokens in each example")
parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
given = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(given.model)
text = "\n\n".join(path.read_text("utf-8-sig") for path in given.texts)
tokens = tokenizer(text, verbose=False).input_ids  # It is cut to length below.
starts = range(0, len(tokens) - given.length + 1, given.length)
examples = [dict.fromkeys(("input_ids", "labels"), tokens[n : n + given.length]) for n in starts]
if not examples:
    parser.error(f"The texts have {len(tokens)} tokens, and --length is {given.length}.")

model = AutoModelForCausalLM.from_pretrained(given.model)
model = ORTModule(model)  # The one line.

arguments = TrainingArguments(
    given.output,
    max_steps=given.steps,
    learning_rate=given.rate,
    bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=examples)
trainer.train()
trainer.save_model()
tokenizer.save_pretrained(given.output)
print(model.explain())

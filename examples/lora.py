"""Fine-tunes distilgpt2 with LoRA on Python's own reference text, as it is and after `fastdrop.convert`.

Both runs start from the same weights and see the same batches. Only their dropout masks differ.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdrop
from benchmarks.measure import kept_bytes

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, REPORT_EVERY = 4, 64, 10


def batches() -> Tensor:
    """[batches, BATCH, LENGTH] tokens, shuffled."""
    text = " ".join(" ".join(topics.values()).split())
    lines = list(dict.fromkeys(text.split(". ")))  # topics repeat each other, which would leak into the held-out text
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(". ".join(lines), verbose=False).input_ids)
    rows = tokens[: len(tokens) // (BATCH * LENGTH) * BATCH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows))].view(-1, BATCH, LENGTH)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: nn.Module, data: Tensor) -> float:
    model.eval()
    return sum(loss_of(model, tokens).item() for tokens in data) / len(data)


def fine_tune(name: str, model: nn.Module, train: Tensor, held_out: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    kept = kept_bytes(lambda: loss_of(model.train(), train[0]), model.parameters())
    print(f"{name:9}  keeps {kept / 2**20:.0f} MiB  held-out loss {held_out_loss(model, held_out):.3f}", end="")
    for step in range(1, steps + 1):
        loss_of(model.train(), train[step % len(train)]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % REPORT_EVERY == 0 or step == steps:
            print(f" {held_out_loss(model, held_out):.3f}", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = batches().to(args.device)
    config = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules="all-linear", fan_in_fan_out=True)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).to(args.device)
    converted = fastdrop.convert(copy.deepcopy(stock))

    print(fastdrop.explain(converted.base_model.model.transformer.h[0]), end="\n\n")
    print(f"Loss at the start and after every {REPORT_EVERY} steps:")
    for name, model in {"stock": stock, "converted": converted}.items():
        fine_tune(name, model, data[4:], data[:4], args.steps)


if __name__ == "__main__":
    main()

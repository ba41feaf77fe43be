"""Fine-tunes all of distilgpt2 on Python's own reference text, as it is and with `enable` and `convert`.

A seed fixes the order of the batches, so the two runs of a seed differ only in their dropout masks.
"""

import argparse
import copy
import statistics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import fastdrop
from examples.lora import MODEL, batches, held_out_loss, loss_of

HELD_OUT = 4  # batches


def fine_tune(model: nn.Module, train: Tensor, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for index in torch.randint(len(train), (steps,)):
        loss_of(model, train[index]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = batches().to(args.device)
    train, held_out = data[HELD_OUT:], data[:HELD_OUT]
    pretrained = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device)
    print(f"Held-out loss, from {held_out_loss(pretrained, held_out):.3f}, after {args.steps} steps with each seed:")

    for name in ("stock", "fastdrop"):
        if name == "fastdrop":
            fastdrop.enable()
            fastdrop.convert(pretrained)
        print(f"{name:9}", end="")
        losses = []
        for seed in range(args.seeds):
            losses.append(held_out_loss(fine_tune(copy.deepcopy(pretrained), train, args.steps, seed), held_out))
            print(f" {losses[-1]:.3f}", end="", flush=True)
        print(f"  mean {statistics.mean(losses):.3f}, range {min(losses):.3f} to {max(losses):.3f}")


if __name__ == "__main__":
    main()

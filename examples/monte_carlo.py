"""Monte Carlo dropout: the average of sampled networks, beside the one network that eval mode gives."""

import argparse

import torch
import torch.nn.functional as F
from tqdm import trange

import fastdrop
from examples import digits
from examples.training import dense, evaluate, shuffled, train_epoch


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=25)
    options = parser.parse_args(arguments)
    train, (images, labels) = digits.load()
    torch.manual_seed(0)
    model = fastdrop.Sequential(*dense()).to(digits.DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, fused=True)
    for _ in trange(options.epochs, unit="epoch"):
        train_epoch(model, optimizer, train, shuffled(train))
    print("eval mode: loss {:.3f}, error {:.1%}".format(*evaluate(model, (images, labels))))

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.train()
    with torch.no_grad():
        samples = torch.stack([model(images).softmax(1) for _ in range(50)])
    for count in (1, 5, 50):
        average = samples[:count].mean(0)
        wrong = average.argmax(1) != labels
        print(f"{count:>2} sampled: loss {F.nll_loss(average.log(), labels):.3f}, error {wrong.float().mean():.1%}")
    dissent = (samples.argmax(2) != average.argmax(1)).float().mean(0)
    print(f"samples that dissent: {dissent[~wrong].mean():.0%} on right answers, {dissent[wrong].mean():.0%} on wrong")


if __name__ == "__main__":
    main()

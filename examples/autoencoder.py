"""A denoising autoencoder: dropout on the input blanks half the pixels, and the network learns to fill them in."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.image import imsave
from torch import nn
from tqdm import trange

import fastdrop
from examples import digits
from examples.training import shuffled, train_epoch


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--picture", type=Path, default=Path("build/autoencoder.png"))
    options = parser.parse_args(arguments)
    train, test = (images.flatten(1) for images, _ in digits.load())
    torch.manual_seed(0)
    model = nn.Sequential(fastdrop.DropoutLinear(784, 512, p=0.5), nn.ReLU(), nn.Linear(512, 784)).to(digits.DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in trange(options.epochs, unit="epoch"):
        train_epoch(model, optimizer, (train, train), shuffled((train, train)), F.binary_cross_entropy_with_logits)

    # A key makes the mask repeatable, so the picture can show what the network saw.
    key = fastdrop.new_key(digits.DEVICE)
    blanked = test * fastdrop.keep_mask(test, 0.5, key)
    with torch.no_grad():
        restored = model[1:](
            fastdrop.functional.dropout_linear(test, model[0].weight, model[0].bias, key=key)
        ).sigmoid()
    print(f"squared error: blanked {F.mse_loss(blanked, test):.4f}, restored {F.mse_loss(restored, test):.4f}")
    sheet = torch.stack([test, blanked, restored])[:, :16].view(3, 16, 28, 28).transpose(1, 2).reshape(84, -1)
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    imsave(options.picture, sheet.cpu(), cmap="gray_r")
    print(f"originals, blanked and restored: {options.picture}")


if __name__ == "__main__":
    main()

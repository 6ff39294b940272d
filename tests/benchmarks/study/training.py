"""The models of the study, and their training."""

import copy
import math

import torch
from torch import nn

RATE = 2e-3
MODELS = ("MLP, decaying", "MLP, constant", "Convolutional, decaying", "Convolutional, constant")


def perceptron(length, features, classes):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(length * features, 128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


class Convolution(nn.Module):
    """`Conv1d` for (batch, time, channels). At these sizes it takes less time on a CPU."""

    def __init__(self, channels, filters, width, stride):
        super().__init__()
        self.linear = nn.Linear(channels * width, filters)
        self.width = width
        self.stride = stride

    def forward(self, x):
        channels = x.shape[2]
        return self.linear(x.flatten(1).unfold(1, self.width * channels, self.stride * channels))


def convolutional(length, features, classes):
    layers = [Convolution(features, 16, 8, 4), nn.ReLU(), Convolution(16, 32, 5, 2), nn.ReLU(), nn.Flatten()]
    width = nn.Sequential(*layers)(torch.zeros(1, length, features)).shape[1]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def train_and_score(batches, steps, seed, validation):
    """For each of MODELS, the mean recall over the classes in percent, and the held-out loss.

    `validation` has as many windows of each class. A decaying rate follows a cosine down to 0.
    """
    torch.manual_seed(seed)
    held_x, held_y = validation
    models = []
    for make in (perceptron, convolutional):
        model = make(*held_x.shape[1:], int(held_y.max()) + 1)
        models += [model, copy.deepcopy(model)]
    optimizer = torch.optim.Adam([{"params": model.parameters()} for model in models], RATE, fused=True)
    for step, (x, y) in zip(range(steps), batches, strict=True):
        for decaying in optimizer.param_groups[::2]:
            decaying["lr"] = RATE * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        sum(nn.functional.cross_entropy(model(x), y) for model in models).backward()
        optimizer.step()
    with torch.no_grad():
        logits = [torch.cat([model(some) for some in held_x.split(2048)]) for model in models]
    return {
        "recall": [100 * (each.argmax(1) == held_y).double().mean().item() for each in logits],
        "loss": [nn.functional.cross_entropy(each, held_y).item() for each in logits],
    }

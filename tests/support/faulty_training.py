"""Small models of three families, and a training loop into which a fault can be put."""

import warnings

import torch
from torch import nn

import pytree_nb as pt


class Net(nn.Module):
    """A first layer, repeated blocks and a head. Each block has a norm, a ReLU and dropout."""

    def __init__(self, family):
        super().__init__()
        self.family = family
        if family == "conv":
            self.stem = nn.Conv1d(3, 16, 3)
            blocks = (
                nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
                for _ in range(2)
            )
        elif family == "attention":
            self.stem = nn.Embedding(50, 16)
            blocks = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2))
        else:
            self.stem = nn.Linear(5, 16)
            blocks = (
                nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Dropout(0.1))
                for _ in range(2)
            )
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(16, 2)

    def batch(self):
        if self.family == "attention":
            return torch.randint(50, (8, 6))
        shape = (8, 3, 6) if self.family == "conv" else (8, 5)
        return torch.randn(shape).to(self.head.weight.dtype)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mT if self.family == "conv" else x)

    def before_relu(self):
        """The name of the layer whose output goes into the last ReLU."""
        return "blocks.1.linear1" if self.family == "attention" else "blocks.1.1"


class Job:
    """A sound training. A subclass overrides a part of it."""

    steps = 8

    def __init__(self, family="mlp"):
        torch.manual_seed(0)
        self.model = Net(family)
        self.change_model()
        self.optimizer = self.make_optimizer()
        self.set_up()

    def change_model(self):
        pass

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 1e-3)

    def set_up(self):
        pass

    def loss(self):
        return (self.model(self.model.batch()).float() - 1).square().mean()

    def before(self, step):
        pass

    def step(self, step):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def train(self):
        for step in range(1, self.steps + 1):
            self.before(step)
            self.step(step)

    def monitored(self, store, **options):
        """Train, and give the monitor's findings and all that it said."""
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with pt.monitor(self.model, self.optimizer, store, **options) as monitor:
                self.train()
        return monitor.findings, [str(x.message) for x in said if x.category is pt.PytreeWarning]

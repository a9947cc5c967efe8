"""Small models whose blocks compute whatever a test passes in."""

from torch import nn

from tests.support.twins import data


class Block(nn.Module):
    """Computes `body(self, x)`, and holds `held`."""

    def __init__(self, body, held=None):
        super().__init__()
        self.first, self.second, self.body, self.held = nn.Linear(16, 16), nn.Linear(16, 16), body, held

    def forward(self, x, *extra):
        return self.body(self, x, *extra)


def stacked(body, hold=lambda: None):
    return lambda: nn.Sequential(Block(body, hold()), Block(body, hold()))


def squares(model, step=0):
    return model(data(step, 40, 16)).square().mean()


def two_layers(self, x):
    return self.second(self.first(x).tanh())

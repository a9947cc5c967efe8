"""Models that use their weights in every way that we know of. Each entry builds one, and gives its loss at a step."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.support.twins import data, ids


def mlp():
    return nn.Sequential(nn.Linear(16, 48), nn.ReLU(inplace=True), nn.LayerNorm(48), nn.Linear(48, 16))


def vector_loss(model, step):
    return (model(data(step, 5, 16)) - data(step + 100, 5, 16)).square().mean()


def image_loss(model, step):
    return F.cross_entropy(model(data(step, 4, 3, 8, 8)), ids(step, 5, 4))


def sequence_loss(model, step):
    return model(data(step, 2, 6, 16)).sub(1).square().mean()


def token_loss(model, step):
    tokens = ids(step, 90, 3, 7)
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten())


def convolutional():
    block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.PReLU(), nn.Dropout(0.2))
    return nn.Sequential(nn.Conv2d(3, 16, 3), block, nn.GroupNorm(4, 16), nn.Flatten(), nn.Linear(576, 5))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRU(16, 16, batch_first=True), nn.GRUCell(16, 16)
        self.mix = nn.Linear(16, 16)

    def forward(self, x):
        x, state = self.gru(self.lstm(x)[0], x.new_zeros(1, len(x), 16))[0], x.new_zeros(len(x), 16)
        for position in x.unbind(1):
            state = self.mix(self.cell(position, state))
        return state


class Tied(nn.Module):
    def __init__(self, **embedding):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(90, 16, **embedding), nn.Linear(16, 16), nn.Linear(16, 90)
        self.position = nn.Parameter(torch.randn(64, 16))
        if "sparse" not in embedding:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens) + self.position[12 : 12 + tokens.shape[1]]).tanh() / 4)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 16)


class Lends(Pair):
    def forward(self, x):
        return self.b(self.a(self.a(x).tanh() @ self.a.weight)) + self.b.weight.T[3] + self.a.weight.square().mean()


class Branches(Pair):
    """Uses `rare` only now and then, and `never` never."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.b(self.a(self.rare(x) if x[0, 0] > 0.5 else x))


class Checkpoints(Pair):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(16, 16), reentrant
        self.b.requires_grad_(False)

    def forward(self, x):
        return checkpoint(
            lambda h: self.b(self.a(self.b(self.a(h)).tanh())), self.first(x), use_reentrant=self.reentrant
        )


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.pow(3).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.pow(3), grad.T @ x * 3 * weight.square()


class Custom(Pair):
    def forward(self, x):
        return self.b(_Cube.apply(x, self.a.weight))


class CachesView(Pair):
    """One view from before `prepare`, and one that it renews whenever the weight's address or version changes."""

    def __init__(self):
        super().__init__()
        self.early, self.small = self.a.weight.detach().T, nn.Parameter(torch.randn(16))
        self.key = self.late = None

    def forward(self, x):
        if self.key != (key := (self.small.data_ptr(), self.small._version)):
            self.key, self.late = key, self.small.detach() * 2
        return self.b(self.a(x) + x @ self.early) * self.small + self.late


class Noisy(Pair):
    """RReLU fills a tensor after it has saved it."""

    def forward(self, x):
        return self.b(F.rrelu(self.a(x), training=True))


class Spectral(Pair):
    """Keeps a complex weight as pairs of reals. Backward takes its conjugate, which is a view."""

    def forward(self, x):
        weight = torch.view_as_complex(self.a.weight.float().view(32, 8, 2))
        mixed = torch.fft.rfft(x.float())[:, :8] @ weight.T
        return self.b(mixed.real + mixed.imag / 2 + weight.conj().imag[:, 0])


def reparametrised():
    layers = [nn.Linear(16, 16) for _ in range(6)]
    parametrizations.weight_norm(layers[0])
    parametrizations.spectral_norm(layers[1])
    parametrizations.orthogonal(layers[2])
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(layers[3])
    nn.utils.spectral_norm(layers[4])
    prune.l1_unstructured(layers[5], "weight", 0.3)
    return nn.Sequential(*layers)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def odd_strides():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(16, 48).T / 4)
    model[3].weight = nn.Parameter((torch.randn(16, 96) / 8)[:, ::2])
    model.scalar, model.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0, 3))
    model.register_forward_hook(lambda m, _, out: out * m.scalar + m.nothing.sum())
    return model


ZOO = {
    "mlp": (mlp, vector_loss),
    "convolutional": (convolutional, image_loss),
    "channels last": (lambda: convolutional().to(memory_format=torch.channels_last), image_loss),
    "recurrent": (Recurrent, sequence_loss),
    "transformer": (transformer, sequence_loss),
    "tied": (Tied, token_loss),
    "max_norm": (lambda: Tied(max_norm=2.0, padding_idx=-3, scale_grad_by_freq=True), token_loss),
    "lends": (Lends, vector_loss),
    "branches": (Branches, vector_loss),
    "checkpoint": (lambda: Checkpoints(False), vector_loss),
    "reentrant checkpoint": (lambda: Checkpoints(True), vector_loss),
    "custom function": (Custom, vector_loss),
    "cached views": (CachesView, vector_loss),
    "spectral": (Spectral, vector_loss),
    "rrelu": (Noisy, vector_loss),
    "reparametrised": (reparametrised, vector_loss),
    "odd strides": (odd_strides, vector_loss),
}

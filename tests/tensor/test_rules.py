"""Every family of rules: plain PyTorch's values and gradients, no fallback, and no more traffic than it needs.

Each case gives the bytes that two ranks send in all, forward and backward. On four ranks, where pieces of these
small tensors are uneven or empty, the values are checked alone.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import outgrow as og
from tests.ranks import run
from tests.tensor.support import PLAIN, check, data

FREE = (0, 0)
X, CUBE = data(5, 6), data(3, 5, 4)
ODDS = X.sigmoid()
IMAGES = data(3, 4, 6, 6)
IDS = torch.tensor([[0, 6, 3], [3, 3, 5], [1, 4, 6]])
TARGETS = torch.tensor([0, 5, -100, 2, 3])
TIES = torch.tensor([[1.0, 7.0], [7.0, 0.0], [3.0, 7.0], [7.0, 2.0], [0.0, 7.0]])


def reduced(numel):
    """An all-reduce, or a swap of statistics, of so many fp32 values: each rank sends its own."""
    return 2 * 4 * numel


def moved(numel):
    """So many fp32 values change rank, as in a gather."""
    return 4 * numel


def attention(**options):
    return lambda *xs: F.scaled_dot_product_attention(*xs, **options)


def batch_norm(training):
    def fn(x, weight, bias):
        statistics = torch.zeros(4), torch.ones(4)
        return F.batch_norm(x, *statistics, weight, bias, training), statistics

    return fn


def in_use(build, call):
    """Without gradients and in eval mode, PyTorch's layers run as one fused operator."""
    return torch.no_grad()(lambda x: call(build().eval(), x))


ATTENTION = functools.partial(torch.nn.MultiheadAttention, 4, 2, batch_first=True)
ENCODER = functools.partial(torch.nn.TransformerEncoderLayer, 4, 2, 8, batch_first=True)
PADDING = torch.arange(5) >= torch.tensor([[5], [3], [2]])
HEADS, GROUPS = data(2, 6, 5, 4), data(2, 3, 5, 4, seed=1)

POINTWISE = {
    "chain": (lambda a, b: (a * b + 2).tanh() / b.exp(), [X, data(5, 6, seed=1)], [0, 0], FREE),
    "broadcast weight": (lambda a, b: F.gelu(a * b), [X, data(6)], [0, PLAIN], (0, reduced(6))),
    "weight split alike": (lambda a, b: torch.where(a > 0, a, b), [X, data(6)], [1, 0], FREE),
    "rows with columns": (lambda a, b: a + b, [data(4, 6), data(4, 6, seed=1)], [0, 1], (moved(12), moved(12))),
    "in place": (lambda a: (a * 1).relu_().add(1).mul_(2), [X], [1], FREE),
    "casts": (lambda a: a.double().float().contiguous(), [X], [0], FREE),
    "sums stay pending": (lambda a, b: -(a + b * 3) / 2, [X, data(5, 6, seed=1)], ["sum", "sum"], FREE),
    "sum plus a number": (lambda a: a + 1, [X], ["sum"], (reduced(30), 0)),
    "sum changed in place": (lambda a: (a * 1).view(6, 5).relu_().exp(), [X], ["sum"], (reduced(30), 0)),
    "sum plus a tensor": (lambda a, b: a + b, [X, X], ["sum", PLAIN], (reduced(30), 0)),
    "sum into a non-linear function": (torch.sigmoid, [X], ["sum"], (reduced(30), 0)),
    "sum times infinity": (lambda a: a * torch.inf, [X], ["sum"], (reduced(30), 0)),
    "sum to integers": (lambda a: a.long(), [X * 10], ["sum"], (reduced(30), 0)),
    "sum beside a shard": (lambda a, b: a * b, [X, X], ["sum", 0], (moved(30), moved(60))),
    "foreach": (lambda a, b: torch._foreach_mul(torch._foreach_sin([a, b]), [2.0, 3.0]), [X, CUBE], [0, 2], FREE),
    "foreach lists": (lambda a, b: torch._foreach_addcmul([a, b], [a, b], [a, b], 0.5), [X, CUBE], [1, 1], FREE),
    "foreach norm": (lambda a, b: torch._foreach_norm([a, b]), [X, CUBE], [0, 2], (reduced(2), 0)),
}
REDUCTIONS = {
    "sum of whole dim": (lambda a: a.sum(1), [X], [0], FREE),
    "sum": (lambda a: a.sum(0), [X], [0], FREE),
    "mean": (lambda a: a.mean(), [X], [0], FREE),
    "mean of two rows": (lambda a: a.mean(0, keepdim=True), [data(2, 3)], [0], FREE),
    "max": (lambda a: a.max(), [X], [0], (reduced(1), 2 * 8)),
    "max of two rows": (lambda a: a.detach().amax(0), [data(2, 3) - 9], [0], (reduced(3), 0)),
    "max with position": (lambda a: tuple(a.max(0)), [TIES], [0], (reduced(2) + 2 * 8 * 2, 0)),
    "argmin": (lambda a: a.argmin(), [TIES], [1], (reduced(1) + 2 * 8, 0)),
    "argmax of NaN": (lambda a: a.argmax(0), [TIES.where(TIES != 2, torch.nan)], [0], (reduced(2) + 2 * 8 * 2, 0)),
    "norm": (lambda a: a.norm(), [X], [0], (reduced(1), 0)),
    "norms": (lambda a: [a.norm(p, 0) for p in (1, 3, torch.inf)], [data(2, 3)], [0], None),
    "variance": (lambda a: torch.var_mean(a.detach(), 0), [X + 100], [0], (reduced(12), 0)),
    "deviation": (lambda a: a.std(), [X], [1], (reduced(2), reduced(1))),
    "logsumexp": (lambda a: a.logsumexp(1), [X], [1], (reduced(5), 0)),
    "prod": (lambda a: a.detach().prod(0), [X], [0], (reduced(6), 0)),
    "prod and its gradient": (lambda a: [a.prod(), a.relu().prod(0)], [data(3, 2)], [0], None),
    "distance": (torch.dist, [X, X.flip(0)], [0, 0], (reduced(1), 0)),
    "any and all": (lambda a: [(a > 1).any(), (a > -1).all(0)], [X], [0], (2 + 2 * 6, 0)),
    "softmax over rows": (lambda a: a.softmax(1), [X], [0], FREE),
    "softmax": (lambda a: a.softmax(1), [X], [1], (reduced(10), reduced(5))),
    "log softmax": (lambda a: a.log_softmax(0), [data(2, 3)], [0], (reduced(6), reduced(3))),
    "bincount": (lambda i, w: torch.bincount(i, w.detach()), [IDS.flatten(), data(9)], [0, 0], (2 * 16, 0)),
    "bincount of integers": (lambda i: torch.bincount(i, minlength=9), [IDS[0]], [0], (2 * 16, 0)),
}
PRODUCTS = {
    "rows": (torch.matmul, [X, data(6, 4)], [0, PLAIN], (0, reduced(24))),
    "columns": (torch.matmul, [X, data(6, 4)], [PLAIN, 1], (0, reduced(30))),
    "inner": (torch.matmul, [X, data(6, 4)], [1, 0], FREE),
    "inner with a bias": (F.linear, [X, data(4, 6), data(4)], [1, 1, PLAIN], FREE),
    "inner with a split bias": (F.linear, [data(2, 40), data(4, 40), data(4)], [1, 1, 0], (moved(4), 0)),
    "uneven batch": (F.linear, [CUBE, data(2, 4), data(2)], [0, PLAIN, PLAIN], (0, reduced(10))),
    "sequence": (F.linear, [CUBE, data(2, 4)], [1, PLAIN], (0, reduced(8))),
    "batched": (torch.bmm, [CUBE, data(3, 4, 2)], [0, 0], FREE),
    "batched with an addend": (torch.baddbmm, [data(3, 5, 2), CUBE, data(3, 4, 2)], [0, 0, 0], FREE),
    "batch summed": (torch.addbmm, [data(5, 2), CUBE, data(3, 4, 2)], [PLAIN, 0, 0], FREE),
    "heads": (lambda a: a @ a.mT, [GROUPS], [1], FREE),
    "einsum": (lambda a, b: torch.einsum("bhqd,bhkd->bhqk", a, b), [GROUPS, GROUPS], [1, 1], FREE),
    "vector": (torch.mv, [X, data(6)], [1, 0], FREE),
    "dot": (torch.dot, [data(5), data(5, seed=1)], [0, 0], FREE),
    "outer": (torch.outer, [data(5), data(3)], [0, PLAIN], (0, reduced(3))),
    "bilinear": (F.bilinear, [X, data(5, 3), data(2, 6, 3)], [0, 0, PLAIN], (0, reduced(36))),
    "attention module in use": (in_use(ATTENTION, lambda m, x: m(x, x, x, PADDING)), [CUBE], [0], FREE),
    "encoder layer in use": (in_use(ENCODER, lambda m, x: m(x, None, PADDING)), [CUBE], [0], FREE),
    "embedding of rows": (F.embedding, [IDS, data(7, 4)], [PLAIN, 0], FREE),
    "embedding of columns": (lambda i, w: F.embedding(i, w, padding_idx=3), [IDS, data(7, 4)], [PLAIN, 1], FREE),
    "embedding of a batch": (F.embedding, [IDS, data(7, 4)], [0, PLAIN], (0, reduced(28))),
    "attention over the batch": (attention(is_causal=True), [HEADS] * 3, [0] * 3, FREE),
    "attention over heads": (lambda q: attention()(q, q, q, data(5, 5)), [GROUPS], [1], FREE),
    "attention over groups": (attention(enable_gqa=True), [HEADS[:, :4], *[GROUPS[:, :2]] * 2], [1] * 3, FREE),
    "attention with one group": (
        attention(enable_gqa=True), [HEADS, *[GROUPS[:, :1]] * 2], [1, PLAIN, PLAIN], (0, reduced(80))
    ),
    "attention over queries": (attention(), [GROUPS] * 3, [2, PLAIN, PLAIN], (0, reduced(240))),
    "attention with dropout": (attention(dropout_p=0.3), [GROUPS] * 3, [1] * 3, FREE),
}  # fmt: skip
SHAPES = {
    "flatten uneven rows": (torch.flatten, [X], [0], FREE),
    "flatten two rows": (torch.flatten, [data(2, 3)], [0], FREE),
    "flatten columns": (lambda a: a.flatten().exp().view(5, 6), [X], [1], FREE),
    "unflatten": (lambda a: a.view(5, 2, 3), [X], [1], FREE),
    "unflatten across ranks": (lambda a: a.view(5, 3, 2), [X], [1], (moved(5), moved(5))),
    "reshape across ranks": (lambda a: a.reshape(6, 5), [X], [0], (moved(3), moved(3))),
    "permute": (lambda a: a.permute(2, 0, 1).transpose(0, 1).reshape(3, 20), [CUBE], [1], FREE),
    "squeeze": (lambda a: a.unsqueeze(0).squeeze()[None], [data(1, 5, 1)], [1], FREE),
    "expand": (lambda a: a.expand(2, 5, 3), [data(5, 1)], [0], FREE),
    "slice whole dim": (lambda a: [a[:, 1::2], a[:, 3]], [X], [0], FREE),
    "slice in place": (lambda a: a[1:], [X], [0], FREE),
    "slice across ranks": (lambda a: a[:4], [X], [0], (moved(6), moved(6))),
    "slice with a step": (lambda a: a[:, 2::3], [X], [1], FREE),
    "slice of a merged dim": (lambda a: a.flatten()[7:20:2], [X], [1], None),
    "select": (lambda a: a[3], [X], [0], (moved(6), 0)),
    "split whole dim": (lambda a: a.split(4, 1), [X], [0], FREE),
    "split": (lambda a: a.split([2, 4], 1), [X], [1], (moved(10), moved(10))),
    "unbind": (lambda a: a.unbind(1), [X], [0], FREE),
    "cat whole dim": (lambda a, b: torch.cat([a, b], 1), [X, data(5, 2)], [0, 0], FREE),
    "cat": (lambda a, b: torch.cat([a, b]), [X, data(3, 6)], [0, 0], (moved(18), moved(18))),
    "cat of vectors": (lambda a, b: torch.cat([a, torch.empty(0), b]), [data(1), data(4)], [0, 0], FREE),
    "stack": (lambda a, b: torch.stack([a, b], 1), [X, X], [1, 1], FREE),
    "broadcast": (torch.broadcast_tensors, [X, data(1, 6)], [0, 0], (moved(6), 0)),
    "along a whole dim": (lambda a: [a.cumsum(1), a.flip(1), a.sort(1)[0], F.pad(a, (1, 2))], [X], [0], FREE),
    "along the split dim": (lambda a: a.cumsum(0), [data(4, 6)], [0], (reduced(6), reduced(6) + moved(48))),
    "scan of a vector": (lambda a: [a.cumsum(0), a.detach().cumprod(0), (a > 0).cumsum(0)], [data(5)], [0], None),
    "flip": (lambda a: a.flip(0, 1), [X], [0], (moved(24), moved(24))),
    "windows and diagonals": (lambda a: [a.unfold(1, 2, 2), a.diagonal(1, 2, 1)], [CUBE], [0], FREE),
    "select_scatter": (lambda a, b: a.select_scatter(b, 1, 2), [X, data(5)], [0, 0], FREE),
}
LAYERS = {
    "layer norm": (
        lambda x, w, b: F.layer_norm(x, [4], w, b), [CUBE, data(4), data(4)], [1, PLAIN, PLAIN], (0, reduced(8))
    ),
    "layer norm across ranks": (
        lambda x, w, b: F.layer_norm(x, [6], w, b), [X, data(6), data(6)], [1, 0, 0], (reduced(10), reduced(10))
    ),
    "layer norm with all three split by rows": (
        lambda x, w, b: F.layer_norm(x, [5, 4], w, b), [CUBE, data(5, 4), data(5, 4, seed=1)], [0, 0, 0], None
    ),
    "rms norm": (lambda x, w: F.rms_norm(x, [4], w), [CUBE, data(4)], [0, PLAIN], (0, reduced(4))),
    "rms norm across ranks": (lambda x, w: F.rms_norm(x, [6], w), [X, data(6)], [1, 0], (reduced(5), reduced(5))),
    "group norm": (lambda x, w: F.group_norm(x, 2, w), [IMAGES, data(4)], [1, 0], FREE),
    "batch norm": (batch_norm(True), [IMAGES, data(4), data(4)], [0, PLAIN, PLAIN], (reduced(8), reduced(8))),
    "batch norm in use": (batch_norm(False), [IMAGES, data(4), data(4)], [0, PLAIN, PLAIN], (0, reduced(8))),
    "cross-entropy": (F.cross_entropy, [X, TARGETS], [0, 0], (reduced(3), 0)),
    "cross-entropy over a vocabulary": (F.cross_entropy, [X, TARGETS], [1, PLAIN], (reduced(13), reduced(5))),
    "cross-entropy by token": (
        lambda x, t: F.cross_entropy(x, t, data(6).abs(), reduction="none"), [X, TARGETS], [1, PLAIN],
        (reduced(15), reduced(5)),
    ),
    "smoothed cross-entropy": (lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), [X, TARGETS], [1, PLAIN], None),
    "smoothed and weighted cross-entropy": (
        lambda x, t, w: F.cross_entropy(x, t, w.detach(), label_smoothing=0.1), [X, TARGETS, ODDS[0]], [0, 0, None],
        None,
    ),
    "triplets": (F.triplet_margin_loss, [X, X.flip(0), X.flip(1)], [0, 0, 0], FREE),
    "fractional pooling": (lambda x: [F.fractional_max_pool2d(y, 2, 3) for y in (x, x[0])], [IMAGES], [1], FREE),
    "fractional pooling in 3-d": (lambda x: F.fractional_max_pool3d(x, 2, 2), [data(3, 1, 4, 4, 4)], [0], FREE),
    "sampling": (lambda x, at: F.grid_sample(x, at, align_corners=False), [IMAGES, data(3, 2, 2, 2)], [0, 0], FREE),
    "cross-entropy of images": (F.cross_entropy, [IMAGES, IMAGES.argmin(1)], [0, 0], (reduced(3), 0)),
    "means": (lambda a, b: [f(a, b) for f in (F.mse_loss, F.l1_loss, F.huber_loss)], [X, X.flip(0)], [0, 0], FREE),
    "summed loss": (lambda a, b: F.smooth_l1_loss(a, b, reduction="sum"), [X, X.flip(0)], [1, 1], FREE),
    "binary losses": (
        lambda a: [F.binary_cross_entropy(a.sigmoid(), ODDS), F.binary_cross_entropy_with_logits(a, ODDS)],
        [X], [0], FREE,
    ),
    "divergence": (lambda a: F.kl_div(a, X.softmax(1), reduction="batchmean"), [X], [0], FREE),
    "convolution of a batch": (F.conv2d, [IMAGES, data(2, 4, 3, 3), data(2)], [0, PLAIN, PLAIN], (0, reduced(74))),
    "convolution to channels": (F.conv1d, [CUBE, data(3, 5, 2), data(3)], [PLAIN, 0, 0], (0, reduced(60))),
    "convolution from channels": (F.conv1d, [CUBE, data(3, 5, 2), data(3)], [1, 1, PLAIN], (0, reduced(3))),
    "transposed convolution": (F.conv_transpose1d, [CUBE, data(5, 3, 2)], [1, 0], FREE),
    "grouped convolution": (lambda x, w: F.conv2d(x, w, groups=2), [IMAGES, data(6, 2, 3, 3)], [1, 0], FREE),
    "pooling": (lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 4)], [IMAGES], [0], FREE),
    "pooling of channels": (lambda x: [F.max_pool1d(x, 2), F.adaptive_max_pool1d(x, 3)], [CUBE], [1], FREE),
    "interpolation": (
        lambda x: [F.interpolate(x, 9, mode=mode) for mode in ("nearest", "bilinear", "bicubic")], [IMAGES], [0], FREE
    ),
    "interpolation of one row": (lambda x: F.interpolate(x, 3, mode="linear"), [data(1, 3, 8)], [0], FREE),
    "interpolation of channels": (lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"), [CUBE], [1], FREE),
}  # fmt: skip
FAMILIES = {"pointwise": POINTWISE, "reductions": REDUCTIONS, "products": PRODUCTS, "shapes": SHAPES, "layers": LAYERS}


def _case(family, name):
    fn, inputs, dims, sent = FAMILIES[family][name]
    try:
        check(fn, inputs, dims, sent if og.world_size() == 2 else None, atol=3e-5, rtol=1e-4)
    except AssertionError as error:
        return str(error) or repr(error)


@pytest.mark.parametrize("world", [1, 2, 4])
@pytest.mark.parametrize(("family", "name"), [(family, name) for family, cases in FAMILIES.items() for name in cases])
def test_rule(family, name, world):
    assert run(world, _case, family, name) == [None] * world

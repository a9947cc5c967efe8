"""The public kernels. They work in place on lists of plain or distributed tensors."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.kernels.masters import check_master
from outgrow.kernels.overlap import check_overlap
from outgrow.kernels.rules import MOMENTS, Piece
from outgrow.kernels.table import PLAIN
from outgrow.optim import distributed
from outgrow.optim.algorithms import AdagradSettings, AdamSettings, Settings
from outgrow.optim.sharding import sharding_of, whole

Scalar = float | Tensor
Lists = Mapping[str, Sequence[Any]]
Range = tuple[Callable[[float], bool], str]

_NOT_NEGATIVE: Range = (lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
_FRACTION: Range = (lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")
_SCALE: Range = (lambda x: math.isfinite(x) and x != 0, "a finite number other than 0")
_STEP: Range = (lambda x: x >= 1 and x.is_integer(), "a whole number; steps count from 1")


@torch.no_grad()
def adam_(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    exp_avgs: Iterable[Tensor],
    exp_avg_sqs: Iterable[Tensor],
    *,
    lr: Scalar | Sequence[Scalar],
    step: Scalar | Sequence[Scalar] | None = None,
    beta_powers: Sequence[tuple[Tensor, Tensor]] | None = None,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decoupled: bool = False,
    bias_correction: bool = True,
    grad_scale: Scalar | None = None,
    masters: Iterable[Tensor | None] | None = None,
    max_exp_avg_sqs: Iterable[Tensor] | None = None,
) -> None:
    """One step of Adam; of AdamW with `decoupled`; of AMSGrad with `max_exp_avg_sqs`. `grads` are never written.

    `lr` and `step` are one value or one for each tensor, and `step` counts from 1. In its place, `beta_powers` holds
    for each tensor a pair of one-element tensors, the betas to the power of the step, which are used and then advanced.
    Gradients are divided by `grad_scale` as they are read. A master is updated, and its parameter set from it.
    """
    call = "adam_()"
    moments = {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs, "max_exp_avg_sqs": max_exp_avg_sqs}
    lists = _lists(call, params=params, grads=grads, **moments, masters=masters)
    count = len(lists["params"])
    if (step is not None and beta_powers is not None) or (step is None and beta_powers is None and bias_correction):
        raise InputError(f"{call}: the bias correction needs the step. Pass either step or beta_powers.")
    steps = _per_tensor(call, "step", 1 if step is None else step, count, _STEP)
    shared: dict[str, Any] = {
        "betas": _pair(call, "betas", betas),
        "eps": _number(call, "eps", eps, _NOT_NEGATIVE),
        "weight_decay": _number(call, "weight_decay", weight_decay, _NOT_NEGATIVE),
        "decoupled": decoupled,
        "amsgrad": max_exp_avg_sqs is not None,
    }
    powers: Sequence[tuple[float, float] | None] = [None] * count
    if beta_powers is not None:
        powers = _read_powers(call, beta_powers, count)
    if not bias_correction:
        powers = [(0.0, 0.0)] * count
    keys = list(zip(_per_tensor(call, "lr", lr, count, _NOT_NEGATIVE), powers, strict=True))
    settings = {key: AdamSettings(lr=key[0], beta_powers=key[1], **shared) for key in set(keys)}
    _update(call, lists, [settings[key] for key in keys], steps, grad_scale)

    # Tensors may share a pair, which then advances once.
    pairs = (zip(pair, shared["betas"], strict=True) for pair in beta_powers or ())
    for power, beta in {id(power): (power, beta) for pair in pairs for power, beta in pair}.values():
        power.mul_(beta)


@torch.no_grad()
def adagrad_(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    sums: Iterable[Tensor],
    *,
    lr: Scalar | Sequence[Scalar],
    eps: Scalar = 1e-10,
    weight_decay: Scalar = 0.0,
    grad_scale: Scalar | None = None,
    masters: Iterable[Tensor | None] | None = None,
) -> None:
    """One step of Adagrad. `lr`, `grad_scale` and `masters` are as in `adam_`, and `grads` are never written."""
    call = "adagrad_()"
    lists = _lists(call, params=params, grads=grads, sums=sums, masters=masters)
    rates = _per_tensor(call, "lr", lr, len(lists["params"]), _NOT_NEGATIVE)
    eps, decay = _number(call, "eps", eps, _NOT_NEGATIVE), _number(call, "weight_decay", weight_decay, _NOT_NEGATIVE)
    settings = {rate: AdagradSettings(lr=rate, eps=eps, weight_decay=decay) for rate in set(rates)}
    _update(call, lists, [settings[rate] for rate in rates], [1] * len(rates), grad_scale)


@torch.no_grad()
def unscale_(grads: Iterable[Tensor], scale: Scalar) -> Tensor:
    """Divides `grads` by `scale`. Returns a 0-d bool: true, on every rank, if any element is then not finite."""
    call = "unscale_()"
    tensors = _lists(call, grads=grads)["grads"]
    divisor = _number(call, "scale", scale, _SCALE)
    check_overlap(call, _named_memory({"grads": tensors}), {})
    return torch.tensor(distributed.unscale(tensors, divisor), device=tensors[0].device if tensors else "cpu")


def _update(
    call: str, lists: Lists, settings: Sequence[Settings], steps: Sequence[float], grad_scale: Scalar | None
) -> None:
    multiplier = 1.0 if grad_scale is None else 1 / _number(call, "grad_scale", grad_scale, _SCALE)
    written = {name: tensors for name, tensors in lists.items() if name != "grads"}
    check_overlap(call, _named_memory(written), _named_memory({"grads": lists["grads"]}))
    moments = [tensors for name, tensors in written.items() if name not in ("params", "masters")]
    masters = lists.get("masters", [None] * len(steps))
    rows = zip(lists["params"], lists["grads"], masters, steps, settings, *moments, strict=True)
    pieces = [
        Piece(param, grad, master, dict(zip(MOMENTS[options.rule], state, strict=True)), int(step), options)
        for param, grad, master, step, options, *state in rows
    ]
    distributed.update(pieces, multiplier)


def _lists(call: str, **arguments: Iterable[Tensor | None] | None) -> Lists:
    """The arguments that were given, as lists that agree with the first in length and in shapes."""
    lists: dict[str, list[Any]] = {}
    lead = next(iter(arguments))
    for name, argument in arguments.items():
        if argument is None and name in ("masters", "max_exp_avg_sqs"):
            continue
        if isinstance(argument, Tensor) or not isinstance(argument, Iterable):
            raise InputError(f"{call}: {name} is a {type(argument).__name__}. Pass a list of tensors.")
        tensors = lists[name] = list(argument)
        if len(tensors) != len(lists[lead]):
            raise InputError(f"{call}: got {len(tensors)} {name} for {len(lists[lead])} {lead}. Pass one for each.")
        for index, (tensor, like) in enumerate(zip(tensors, lists[lead], strict=True)):
            if tensor is None and name == "masters":
                continue
            if not isinstance(tensor, Tensor):
                raise InputError(f"{call}: {name}[{index}] is a {type(tensor).__name__}. Pass a tensor.")
            if tensor.shape != like.shape:
                raise InputError(
                    f"{call}: {name}[{index}] has shape {tuple(tensor.shape)}, but {lead}[{index}] has "
                    f"{tuple(like.shape)}. Pass tensors of one shape."
                )
            if name == "masters":
                check_master(call, like, tensor)
            elif not (tensor.is_floating_point() or tensor.is_complex()):
                raise InputError(f"{call}: {name}[{index}] is {tensor.dtype}. Pass a floating-point tensor.")
    return lists


def _named_memory(lists: Lists) -> dict[str, Tensor]:
    named = {f"{name}[{i}]": t for name, tensors in lists.items() for i, t in enumerate(tensors) if t is not None}
    local = {name: t if type(t) in PLAIN else sharding_of(t).own(t) for name, t in named.items()}
    return {name: tensor for name, tensor in local.items() if tensor is not None}


def _number(call: str, name: str, value: Any, allowed: Range) -> float:
    try:
        number = float(whole(value))
    except (TypeError, ValueError, RuntimeError):
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"{call}: {name} is {shown}. Pass a number or a one-element tensor.") from None
    if not allowed[0](number):
        raise InputError(f"{call}: got {name}={number}. Pass {allowed[1]}.")
    return number


def _per_tensor(call: str, name: str, values: Any, count: int, allowed: Range) -> list[float]:
    if isinstance(values, Tensor) and values.numel() != 1:
        values = whole(values).flatten().tolist()
    if not isinstance(values, (list, tuple)):
        return [_number(call, name, values, allowed)] * count
    if len(values) != count:
        raise InputError(f"{call}: got {len(values)} values of {name} for {count} params. Pass one, or one for each.")
    return [_number(call, name, value, allowed) for value in values]


def _pair(call: str, name: str, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, (list, tuple)) or len(pair) != 2:
        raise InputError(f"{call}: {name} is not a pair. Pass a tuple of two.")
    return _number(call, f"{name}[0]", pair[0], _FRACTION), _number(call, f"{name}[1]", pair[1], _FRACTION)


def _read_powers(call: str, beta_powers: Sequence[tuple[Tensor, Tensor]], count: int) -> list[tuple[float, float]]:
    if len(beta_powers) != count:
        raise InputError(f"{call}: got {len(beta_powers)} beta_powers for {count} params. Pass a pair for each.")
    powers = [_pair(call, f"beta_powers[{index}]", pair) for index, pair in enumerate(beta_powers)]
    if not all(isinstance(power, Tensor) and power.is_floating_point() for pair in beta_powers for power in pair):
        raise InputError(f"{call}: beta_powers are advanced in place. Pass floating-point tensors, or use step.")
    return powers

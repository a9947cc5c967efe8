"""A mixture's experts, one at a time, each on all of the tokens that chose it.

transformers keeps a layer's experts in *stacks*: parameters whose first dim is the expert. A slab of a stack is a run
of experts, so one that no token chose is not read, and its gradient is not made. Where the ranks share a stack, each
reads all of it, since the others' tokens choose otherwise.

Only the layer's inputs are saved, and backward repeats each expert's first product. So the memory that this takes does
not grow with the number of experts a token has. Where activations stay in memory anyway, that product is saved too.
"""

from __future__ import annotations

import bisect
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outgrow import _torch
from outgrow.kernels.int8 import Int8Matrix
from outgrow.memory import Store
from outgrow.params.gradient import Gradient, LazyGrad, gradient_dtype
from outgrow.params.handle import Handle, whole_source
from outgrow.params.layers import add_product, matmul_dtype, matrix_slab
from outgrow.params.reruns import is_skipped
from outgrow.params.slabs import Plain, Slabs
from outgrow.params.turns import batcher_for

_MOST_ROWS = 4096  # of one expert, at once
_LONG_NUMEL = 64 << 20  # of the rows that all experts together take
# transformers' implementations that all compute what its flags describe.
_STANDARD = (None, "auto", "eager", "grouped_mm", "batched_mm")
_FLAGS = ("has_gate", "has_bias", "is_transposed")


def is_stack_of_experts(module: nn.Module) -> bool:
    """Whether `module` follows transformers' experts interface, or is peft's adapter on one that does."""
    experts, _ = _unwrapped(module)
    code = getattr(type(experts).forward, "__code__", None)
    if code is None or "experts_interface" not in code.co_freevars or not all(hasattr(experts, f) for f in _FLAGS):
        return False
    stacks = _stack_names(experts)
    biases = [f"{name}_bias" for name in stacks if experts.has_bias]
    return {name for name, _ in experts.named_parameters()} == {*stacks, *biases}


def _unwrapped(module: Any) -> tuple[Any, list[Any]]:
    """The module under peft's `ParamWrapper`s, and those."""
    adapters = []
    while type(module).__name__ == "ParamWrapper" and hasattr(module, "get_delta_factors"):
        adapters.append(module)
        module = module.base_layer
    return module, adapters


def _stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class _Operands(NamedTuple):
    """One of an expert's two layers, for all experts. An adapter adds `lhs @ rhs`, times a factor, to the stack."""

    stack: Tensor
    bias: Tensor | None
    lhs: Tensor | None
    rhs: Tensor | None


@dataclass(frozen=True)
class _Settings:
    activate: Callable[[Tensor], Tensor]
    transposed: bool  # whether an expert's matrix is (inputs, outputs)
    dtype: torch.dtype
    scalings: tuple[float, ...]  # of each layer's adapter
    saves_products: bool


def stream_experts(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, short_of_memory: bool) -> Any:
    """`module(*args, **kwargs)` for a stack of experts, or NotImplemented where its own code should run."""
    experts, wrappers = _unwrapped(module)
    if kwargs:  # families name the three arguments differently
        names = list(inspect.signature(type(experts).forward).parameters)[1 + len(args) :]
        args += tuple(kwargs.get(name) for name in names)
        if set(names) != set(kwargs):
            return NotImplemented
    if len(args) != 3 or not _is_standard(experts, wrappers) or not _are_routed_rows(*args):
        return NotImplemented
    if (adapters := _active_adapters(wrappers, _stack_names(experts))) is None:
        return NotImplemented
    hidden = args[0]
    stacks = [getattr(experts, name) for name in _stack_names(experts)]
    source = whole_source(stacks[0])
    usable = (whole_source(stack) or (type(stack) is nn.Parameter and stack.is_contiguous()) for stack in stacks)
    # On weights that are in memory whole, transformers' own code takes more memory and less time, on a GPU much less.
    is_long = args[1].numel() * hidden.shape[1] >= _LONG_NUMEL
    saves_memory = (short_of_memory or adapters) and (hidden.is_cpu or is_long)
    if not all(usable) or not (source or saves_memory):
        return NotImplemented
    dtype = stacks[0].dtype
    if torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)

    def apply(*rows: Tensor) -> Any:
        operands: list[Tensor | None] = []
        scalings = []
        for name, stack in zip(_stack_names(experts), stacks, strict=True):
            lhs, rhs, scaling = adapters[name]() if name in adapters else (None, None, 0)
            operands += [stack, getattr(experts, f"{name}_bias") if experts.has_bias else None, lhs, rhs]
            scalings.append(scaling)
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        keeps = torch.is_grad_enabled() and not _torch.top_saved_tensors_default_hooks(True)
        settings = _Settings(activate, experts.is_transposed, dtype, tuple(scalings), keeps)
        return _Experts.apply(settings, *rows, *operands)  # type: ignore[no-untyped-call]

    if (batcher := batcher_for(source)) is None:
        return apply(*args)
    row_bytes = hidden.shape[1] * (hidden.itemsize + 4)  # the result, and its sum in fp32
    if stacks[0].requires_grad:  # what the stacks' gradients are made from
        inner_widths = sum(stack.shape[1] * stack.shape[2] for stack in stacks) // hidden.shape[1]
        row_bytes += args[1].shape[1] * inner_widths * dtype.itemsize
    return batcher.run((_Experts, id(module), *adapters), apply, args, row_bytes)


def _is_standard(experts: Any, wrappers: list[Any]) -> bool:
    """Whether the flags say all that the module does, and nobody watches what we would not call."""
    unusual = getattr(experts, "has_post_expert_norm", False) or getattr(experts, "_is_expert_parallel", False)
    skipped = [inner for wrapper in wrappers for inner in wrapper.modules() if inner is not wrapper]
    watched = any(inner._forward_hooks or inner._forward_pre_hooks or inner._backward_hooks for inner in skipped)
    implementation = getattr(experts.config, "_experts_implementation", None)
    is_plain = not nn.utils.parametrize.is_parametrized(experts) and not _torch.in_transform()
    return is_plain and not unusual and not watched and implementation in _STANDARD


def _are_routed_rows(hidden: Any, chosen: Any, weights: Any) -> bool:
    if not all(type(tensor) is Tensor and tensor.dim() == 2 for tensor in (hidden, chosen, weights)):
        return False
    return bool(chosen.shape == weights.shape and len(hidden) == len(chosen) and chosen.numel())


def _active_adapters(wrappers: list[Any], stacks: Sequence[str]) -> dict[str, Callable[[], Any]] | None:
    """By a stack's name, the function that gives its adapter's factors. None unless each has one adapter at most."""
    adapters: dict[str, Callable[[], Any]] = {}
    for wrapper in wrappers:
        if wrapper.merged:
            return None
        for name in [] if wrapper.disable_adapters else wrapper.active_adapters:
            if name in wrapper.lora_A:
                if wrapper.parameter_name in adapters or wrapper.parameter_name not in stacks:
                    return None
                adapters[wrapper.parameter_name] = functools.partial(wrapper.get_delta_factors, name)
    return adapters


class _Run(NamedTuple):
    """Some tokens that chose one expert, and where in the flattened choices they did."""

    expert: int
    tokens: Tensor
    choices: Tensor


def _runs_by_expert(chosen: Tensor, count: int) -> list[list[_Run]]:
    """A choice past the last expert stands for none."""
    flat = chosen.flatten().long().clamp(max=count)
    groups = flat.argsort(stable=True).split(torch.bincount(flat, minlength=count + 1).tolist())
    return [
        [_Run(expert, part // chosen.shape[1], part) for part in choices.split(_MOST_ROWS) if len(part)]
        for expert, choices in enumerate(groups[:count])
    ]


class _Layer:
    """One of an expert's two layers, during one pass over the experts in their order. Its results are fp32 or more."""

    def __init__(self, operands: _Operands, settings: _Settings, scaling: float) -> None:
        stack = operands.stack
        self.stored = whole_source(stack)
        self._source: Slabs = self.stored or Plain(Store(), stack)
        self._starts = [box.start[0] for box in self._source.geometry.boxes]
        self._slab: tuple[int, Tensor | Int8Matrix] | None = None
        self._settings = settings
        self._scaling = scaling
        self._dtype = matmul_dtype(settings.dtype, stack.device)
        self._sum_dtype = gradient_dtype(settings.dtype)
        self._operands = operands
        self.bias, self._lhs, self._rhs = (x.fetched() if isinstance(x, Handle) else x for x in operands[1:])
        self.grad_bias = self.grad_lhs = self.grad_rhs = None
        # By expert, functions that give the inputs and the outputs' gradient of each of its runs.
        self._terms: dict[int, list[Callable[[], tuple[Tensor, Tensor]]]] | None = None

    def reach(self, expert: int) -> None:
        """To be called for every expert, so that all ranks gather the same slabs."""
        if self._source.collective:
            self._matrix(expert)

    def _matrix(self, expert: int) -> Tensor | Int8Matrix:
        """As (inputs, outputs)."""
        index = bisect.bisect_right(self._starts, expert) - 1
        if self._slab is None or self._slab[0] != index:
            self._slab = None  # before the next one is read
            self._slab = (index, matrix_slab(self._source, index, self._settings.dtype))
        matrix = self._slab[1][expert - self._starts[index]]
        return matrix if self._settings.transposed else matrix.T

    def _oriented(self, matrices: Tensor) -> Tensor:
        return matrices if self._settings.transposed else matrices.mT

    def _factors(self, lhs: Any, rhs: Any, expert: int) -> tuple[Tensor, Tensor]:
        """As (inputs, rank) and (rank, outputs)."""
        return (lhs[expert], rhs[expert]) if self._settings.transposed else (rhs[expert].T, lhs[expert].T)

    def _product(self, a: Tensor, b: Tensor | Int8Matrix, out: Tensor | None = None, alpha: float = 1) -> Tensor:
        """`a @ b`, which is added to `out` if there is one."""
        beta = int(out is not None)
        if out is None:
            out = a.new_empty((len(a), b.shape[1]), dtype=self._sum_dtype)
        if isinstance(b, Tensor) and b.itemsize >= self._dtype.itemsize:
            b = b.to(self._dtype)
        add_product(out, a.to(self._dtype), b, alpha, beta)
        return out

    def forward(self, expert: int, rows: Tensor) -> Tensor:
        out = self._product(rows, self._matrix(expert))
        if self._lhs is not None:
            first, second = self._factors(self._lhs, self._rhs, expert)
            self._product(self._product(rows, first), second, out, self._scaling)
        return out if self.bias is None else out.add_(self.bias[expert])

    def input_gradient(self, expert: int, grad: Tensor) -> Tensor:
        grad_rows = self._product(grad, self._matrix(expert).T)
        if self._lhs is not None:
            first, second = self._factors(self._lhs, self._rhs, expert)
            self._product(self._product(grad, second.T), first.T, grad_rows, self._scaling)
        return grad_rows

    def want_gradients(self, wanted: Sequence[bool]) -> None:
        """Takes one flag for each of the operands."""

        def zeros(like: Any) -> Any:
            return torch.zeros(like.shape, dtype=self._sum_dtype, device=like.device)

        self._terms = {} if wanted[0] else None
        if wanted[1]:
            self.grad_bias = zeros(self.bias)
        if any(wanted[2:]):
            self.grad_lhs = zeros(self._lhs)
            self.grad_rhs = zeros(self._rhs)

    def add_gradients(self, expert: int, term: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """`term()` gives one run's inputs, and the gradient of its outputs."""
        if self._terms is not None:
            self._terms.setdefault(expert, []).append(term)
        if self.grad_bias is None and self.grad_lhs is None:
            return
        rows, grad = term()
        if self.grad_bias is not None:
            self.grad_bias[expert] += grad.sum(0, dtype=self._sum_dtype)
        if self.grad_lhs is not None:
            first, second = self._factors(self._lhs, self._rhs, expert)
            grad_first, grad_second = self._factors(self.grad_lhs, self.grad_rhs, expert)
            self._product(rows.T, self._product(grad, second.T), grad_first, self._scaling)
            self._product(self._product(rows, first).T, grad, grad_second, self._scaling)

    def gradients(self) -> tuple[Tensor | None, ...]:
        """One for each of the operands. That of a stored stack is not yet computed."""
        self._slab = None
        return self._stack_gradient(), self.grad_bias, self.grad_lhs, self.grad_rhs

    def _stack_gradient(self) -> Tensor | None:
        if (terms := self._terms) is None:
            return None

        def add(index: int, out: Tensor, alpha: float, beta: float) -> None:
            for expert, matrix in enumerate(self._oriented(out), self._starts[index]):
                if expert not in terms and beta == 0:
                    matrix.zero_()
                elif expert not in terms and beta != 1:
                    matrix.mul_(beta)
                for number, term in enumerate(terms.get(expert, ())):
                    rows, grad = (tensor.to(self._dtype) for tensor in term())
                    add_product(matrix, rows.T, grad, alpha, 1 if number else beta)

        if self.stored is not None:
            reached = {bisect.bisect_right(self._starts, expert) - 1 for expert in terms}
            return Handle(Gradient.lazy(self.stored, [LazyGrad(add, reached)]))
        stack = self._operands.stack
        grad = torch.empty_like(stack, dtype=gradient_dtype(stack.dtype))
        add(0, grad, 1, 0)
        return grad


def _layers(settings: _Settings, operands: Sequence[Any]) -> list[_Layer]:
    halves = (_Operands(*operands[:4]), _Operands(*operands[4:]))
    return [_Layer(half, settings, scaling) for half, scaling in zip(halves, settings.scalings, strict=True)]


def _runs(chosen: Tensor, count: int, layers: Sequence[_Layer]) -> Iterator[_Run]:
    for expert, runs in enumerate(_runs_by_expert(chosen, count)):
        for layer in layers:
            layer.reach(expert)
        yield from runs


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, hidden: Tensor, chosen: Tensor, weights: Tensor, *operands: Any) -> Any:
        ctx.settings = settings
        saved = [hidden, chosen, weights, *operands]
        source = whole_source(operands[0])
        if not (source and source.collective) and is_skipped(ctx):
            ctx.save_for_backward(*saved)
            return torch.zeros_like(hidden)
        up, down = layers = _layers(settings, operands)
        total = hidden.new_zeros(hidden.shape, dtype=gradient_dtype(hidden.dtype))
        shares = weights.flatten()
        with torch.autocast(hidden.device.type, enabled=False):
            for expert, tokens, choices in _runs(chosen, len(operands[0]), layers):
                product = up.forward(expert, hidden[tokens].to(settings.dtype)).to(settings.dtype)
                if settings.saves_products:
                    saved.append(product)
                out = down.forward(expert, settings.activate(product))
                total.index_add_(0, tokens, out.mul_(shares[choices, None]).to(total.dtype))
        ctx.save_for_backward(*saved)
        return total.to(hidden.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        settings = ctx.settings
        hidden, chosen, weights, *rest = ctx.saved_tensors
        operands = rest[:8]
        products = iter(rest[8:])
        up, down = layers = _layers(settings, operands)
        up.want_gradients(ctx.needs_input_grad[4:8])
        down.want_gradients(ctx.needs_input_grad[8:])
        sum_dtype = gradient_dtype(hidden.dtype)
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=sum_dtype) if ctx.needs_input_grad[1] else None
        shares = weights.flatten()
        grad_shares = torch.zeros_like(shares)

        # A stack's gradient is made later. Until then, each run's wide operands wait as the tokens' numbers.
        def up_term(tokens: Tensor, grad_product: Tensor) -> tuple[Tensor, Tensor]:
            return hidden[tokens].to(settings.dtype), grad_product

        def down_term(inner: Tensor, tokens: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
            return inner, (grad[tokens] * shares[choices, None]).to(settings.dtype)

        with torch.autocast(hidden.device.type, enabled=False):
            for expert, tokens, choices in _runs(chosen, len(operands[0]), layers):
                if (product := next(products, None)) is None:
                    product = up.forward(expert, hidden[tokens].to(settings.dtype)).to(settings.dtype)
                with torch.enable_grad():
                    product = product.detach().requires_grad_()
                    inner = settings.activate(product)
                grad_out = grad[tokens]
                grad_inner = down.input_gradient(expert, grad_out)
                # A share's gradient is the dot product of `grad_out` and the expert's result, which this avoids making.
                grad_share = (grad_inner * inner).sum(1)
                if down.bias is not None:
                    grad_share += (grad_out.to(grad_share.dtype) * down.bias[expert]).sum(1)
                grad_shares[choices] = grad_share.to(shares.dtype)
                grad_inner = grad_inner.mul_(shares[choices, None]).to(inner.dtype)
                (grad_product,) = torch.autograd.grad(inner, product, grad_inner)
                down.add_gradients(expert, functools.partial(down_term, inner.detach(), tokens, choices))
                up.add_gradients(expert, functools.partial(up_term, tokens, grad_product))
                if grad_hidden is not None:
                    grad_hidden.index_add_(0, tokens, up.input_gradient(expert, grad_product).to(sum_dtype))
            return None, grad_hidden, None, grad_shares.view(weights.shape), *up.gradients(), *down.gradients()

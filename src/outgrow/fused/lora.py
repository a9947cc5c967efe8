"""peft's LoRA layer as one autograd function: `x @ weight.T + bias + scaling * dropout(x) @ a.T @ b.T`.

The frozen weight's product is written straight into the result, and the adapter's term is added in place. Backward does
the same with the input's gradient. So nothing as large as an activation is made but the results themselves.

Layers that their parent calls with its own input, such as the query, key and value projections, run together before
the parent's code does. Their `a` matrices make one product, and their input gets one gradient. Each hands its result
over when it is called with that input.

peft's own code runs for anything else: other variants, several adapters at once, a base that trains, hooks on a part.
"""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outgrow._torch import DisableTorchFunctionSubclass, in_transform, is_legacy_batchedtensor
from outgrow.fused.functions import is_watched
from outgrow.fused.stand_in import StandIn
from outgrow.fused.tracing import is_observed
from outgrow.kernels.launch import dry_run
from outgrow.params import HALF, Gradient, Handle, LazyGrad, gradient_dtype, whole_source
from outgrow.params.layers import add_product, matmul_dtype, matrix_slab, matrix_source
from outgrow.params.reruns import is_skipped
from outgrow.params.turns import batcher_for

_PEFT_MODULE = "peft.tuners.lora.layer"
# All that peft's `forward` names. A release that names anything else may compute something else, and is left alone.
_KNOWN_NAMES = frozenset(
    (
        *("_cast_input_dtype", "_check_forward_args", "_mixed_batch_forward", "VARIANT_KWARG_KEYS"),
        *("active_adapters", "base_layer", "disable_adapters", "merged", "unmerge", "scaling"),
        *("lora_A", "lora_B", "lora_dropout", "lora_variant", "dtype", "forward", "keys", "pop", "to", "weight"),
    )
)


class _Layer(NamedTuple):
    """The operands of one LoRA layer."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor
    b: Tensor
    scaling: float
    dropout: float


class _Ahead(NamedTuple):
    """Results that were computed before their layers were called, with the input and settings that they hold for."""

    x: Tensor
    settings: Hashable
    results: dict[nn.Module, Tensor]


_ahead: ContextVar[_Ahead | None] = ContextVar("ahead", default=None)


def is_lora(module: nn.Module | None) -> bool:
    """Whether `module` is peft's LoRA layer for a linear layer, with the code that we know."""
    kind: Any = type(module)
    if (kind.__module__, kind.__name__) != (_PEFT_MODULE, "Linear") or not inspect.isfunction(kind.forward):
        return False
    is_pefts = kind.forward.__globals__.get("__name__") == _PEFT_MODULE
    return is_pefts and _KNOWN_NAMES.issuperset(kind.forward.__code__.co_names)


def lora_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What the LoRA layer `module` returns, or NotImplemented where peft's code has to run."""
    if kwargs or len(args) != 1:
        return NotImplemented
    x = args[0]
    ahead = _ahead.get()
    if ahead is not None and ahead.x is x and module in ahead.results and ahead.settings == _settings(x):
        return ahead.results.pop(module)
    with DisableTorchFunctionSubclass():
        layer = _operands(module, x) if _is_ordinary(x) else None
        return NotImplemented if layer is None else _run([layer], x)[0]


def sharing_input(parent: nn.Module) -> list[nn.Module]:
    """The LoRA layers that `parent` calls with its own input, if there are several."""
    layers = {name: child for name, child in parent._modules.items() if child is not None and is_lora(child)}
    if len(layers) < 2:
        return []
    sharing = [layers[name] for name in _calls_with_input(type(parent).forward)[1] if name in layers]
    return sharing if len(sharing) > 1 else []


def with_shared_input(forward: Callable[..., Any], parent: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`forward(parent, *args, **kwargs)`, for which the layers that share the input have run together."""
    x = args[0] if args else kwargs.get(_calls_with_input(type(parent).forward)[0])
    token = _ahead.set(_run_ahead(sharing_input(parent), x))
    try:
        return forward(parent, *args, **kwargs)
    finally:
        _ahead.reset(token)


@cache
def _calls_with_input(forward: Any) -> tuple[str, tuple[str, ...]]:
    """The name of `forward`'s first argument, and the children that it calls with just that, outside any branch.

    This only forecasts the calls. A result that is not asked for with the same tensor is dropped.
    """
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
        owner, argument = (each.arg for each in function.args.args[:2])
    except (OSError, TypeError, SyntaxError, AttributeError, ValueError):
        return "", ()
    children = []
    for statement in function.body:
        nodes = list(ast.walk(statement))
        if isinstance(statement, ast.Assign | ast.Return):
            calls = (ast.unparse(node) for node in nodes if isinstance(node, ast.Call))
            children += [found[1] for call in calls if (found := re.fullmatch(rf"{owner}\.(\w+)\({argument}\)", call))]
        if any(isinstance(node, ast.Name) and node.id == argument and type(node.ctx) is ast.Store for node in nodes):
            break
    return argument, tuple(dict.fromkeys(children))


def _run_ahead(modules: list[nn.Module], x: Any) -> _Ahead | None:
    if not _is_ordinary(x) or x.is_inference():  # which has no version to tell of a change
        return None
    with DisableTorchFunctionSubclass():
        found = {module: _operands(module, x) for module in modules if _runs_own_code(module)}
        # Dropout draws its masks in the order of the calls, and gives each adapter an input of its own.
        layers = {module: layer for module, layer in found.items() if layer is not None and not layer.dropout}
        kinds = {(layer.weight.dtype, type(layer.weight), _turn(layer.weight)) for layer in layers.values()}
        if len(layers) < 2 or len(kinds) > 1:
            return None
        return _Ahead(x, _settings(x), dict(zip(layers, _run(list(layers.values()), x), strict=True)))


def _settings(x: Tensor) -> Hashable:
    return x._version, torch.is_grad_enabled(), _autocast_dtype(x)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def _turn(weight: Tensor) -> object:
    return weight.source.turn if isinstance(weight, Handle) else None


def _is_ordinary(x: Any) -> bool:
    """Whether `x` is a dense tensor, in a call whose operators nobody traces. A forecast traces peft's."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.is_meta or not x.dim():
        return False
    return not (in_transform() or dry_run.get() or is_watched(natively=x.is_cpu))


def _runs_own_code(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`, and no hook or wrapper of another library."""
    inner = inspect.unwrap(module.forward, stop=lambda each: not isinstance(each, StandIn))
    return not is_observed(module) and getattr(inner, "__func__", None) is type(module).forward


def _operands(module: Any, x: Tensor) -> _Layer | None:
    """What the layer computes from, if that is one plain adapter on a frozen weight, and `x` fits them."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or module.merged or len(names) != 1 or names[0] in module.lora_variant:
        return None
    parts = (module.base_layer, module.lora_A[names[0]], module.lora_B[names[0]])
    dropout = module.lora_dropout[names[0]]
    scaling = module.scaling[names[0]]
    if any(type(part) is not nn.Linear for part in parts) or not all(map(_runs_own_code, (*parts, dropout))):
        return None
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "inplace", False):
        return None
    base, a, b = parts
    if a.bias is not None or b.bias is not None or not isinstance(scaling, int | float):
        return None
    share = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0
    layer = _Layer(base.weight, base.bias, a.weight, b.weight, scaling, share)
    return layer if _fits(layer, x) else None


def _fits(layer: _Layer, x: Tensor) -> bool:
    weight, bias, a, b = layer[:4]
    frozen = [weight] if bias is None else [weight, bias]
    for each in (*frozen, a, b):
        if type(each) not in (nn.Parameter, Handle) or each.layout != torch.strided:
            return False
        if (each.dtype, each.device) != (weight.dtype, x.device):
            return False
    if any(each.requires_grad for each in frozen) or weight.dtype not in (torch.float32, *HALF):
        return False
    if (weight.shape, a.shape, b.shape) != ((len(b), x.shape[-1]), (len(a), x.shape[-1]), (len(b), len(a))):
        return False
    autocast = _autocast_dtype(x)
    if (autocast or x.dtype) != weight.dtype or x.dtype not in (torch.float32, *HALF):
        return False
    stored = [matrix_source(each, x) for each in (weight, a, b) if isinstance(each, Handle)]
    # Where micro-batches stop at each part, or share one call of the frozen weight's, the parts must be called.
    turns = {_turn(each) for each in (weight, a, b) if isinstance(each, Handle)}
    return None not in stored and len(turns) < 2 and batcher_for(whole_source(weight)) is None


def _run(layers: Sequence[_Layer], x: Tensor) -> Any:
    x = x.to(layers[0].weight.dtype)
    dropped = F.dropout(x, layers[0].dropout) if layers[0].dropout else None
    parameters = [each for layer in layers for each in layer[:4]]
    return Lora.apply([layer.scaling for layer in layers], x, dropped, *parameters)  # type: ignore[no-untyped-call]


class Lora(torch.autograd.Function):
    """LoRA layers with one input. `dropped` is that input after dropout, if there is any.

    `parameters` are each layer's weight, bias, `a` and `b`. `hidden` holds all adapters' products with their `a`.
    """

    @staticmethod
    def forward(ctx: Any, scalings: list[float], x: Tensor, dropped: Tensor | None, *parameters: Any) -> Any:
        layers = _layers(scalings, parameters)
        dtype = matmul_dtype(x.dtype, x.device)
        tokens = _rows(x, dtype)
        hidden = _product(tokens if dropped is None else _rows(dropped, dtype), _stacked_a(layers).T, dtype)
        ctx.set_materialize_grads(False)
        ctx.scalings = scalings
        ctx.shape = x.shape
        ctx.has_dropout = dropped is not None
        trains = any(ctx.needs_input_grad[3:])
        saved = (x if dropped is None else dropped, hidden) if trains else (None, None)
        ctx.save_for_backward(*saved, *parameters)
        sources = [source for layer in layers if (source := whole_source(layer.weight)) is not None]
        if not any(source.collective for source in sources) and is_skipped(ctx):
            return tuple(x.new_zeros((*x.shape[:-1], len(layer.b))) for layer in layers)
        results = []
        for layer, columns in zip(layers, _columns(layers), strict=True):
            result = x.new_empty((*x.shape[:-1], len(layer.b)), dtype=dtype)
            out = result.view(-1, len(layer.b))
            if layer.bias is not None:
                out.copy_(_values(layer.bias))
            for rows, slab in _slabs(layer.weight):
                add_product(out[:, rows], tokens, slab().T, 1, int(layer.bias is not None))
            # Last, since so short a product would only wait for memory that is not yet in the cache.
            add_product(out, hidden[:, columns], _values(layer.b).T, layer.scaling, 1)
            results.append(result.to(x.dtype))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        x, hidden, *parameters = ctx.saved_tensors
        layers = _layers(ctx.scalings, parameters)
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        is_plain = torch.is_grad_enabled() or any(map(is_legacy_batchedtensor, given))
        with DisableTorchFunctionSubclass():
            if is_plain:
                return _differentiable_backward(ctx, layers, x, grads)
            return _backward(ctx, layers, x, hidden, grads, given[0])


def _backward(
    ctx: Any, layers: list[_Layer], x: Tensor, hidden: Tensor, grads: Sequence[Tensor | None], like: Tensor
) -> tuple[Any, ...]:
    dtype = matmul_dtype(like.dtype, like.device)
    columns = _columns(layers)
    wants_x, wants_dropped, *wants = ctx.needs_input_grad[1:]
    results: list[Any] = [None] * len(wants)
    used = {at: _rows(grad, dtype) for at, grad in enumerate(grads) if grad is not None}
    new = like.new_empty if len(used) == len(layers) else like.new_zeros
    grad_hidden = new((ctx.shape[:-1].numel(), columns[-1].stop), dtype=dtype)
    sum_dtype = gradient_dtype(dtype)
    for at, grad in used.items():
        layer = layers[at]
        add_product(grad_hidden[:, columns[at]], grad, _values(layer.b), layer.scaling, 0)
        if wants[4 * at + 3]:
            grad_b = _product(grad.T, hidden[:, columns[at]], sum_dtype, layer.scaling)
            results[4 * at + 3] = _gradient(layer.b, grad_b)
    if trained := [at for at in used if wants[4 * at + 2]]:
        grad_a = _product(grad_hidden.T, _rows(x, dtype), sum_dtype)
        for at in trained:
            results[4 * at + 2] = _gradient(layers[at].a, grad_a[columns[at]])

    grad_x = grad_dropped = None
    if wants_dropped:
        grad_dropped = _product(grad_hidden, _stacked_a(layers), dtype).view(ctx.shape)
    if wants_x:
        slabs = [(grad, *each) for at, grad in used.items() for each in _slabs(layers[at].weight)]
        grad_x = like.new_empty(ctx.shape, dtype=dtype if len(slabs) == len(used) else sum_dtype)
        out = grad_x.view(-1, ctx.shape[-1])
        for number, (grad, rows, slab) in enumerate(slabs):
            add_product(out, grad[:, rows], slab(), 1, int(number > 0))
        if not ctx.has_dropout:
            add_product(out, grad_hidden, _stacked_a(layers), 1, 1)
    return None, grad_x, grad_dropped, *results


def _differentiable_backward(
    ctx: Any, layers: list[_Layer], x: Tensor | None, grads: Sequence[Tensor | None]
) -> tuple[Any, ...]:
    """For a backward pass that is itself differentiated or vectorised."""
    through_weights = []
    through_adapters = []
    results: list[Any] = []
    for layer, grad in zip(layers, grads, strict=True):
        grad_a = grad_b = None
        if grad is not None:
            grad_hidden = grad @ layer.b * layer.scaling
            through_weights.append(grad @ layer.weight)
            through_adapters.append(grad_hidden @ layer.a)
            if x is not None:
                tokens = x.reshape(-1, x.shape[-1])
                grad_a = grad_hidden.reshape(-1, len(layer.a)).T @ tokens
                grad_b = grad.reshape(-1, len(layer.b)).T @ (tokens @ layer.a.T) * layer.scaling
        results += [None, None, grad_a, grad_b]
    if ctx.has_dropout:
        return None, sum(through_weights), sum(through_adapters), *results
    return None, sum(through_weights + through_adapters), None, *results


def _layers(scalings: list[float], parameters: Sequence[Any]) -> list[_Layer]:
    fours = zip(*(parameters[at::4] for at in range(4)), strict=True)
    return [_Layer(*four, scaling, 0) for four, scaling in zip(fours, scalings, strict=True)]  # type: ignore[call-arg]


def _columns(layers: list[_Layer]) -> list[slice]:
    """Each adapter's part of `hidden`."""
    edges = itertools.accumulate((len(layer.a) for layer in layers), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _values(parameter: Tensor) -> Tensor:
    return parameter.fetched() if isinstance(parameter, Handle) else parameter.detach()


def _stacked_a(layers: list[_Layer]) -> Tensor:
    matrices = [_values(layer.a) for layer in layers]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


def _slabs(weight: Tensor) -> list[tuple[slice, Callable[[], Any]]]:
    """The rows of each slab of a frozen weight, and the call that reads it."""
    if (source := whole_source(weight)) is None:
        return [(slice(None), partial(_values, weight))]
    indices = range(len(source.geometry))
    return [(source.geometry.rows(index), partial(matrix_slab, source, index, weight.dtype)) for index in indices]


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, alpha: float = 1) -> Tensor:
    out = a.new_empty((len(a), b.shape[1]), dtype=dtype)
    add_product(out, a, b, alpha, 0)
    return out


def _gradient(parameter: Tensor, values: Tensor) -> Tensor:
    """`values` as the gradient of `parameter`. Autograd would round an ordinary tensor to a 16-bit weight's dtype."""
    if (source := whole_source(parameter)) is None:
        return values
    return Handle(Gradient.lazy(source, [LazyGrad.of_tensor(values, source.geometry)]))

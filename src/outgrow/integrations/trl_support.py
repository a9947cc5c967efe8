"""What TRL's trainers need, beyond `og.Trainer`, to stay within a budget.

TRL loads whole models, hashes them tensor by tensor, and scores tokens in tiles of half a gigabyte with a whole fp32
gradient of the output layer. Each of these is one function of TRL, which is replaced while our trainer's code runs.
Where a version of TRL lacks the function, its own code runs, with the same numbers. TRL itself is never imported here.
"""

import contextlib
import copy
import inspect
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import outgrow as og
from outgrow.integrations.adapters import keeping_new_values
from outgrow.integrations.causal_loss import shadowed
from outgrow.params.layers import add_product, matmul_dtype, matrix_slab, matrix_source
from outgrow.params.turns import batcher_for

_SFT = "trl.trainer.sft_trainer"
_DPO = "trl.trainer.dpo_trainer"
_TILE_NUMEL = 1 << 20
_FEWEST_COLUMNS = 64
_STOCK_TILE_COLUMNS = 1024  # fixed, since ranks that gather the weight must make the same calls
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_FORMULA_ARGUMENTS = ("targets", "temperature", "final_logit_softcapping", "logit_scale", "outputs")
_KNOWN_ARGUMENTS = {"hidden", "weight", "chunk_size", *_FORMULA_ARGUMENTS}


def _replacing(module: str, name: str, replace: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Puts `replace(stock)` in place of a name in one of TRL's modules."""
    stock = getattr(sys.modules.get(module), name, None)
    return contextlib.nullcontext() if stock is None else shadowed(sys.modules[module], name, replace(stock))


def can_take_turns(trainer: Any, method: Any) -> bool:
    """Whether `method` is TRL's, and gives the same when the micro-batches of a step are interleaved."""
    origin = getattr(method, "__module__", None)
    if origin not in (_SFT, _DPO) or trainer.args.activation_offloading:
        return False
    # The ranks gather metrics inside the loss, and DPO's reference pass switches the model's settings back and forth.
    return og.world_size() == 1 and (origin == _SFT or bool(trainer.args.precompute_ref_log_probs))


def metrics_so_far(trainer: Any) -> dict[str, Any]:
    """A copy of the attributes in which TRL's losses collect metrics, to put back if a micro-batch runs again."""
    attributes = vars(trainer)
    return {name: copy.deepcopy(attributes[name]) for name in ("_metrics", "_total_train_tokens") if name in attributes}


@contextlib.contextmanager
def building(trainer: Any, load_empty: Callable[..., Any], prepare: Callable[[], None]) -> Iterator[None]:
    """Around the constructor of an SFT or DPO trainer, so that it loads no model whole.

    `load_empty(name, options)` returns a model without values, or None to leave it to TRL. `prepare` fills them all.
    """

    def create_lazily(stock: Any) -> Any:
        def create(name: str, **options: Any) -> Any:
            model = load_empty(name, options)
            return stock(name, **options) if model is None else model

        return create

    def new_cache_key(_: nn.Module) -> str:
        """TRL asks for this just before its reference pass, whose results depend on our options as well."""
        prepare()
        return uuid.uuid4().hex

    with contextlib.ExitStack() as stack:
        for module in {kind.__module__ for kind in type(trainer).__mro__} & {_SFT, _DPO}:
            stack.enter_context(_replacing(module, "create_model_from_path", create_lazily))
            stack.enter_context(_replacing(module, "hash_module", lambda _: new_cache_key))
            stack.enter_context(_replacing(module, "get_peft_model", keeping_new_values()))
            stack.enter_context(tiled_loss())
        yield


def empty_model(name: str, options: dict[str, Any]) -> tuple[Any, str | None]:
    """A model without values and its `weights=`. Both are None unless it is a causal one, wanted as it is stored."""
    known = {"dtype", "attn_implementation", "revision", "trust_remote_code", "device_map"}
    if options.keys() - known or options.get("trust_remote_code") or options.get("device_map"):
        return None, None
    revision: Any = options.get("revision")
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is None or config.architectures != [causal.__name__] or hasattr(config, "quantization_config"):
        return None, None
    exact_dtypes = (None, "auto", "float32", torch.float32, config.dtype, str(config.dtype).removeprefix("torch."))
    if options.get("dtype") not in exact_dtypes:
        return None, None
    attention = {key: options[key] for key in options.keys() & {"attn_implementation"}}
    with og.empty():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **attention)
    with contextlib.suppress(OSError):  # it has none
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    return model, f"{name}@{revision}" if revision and not os.path.isdir(name) else name


def empty_twin(model: Any) -> Any:
    with og.empty():
        return type(model)(copy.deepcopy(model.config))


def tiled_loss() -> contextlib.AbstractContextManager[None]:
    """Inside, TRL's fused output layer reads the weight slab by slab, and holds a few logits at a time."""
    return _replacing("trl.trainer.utils", "_ChunkedLogProbFunction", _TiledLogProbs)


class _TiledLogProbs:
    """Stands in for TRL's `ChunkedLogProbFunction`."""

    def __init__(self, stock: Any) -> None:
        self._stock: Any = stock._stock if isinstance(stock, _TiledLogProbs) else stock

    def apply(self, hidden: Tensor, weight: Tensor, *arguments: Any) -> Any:
        """Returns each token's log-probability, the `_STATISTICS` that are asked for, and no further scores."""
        call = inspect.signature(self._stock.forward).bind(None, hidden, weight, *arguments)
        call.apply_defaults()
        given = call.arguments
        if _KNOWN_ARGUMENTS - given.keys():  # a version of TRL with another formula
            return self._stock.apply(hidden, weight, *arguments)
        given["chunk_size"] = _STOCK_TILE_COLUMNS

        def stock(hidden: Tensor, weight: Tensor) -> Any:
            return self._stock.apply(hidden, weight, *call.args[3:])

        # The others, such as a bias, ask for nothing when they are None. Each version of TRL has more of them.
        asks_for_more = any(value is not None for name, value in given.items() if name not in _KNOWN_ARGUMENTS)
        if asks_for_more or matrix_source(weight, hidden) is None:
            return stock(hidden, weight)
        targets, temperature, cap, scale, outputs = (given[name] for name in _FORMULA_ARGUMENTS)
        # TRL's logits are cap * tanh(scale * product / cap) / temperature.
        scaled = hidden if scale == temperature else hidden * (scale / temperature)
        cap = (cap or 0) / temperature
        log_probs = -og.linear_cross_entropy(scaled, weight, targets, "none", cap=cap)
        found: dict[str, Tensor] = {}
        if set(outputs) & set(_STATISTICS):
            found = dict(zip(_STATISTICS, _statistics(scaled.detach(), weight, targets, cap).unbind(1), strict=True))
            found["is_top1"] = found["is_top1"].bool()
            found["entropy"] = _Entropy.apply(hidden, weight, found["entropy"], stock)  # type: ignore[no-untyped-call]
        return log_probs, *(found[name] if name in outputs else None for name in _STATISTICS), None


@torch.no_grad()
def _statistics(hidden: Tensor, weight: Tensor, targets: Tensor, cap: float) -> Tensor:
    """A row of `_STATISTICS` for each token, from one pass over the weight with a running softmax."""
    source = matrix_source(weight, hidden)
    assert source is not None
    dtype = matmul_dtype(weight.dtype, hidden.device)

    def of_rows(hidden: Tensor, targets: Tensor) -> Tensor:
        hidden = hidden.to(dtype)
        top = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        best = torch.zeros_like(targets)
        # Sums over the classes. With e = exp(logit - top): of e, of e * logit, of e * e, and of the logit.
        total, weighted, squares, plain = torch.zeros(4, len(hidden), device=hidden.device)
        columns = max(_FEWEST_COLUMNS, _TILE_NUMEL // max(len(hidden), 1))
        first = 0
        for index in range(len(source.geometry)):
            for rows in matrix_slab(source, index, dtype).split(columns):
                logits = top.new_empty(len(hidden), len(rows))
                add_product(logits, hidden, rows.T, 1, 0)
                if cap:
                    logits.div_(cap).tanh_().mul_(cap)
                highest, column = logits.max(1)
                best = torch.where(highest > top, first + column, best)
                shrink = (top - highest).clamp_(max=0).exp_()
                top = torch.maximum(top, highest)
                exps = (logits - top[:, None]).exp_()
                total = total * shrink + exps.sum(1)
                weighted = weighted * shrink + (exps * logits).sum(1)
                squares = squares * shrink.square() + exps.square_().sum(1)
                plain = plain + logits.sum(1)
                first += len(rows)
        entropy = top + total.log() - weighted / total
        return torch.stack([entropy, squares.log() - 2 * total.log(), plain / first, (best == targets).float()], 1)

    with torch.autocast(hidden.device.type, enabled=False):
        if (batcher := batcher_for(source)) is None:
            return of_rows(hidden, targets)
        return batcher.run((_statistics, id(weight), cap), of_rows, [hidden, targets], 4 * hidden.shape[1])


class _Entropy(torch.autograd.Function):
    """The entropy is nearly always just logged. A loss that does depend on it gets its gradient from TRL's code."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, entropy: Tensor, stock: Callable[..., Any]) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.stock = stock
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        wanted = ctx.needs_input_grad[:2]
        inputs = [saved.detach().requires_grad_(wants) for saved, wants in zip(ctx.saved_tensors, wanted, strict=True)]
        with torch.enable_grad():
            entropy = ctx.stock(*inputs)[1]
        gradients = iter(torch.autograd.grad(entropy, [each for each in inputs if each.requires_grad], grad))
        return *(next(gradients) if wants else None for wants in wanted), None, None

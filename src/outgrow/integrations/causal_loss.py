"""The model's own loss, without its logits where that is possible.

The model's forward pass always runs as written, so its auxiliary losses and logit scaling apply by themselves. Only
its output layer is deferred: it returns a stand-in, which reaches the chunked cross-entropy through the model's loss
function. A model that does anything to its logits but scale and cap them keeps the real ones.

Sequences are packed into one row, with each shared prefix once, wherever that gives the same numbers as padded rows.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outgrow.fused.forest import Forest
from outgrow.fused.loss import IGNORED, extended_cross_entropy
from outgrow.integrations import internals
from outgrow.integrations.attention import packed_row
from outgrow.integrations.packing import TENSOR_PARALLEL, PackedTargets, has_dropout, obstacle_to_packing
from outgrow.tensor import DTensor

# Whether the model's "loss" is one sum for each sequence. Each micro-batch that takes turns has its own value.
_by_sequence = ContextVar("by_sequence", default=False)
# What the model's row predicts, if it is packed. That then stands in for its labels.
_packed_targets: ContextVar[PackedTargets | None] = ContextVar("packed_targets", default=None)
# Attention is a little faster on rows that lie side by side, so packing has to spare more than this share of tokens.
_LEAST_SAVING = 1 / 32


class CausalLoss:
    """Built on the empty model; called, once that is prepared, for the mean loss over a micro-batch's targets."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.chunked = _only_scales_its_logits(model)
        self._deferral = ExitStack()
        self._users = 0  # of `without_logits`

    def obstacle_to_packing(self, *, training: bool | None = None) -> str | None:
        """Why sequences are padded in that mode, by default the model's present one. None if they are packed."""
        if any(isinstance(parameter, DTensor) for parameter in self._model.parameters()):  # only once it is prepared
            return TENSOR_PARALLEL
        training = self._model.training if training is None else training
        return self._obstacle or ("the model has dropout" if training and self._has_dropout else None)

    @functools.cached_property
    def _obstacle(self) -> str | None:
        return obstacle_to_packing(self._model)

    @functools.cached_property
    def _has_dropout(self) -> bool:
        return has_dropout(self._model)

    def __call__(self, input_ids: Sequence[list[int]], labels: Sequence[list[int]]) -> Tensor:
        """Takes sequences of any lengths, with unshifted labels."""
        if (forest := self._forest(input_ids)) is not None:
            return self._packed_loss(forest, PackedTargets(forest, labels), by_sequence=False)
        inputs = self._inputs(input_ids, balances=self._balances_routers)
        with self.without_logits():
            loss: Tensor = self._model(**inputs, labels=_padded(labels, IGNORED)).loss
        return loss

    def log_probs(self, input_ids: Sequence[list[int]], labels: Sequence[list[int]]) -> Tensor:
        """Each sequence's summed log-probability of its unshifted labels, in fp32 and with no auxiliary loss."""
        return self._log_probs(input_ids, labels, balances=False)[0]

    def log_probs_and_router_loss(
        self, input_ids: Sequence[list[int]], labels: Sequence[list[int]]
    ) -> tuple[Tensor, Tensor]:
        """`log_probs`, and what the model adds to its loss to balance its routers, which may be 0."""
        return self._log_probs(input_ids, labels, balances=self._balances_routers)

    def _log_probs(
        self, input_ids: Sequence[list[int]], labels: Sequence[list[int]], *, balances: bool
    ) -> tuple[Tensor, Tensor]:
        if (forest := self._forest(input_ids)) is not None:
            sums = self._packed_loss(forest, PackedTargets(forest, labels), by_sequence=True)
            return -sums, sums.new_zeros(())
        inputs = self._inputs(input_ids, balances=balances)
        if self._balances_routers:
            inputs["output_router_logits"] = balances
        padded_labels = _padded(labels, IGNORED)
        if not self.chunked:
            output = self._model(**inputs)
            targets = _shifted(padded_labels).flatten().to(output.logits.device)
            losses = F.cross_entropy(output.logits.flatten(0, 1).float(), targets, reduction="none")
            added = losses.new_zeros(())
            if balances:
                added = output.aux_loss * self._model.config.get_text_config().router_aux_loss_coef
            return -losses.view(padded_labels.shape).sum(1), added
        with self.without_logits(), _set(_by_sequence, True):
            sums = self._model(**inputs, labels=padded_labels).loss
        return sums[-1] - sums[:-1], sums[-1]

    def _forest(self, input_ids: Sequence[list[int]]) -> Forest | None:
        """The sequences as a packed row, if that is exact and less work."""
        if self.obstacle_to_packing():
            return None
        forest = Forest(input_ids)
        return forest if 1 < len(forest) < (1 - _LEAST_SAVING) * len(input_ids) * forest.longest else None

    def _packed_loss(self, forest: Forest, targets: PackedTargets, *, by_sequence: bool) -> Tensor:
        """The mean over all targets, or the sum for each sequence."""
        with packed_row(forest) as inputs:
            call = functools.partial(self._model, **inputs, use_cache=False, return_dict=True)
            if not self.chunked:
                losses = targets.losses(call().logits.flatten(0, 1))
                return targets.sums(losses) if by_sequence else targets.mean(losses)
            with self.without_logits(), _set(_by_sequence, by_sequence), _set(_packed_targets, targets):
                loss: Tensor = call(labels=torch.full((1, 1), IGNORED)).loss
        return loss

    def _inputs(self, input_ids: Sequence[list[int]], *, balances: bool) -> dict[str, Any]:
        inputs = {"input_ids": _padded(input_ids, 0), "use_cache": False, "return_dict": True}
        lengths = [len(row) for row in input_ids]
        # Padding comes last, where causal attention hides it at no cost. Only a router's balance would count it.
        if balances and min(lengths) < max(lengths):
            inputs["attention_mask"] = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return inputs

    @property
    def _balances_routers(self) -> bool:
        return bool(getattr(self._model.config.get_text_config(), "output_router_logits", False))

    @contextmanager
    def without_logits(self) -> Iterator[None]:
        """Inside, a call of the model with labels makes no logits, where that is possible.

        Only the outermost use changes the model. Put one around `optimizer.accumulate`, whose micro-batches cannot
        take turns if they change it.
        """
        if self.chunked and not self._users:
            self._deferral.enter_context(_deferred_logits(self._model, _chunked_loss))
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._deferral.close()


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    earlier = variable.set(value)
    try:
        yield
    finally:
        variable.reset(earlier)


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


def _shifted(labels: Tensor) -> Tensor:
    """At each position, the label of the next."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


@dataclass(frozen=True)
class _Logits:
    """Stands for `scale * hidden @ head.weight.T`, or with a `cap` for that times the tanh of it."""

    hidden: Tensor
    head: nn.Linear
    scale: Any = 1
    cap: Any = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return replace(args[0], cap=1) if func is torch.tanh and not kwargs and not args[0].cap else NotImplemented

    def __mul__(self, factor: Any) -> _Logits:
        if not isinstance(factor, int | float) or factor <= 0:
            return NotImplemented
        return replace(self, cap=self.cap * factor) if self.cap else replace(self, scale=self.scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> _Logits:
        return self.__mul__(1 / scale)

    def float(self) -> _Logits:
        return self


def _chunked_loss(
    logits: _Logits,
    labels: Tensor,
    *_: Any,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    **__: Any,
) -> Tensor:
    """Takes the arguments of transformers' `ForCausalLMLoss`."""
    hidden = logits.hidden.flatten(0, 1)
    if (packed := _packed_targets.get()) is not None:
        hidden, targets = packed.select(hidden)
    else:
        targets = _shifted(labels) if shift_labels is None else shift_labels
        targets = targets.flatten().to(hidden.device)
    hidden, extension = _with_adapters(logits.head, hidden)
    if (scale := logits.scale * (logits.cap or 1)) != 1:
        hidden = hidden * scale
    if _by_sequence.get():
        losses = extended_cross_entropy(hidden, logits.head.weight, extension, targets, "none", logits.cap)
        if packed is not None:
            return packed.sums(losses)
        return F.pad(losses.view(labels.shape).sum(1), (0, 1))  # the last shows what the model adds to its loss
    reduction = "mean" if num_items_in_batch is None else "sum"
    counts = None if packed is None else torch.from_numpy(packed.counts)
    loss = extended_cross_entropy(hidden, logits.head.weight, extension, targets, reduction, logits.cap, counts)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _with_adapters(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """LoRA on the output layer, as more columns of `hidden`, and the columns of the weight that go with them."""
    if type(head) is nn.Linear:
        return hidden, None
    if head.disable_adapters and head.merged:
        head.unmerge()
    names = [name for name in head.active_adapters if name in head.lora_A]
    if head.disable_adapters or head.merged or not names:
        return hidden, None
    columns = [hidden]
    for name in names:
        down = head.lora_A[name]
        columns.append(down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * head.scaling[name])
    ups = [head.lora_B[name].weight for name in names]
    return torch.cat(columns, dim=1), ups[0] if len(ups) == 1 else torch.cat(ups, dim=1)


def _is_plain_product(head: Any) -> bool:
    """Whether `head` is a linear layer without a bias, or peft's plain LoRA on one."""
    if (type(head).__module__, type(head).__name__) == ("peft.tuners.lora.layer", "Linear"):
        is_plain = not getattr(head, "lora_variant", None) and all(up.bias is None for up in head.lora_B.values())
        return is_plain and type(head.base_layer) is nn.Linear and head.base_layer.bias is None
    return type(head) is nn.Linear and head.bias is None


@contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows a method or attribute on this one object."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


@contextmanager
def _deferred_logits(model: Any, loss_function: Any) -> Iterator[None]:
    head = model.get_output_embeddings()
    deferred = shadowed(head, "forward", lambda hidden: _Logits(hidden, head))
    with deferred, shadowed(model, internals.LOSS_OVERRIDE, loss_function):
        yield


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _only_scales_its_logits(model: Any) -> bool:
    """Runs the code between the backbone and the loss on the stand-in, which allows scaling, a cap and nothing else."""
    head = model.get_output_embeddings()
    if not _is_plain_product(head) or model.loss_function is not internals.causal_lm_loss():
        return False
    labels = torch.zeros(1, 2, dtype=torch.long, device="meta")
    output = _BackboneOutput(torch.empty(1, 2, head.in_features, device="meta"))
    reached = []

    def note_call(logits: Any, labels: Any, *_: Any, **options: Any) -> Tensor:
        reached.append((logits, labels, options.get("shift_labels")))
        return torch.zeros((), device="meta")

    with ExitStack() as stack:
        stack.enter_context(_deferred_logits(model, note_call))
        for backbone in {model.base_model, model.get_decoder()} - {model}:
            stack.enter_context(shadowed(backbone, "forward", lambda *_, **__: output))
        try:
            model(input_ids=labels, labels=labels, use_cache=False, return_dict=True, output_router_logits=False)
        except Exception:  # However it fails, the model's own loss is still right.
            return False
    return [(type(logits), given is labels, shifted) for logits, given, shifted in reached] == [(_Logits, True, None)]

"""Everything before the first step. Whatever can be refused is refused here, before a weight is read."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow import system
from outgrow.checkpoint import open_weights
from outgrow.errors import BudgetError, DiskError, InputError
from outgrow.finetune.data.batches import MicroBatching
from outgrow.finetune.data.cache import TokenCache
from outgrow.finetune.data.files import Notify
from outgrow.finetune.data.sequences import Encoder
from outgrow.finetune.fitting import Activations, estimate_activations
from outgrow.finetune.loss import CausalLoss
from outgrow.finetune.options import Options
from outgrow.finetune.pretrained import empty_model, load_config, load_encoder
from outgrow.kernels.library import isa
from outgrow.memory import MIB, format_size, free_bytes, parse_size, spill_folder, trim_heap

_SAFE_SHARE = 0.8
# A process's size differs a little from run to run, and a quoted budget must work the next time too.
_QUOTE_SLACK_BYTES = 16 * MIB
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Any
    optimizer: Any
    loss: CausalLoss
    training: TokenCache
    held_out: TokenCache
    micro_batching: MicroBatching
    memory_bytes: int
    export_dtype: torch.dtype


@contextmanager
def prepared_job(options: Options, notify: Notify) -> Iterator[Job]:
    memory_bytes = _budget(options)
    device, disk = _device(options), spill_folder(options.disk)
    config = load_config(options.model)
    with ExitStack() as resources:
        training, held_out = (resources.enter_context(closing(TokenCache(disk))) for _ in range(2))
        encoder = load_encoder(options.model, config, options.reading)
        _tokenise(options, encoder, training, held_out, notify)

        model = empty_model(options.model, config)
        loss = CausalLoss(model)
        optimizer: Any = og.optim.AdamW(
            _parameter_groups(model, options.weight_decay), lr=options.lr, state_bits=options.state_bits
        )
        settings: dict[str, Any] = {
            "precision": options.precision,
            "device": device,
            "memory": memory_bytes if device.type == "cpu" or options.memory else None,
            "disk": disk,
            "max_grad_norm": options.max_grad_norm or None,
        }
        trim_heap()

        plan = og.plan(model, optimizer, **settings)
        width = max(training.longest, held_out.longest)
        activations = estimate_activations(model, width, full_logits=not loss.chunked)
        rows = _rows_that_fit(options, plan, activations)
        with open_weights(options.model) as weights:
            weights.bind(model)
            export_dtype = _DTYPES[options.export_dtype] if options.export_dtype else weights.dtype
        parameters = sum(parameter.numel() for parameter in model.parameters())
        export_bytes = parameters * export_dtype.itemsize + MIB
        spill_bytes = _spill_bytes(plan, activations, rows)
        _check_disks((disk, spill_bytes), (options.out, export_bytes))
        notify(
            f"Training {parameters:,} parameters in {plan.precision} on {device}, with {isa()} kernels and "
            f"micro-batches of {rows} x {width} tokens."
        )
        if spill_bytes:
            notify(
                f"What does not fit in {format_size(memory_bytes)} goes to {disk}: up to {format_size(spill_bytes)}."
            )
        if not loss.chunked:
            notify(f"{type(model).__name__} does more to its logits than scale them, so they are held whole.")

        # The tokenizer is written first, and leaves its memory to the store.
        _start_output(options.out, encoder.tokenizer)
        del encoder
        torch.manual_seed(options.seed)
        model, optimizer = og.prepare(model, optimizer, weights=options.model, **settings)
        yield Job(
            model=model,
            optimizer=optimizer,
            loss=loss,
            training=training,
            held_out=held_out,
            micro_batching=MicroBatching(rows=rows, width=width, exact=options.micro_batch_size is not None),
            memory_bytes=memory_bytes,
            export_dtype=export_dtype,
        )


def _budget(options: Options) -> int:
    if options.memory is None:
        return system.resident_bytes() + int(_SAFE_SHARE * system.available_bytes())
    return parse_size(options.memory, "--memory")


def _device(options: Options) -> torch.device:
    # A budget is kept only where the CPU computes.
    name = options.device or ("cuda" if torch.cuda.is_available() and options.memory is None else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"--device is {name!r}. Pass cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device is {name}, and PyTorch finds {torch.cuda.device_count()} GPUs. Pass --device cpu.")
    return device


def _tokenise(options: Options, encoder: Encoder, training: TokenCache, held_out: TokenCache, notify: Notify) -> None:
    share = options.eval if isinstance(options.eval, float) else 0.0
    for seen, tokens in enumerate(encoder.sequences(options.data, options.reading, notify), 1):
        # Evenly spaced, so that a sorted file is sampled throughout.
        (held_out if len(held_out) + 1 <= seen * share + 1e-9 < seen else training).append(tokens)
    if isinstance(options.eval, Path):
        for tokens in encoder.sequences(options.eval, options.reading, notify):
            held_out.append(tokens)
    if share and not held_out:
        raise InputError(f"--eval {share:g} holds out none of the {len(training):,} sequences. Pass a larger fraction.")
    training.flush()
    held_out.flush()
    aside = f", and {len(held_out):,} held out" if held_out else ""
    notify(f"{len(training):,} sequences with {training.targets:,} target tokens{aside}.")


def _parameter_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    norms = (module for module in model.modules() if type(module).__name__.endswith("Norm"))
    exempt = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    groups: dict[bool, list[torch.nn.Parameter]] = {True: [], False: []}
    for name, parameter in model.named_parameters():
        groups[parameter.ndim > 1 and not name.endswith("bias") and id(parameter) not in exempt].append(parameter)
    return [{"params": group, "weight_decay": weight_decay * decays} for decays, group in groups.items() if group]


def _rows_that_fit(options: Options, plan: Any, activations: Activations) -> int:
    if plan.device.type == "cuda":
        # Nothing spills there, so saved activations stay alive too.
        room_bytes = torch.cuda.mem_get_info(plan.device)[0] - _model_bytes(plan)
        kept = replace(activations, live_bytes=activations.live_bytes + activations.saved_bytes)
        return min(options.micro_batch_size or kept.rows_within(room_bytes, options.batch_size), options.batch_size)
    room_bytes = plan.memory_bytes - plan.min_memory_bytes
    rows = min(options.micro_batch_size or activations.rows_within(room_bytes, options.batch_size), options.batch_size)
    needed = max(plan.min_memory_bytes + activations.memory_bytes(rows), system.peak_resident_bytes())
    if needed > plan.memory_bytes:
        least = needed + _QUOTE_SLACK_BYTES
        given = (
            f"--memory {options.memory}" if options.memory else f"The free memory, {format_size(plan.memory_bytes)},"
        )
        smaller = "--micro-batch-size" if rows > 1 else "--seq-len"
        raise BudgetError(
            f"{given} is too small: this job needs at least {format_size(least)}. "
            f"Pass --memory {format_size(least)} or more; a smaller {smaller} needs less.",
            least,
        )
    return rows


def _model_bytes(plan: Any) -> int:
    return sum(placement.nbytes for placement in plan.placements)


def _spill_bytes(plan: Any, activations: Activations, rows: int) -> int:
    """Once anything is evicted, everything may come to have a place on disk."""
    stored = _model_bytes(plan) + rows * activations.saved_bytes
    peak = plan.min_memory_bytes + activations.memory_bytes(rows) + stored
    return stored if plan.memory_bytes is not None and peak > plan.memory_bytes else 0


def _check_disks(*needs: tuple[Path, int]) -> None:
    """Folders on one file system share its space."""
    by_device: dict[int, list[tuple[Path, int]]] = {}
    for folder, nbytes in needs:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        by_device.setdefault(os.stat(existing).st_dev, []).append((folder, nbytes))
    for sharing in by_device.values():
        needed, free = sum(nbytes for _, nbytes in sharing), free_bytes(sharing[0][0])
        if needed > free:
            folders = " and ".join(str(folder) for folder, nbytes in sharing if nbytes)
            raise InputError(
                f"The disk of {folders} is too small: this job needs at least {format_size(needed)} there, and "
                f"{format_size(free)} is free. Free some space, or put --disk or --out on another disk."
            )


def _start_output(out: Path, tokenizer: Any) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(out)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise DiskError(f"Cannot write the tokenizer to {out}: {error}. Choose another --out.") from error

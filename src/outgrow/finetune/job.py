"""Everything before the first step. Whatever can be refused is refused here, before a weight is read."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow.checkpoint import open_weights
from outgrow.errors import DiskError, InputError
from outgrow.finetune import room
from outgrow.finetune.crew import Crew
from outgrow.finetune.data.batches import MicroBatching
from outgrow.finetune.data.cache import TokenCache
from outgrow.finetune.data.files import Notify
from outgrow.finetune.data.sequences import Encoder
from outgrow.finetune.fitting import estimate_activations
from outgrow.finetune.loss import CausalLoss
from outgrow.finetune.options import Options
from outgrow.finetune.pretrained import empty_model, load_config, load_encoder
from outgrow.kernels.library import isa
from outgrow.memory import MIB, format_size, spill_folder, trim_heap

# Where things are and how much there is may differ between machines.
_OWN_OPTIONS = ("model", "data", "eval", "out", "reading", "memory", "disk", "device", "timeout")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Any
    optimizer: Any
    loss: CausalLoss
    training: TokenCache
    held_out: TokenCache
    micro_batching: MicroBatching
    mesh: og.Mesh
    memory_bytes: int
    """For all of the job's processes on this machine."""
    export_dtype: torch.dtype


@contextmanager
def prepared_job(options: Options, crew: Crew, notify: Notify) -> Iterator[Job]:
    shared = (field.name for field in fields(options) if field.name not in _OWN_OPTIONS)
    crew.check_same({f"--{name.replace('_', '-')}": str(getattr(options, name)) for name in shared})
    memory = room.share_memory(options, crew)
    with ExitStack() as resources:
        with crew.together():
            options.check_paths(writes=crew.rank == 0)
            mesh, device, disk = _mesh(options, crew), _device(options, crew), spill_folder(options.disk)
            config = load_config(options.model)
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
                "memory": memory.rank_bytes if device.type == "cpu" or options.memory else None,
                "disk": disk,
                "max_grad_norm": options.max_grad_norm or None,
                "zero": options.zero if options.zero == "auto" else int(options.zero),
                "mesh": mesh,
                "tensor_parallel": _tensor_parallel(options, model),
            }
            trim_heap()
            plan = og.plan(model, optimizer, **settings)
        crew.check_same({"the training data": training.summary, "the held-out data": held_out.summary})
        if crew.size > 1:
            # Machines differ, and the figures below must be those of the plan that all will follow.
            settings |= {"precision": crew.gather(plan.precision)[0], "zero": max(crew.gather(plan.zero))}
            plan = og.plan(model, optimizer, **settings)

        width = max(training.longest, held_out.longest)
        activations = estimate_activations(model, width, full_logits=not loss.chunked)
        rows = room.rows_that_fit(options, crew, memory, plan, activations)
        spill_bytes = sum(crew.gather_on_machine(room.spill_bytes(plan, activations, rows)))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        with crew.together():
            with open_weights(options.model) as weights:
                weights.bind(model)
                export_dtype = _DTYPES[options.export_dtype] if options.export_dtype else weights.dtype
            export = [(options.out, parameters * export_dtype.itemsize + MIB)] if crew.rank == 0 else []
            room.check_disks((disk, spill_bytes), *export)
        notify(
            f"Training {parameters:,} parameters in {plan.precision} on {device}, with {isa()} kernels and "
            f"micro-batches of {rows} x {width} tokens."
        )
        if crew.size > 1:
            notify(_describe_ranks(crew, mesh, plan.zero))
        if spill_bytes:
            budget = format_size(memory.machine_bytes)
            notify(f"What does not fit in {budget} goes to {disk}: up to {format_size(spill_bytes)}.")
        if not loss.chunked:
            notify(f"{type(model).__name__} does more to its logits than scale them, so they are held whole.")

        # The tokenizer is written first, and leaves its memory to the store.
        with crew.together():
            if crew.rank == 0:
                _start_output(options.out, encoder.tokenizer)
        del encoder
        torch.manual_seed(options.seed)
        with crew.together():
            model, optimizer = og.prepare(model, optimizer, weights=options.model, **settings)
        yield Job(
            model=model,
            optimizer=optimizer,
            loss=loss,
            training=training,
            held_out=held_out,
            micro_batching=MicroBatching(rows=rows, width=width, exact=options.micro_batch_size is not None),
            mesh=mesh,
            memory_bytes=memory.machine_bytes,
            export_dtype=export_dtype,
        )


def _mesh(options: Options, crew: Crew) -> og.Mesh:
    options.check_ranks(crew.size)
    return og.Mesh({"dp": crew.size // options.tp, "tp": options.tp})


def _tensor_parallel(options: Options, model: Any) -> str | None:
    if options.tp == 1:
        return None
    if not model.config.get_text_config().base_model_tp_plan:
        raise InputError(f"--tp needs the model's own plan, and {type(model).__name__} has none. Use --nproc alone.")
    return "auto"


def _describe_ranks(crew: Crew, mesh: og.Mesh, zero: int) -> str:
    ways = [f"{mesh.size('dp')} data-parallel at ZeRO stage {zero}"] * (mesh.size("dp") > 1)
    ways += [f"{mesh.size('tp')} tensor-parallel"] * (mesh.size("tp") > 1)
    here = f"{crew.local_size} on this machine, " if crew.local_size < crew.size else ""
    return f"{crew.size} ranks, {' x '.join(ways)}; {here}threads on each: {torch.get_num_threads()}."


def _device(options: Options, crew: Crew) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # A budget is kept only where the CPU computes.
    name = options.device or ("cuda" if gpus >= crew.local_size and options.memory is None else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"--device is {name!r}. Pass cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise InputError(f"--device is {name}, and PyTorch finds {gpus} GPUs. Pass --device cpu.")
    if name != "cuda" or crew.size == 1:
        return device
    if gpus < crew.local_size:
        raise InputError(f"--device cuda needs a GPU for each of {crew.local_size} ranks, and PyTorch finds {gpus}.")
    return og.device()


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


def _start_output(out: Path, tokenizer: Any) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(out)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise DiskError(f"Cannot write the tokenizer to {out}: {error}. Choose another --out.") from error

"""Everything before the first step. Whatever can be refused is refused here, before a weight is read."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow.checkpoint import open_weights
from outgrow.errors import DiskError, InputError
from outgrow.finetune import room
from outgrow.finetune.building import choose_device, empty_trainee
from outgrow.finetune.crew import Crew
from outgrow.finetune.data.batches import MicroBatching
from outgrow.finetune.data.cache import TokenCache
from outgrow.finetune.data.files import Notify
from outgrow.finetune.data.sequences import Encoder
from outgrow.finetune.fitting import estimate_activations
from outgrow.finetune.generation import end_ids, greedy, working_bytes
from outgrow.finetune.hub import weights_folder
from outgrow.finetune.loss import CausalLoss
from outgrow.finetune.merging import export_merged
from outgrow.finetune.options import Options, flag
from outgrow.finetune.pretrained import load_config, load_encoder
from outgrow.kernels.library import isa
from outgrow.memory import MIB, format_size, spill_folder, trim_heap

# Where things are and how much there is may differ between machines.
_OWN_OPTIONS = ("model", "data", "eval", "out", "reading", "memory", "disk", "device", "device_memory", "timeout")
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
    precision: str
    export_dtype: torch.dtype
    tokenizer_files: dict[str, bytes]
    merge_into: str | None
    """The base model, if the export is to be a whole model in place of an adapter."""
    tokenizer: Any
    crew: Crew
    spare_bytes: int
    """What the budget leaves this rank beyond the least that the model needs."""

    def sample(self, prompt: list[int], max_new_tokens: int) -> list[int]:
        """The model's greedy reply. Every rank calls this with the same prompt."""
        cached = working_bytes(self.model.config, len(prompt), max_new_tokens) <= self.spare_bytes
        return greedy(self.model, prompt, max_new_tokens, use_cache=cached, agree=lambda t: self.crew.gather(t)[0])

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self.tokenizer is None else str(self.tokenizer.decode(ids))

    def export(self, path: Path) -> None:
        """Every rank calls this. The model stays as it is."""
        if self.merge_into is None:
            og.export(self.model, path, self.export_dtype)
        else:
            export_merged(self.model, self.merge_into, path, self.export_dtype)


@contextmanager
def prepared_job(
    options: Options,
    crew: Crew,
    notify: Notify,
    *,
    rows: int | None = None,
    admit: Callable[[Any, TokenCache, TokenCache], None] = lambda *_: None,
) -> Iterator[Job]:
    """`rows` is the micro-batch to prefer. `admit` sees the empty model and the data, and may refuse them."""
    shared = (field.name for field in fields(options) if field.name not in _OWN_OPTIONS)
    crew.check_same({flag(name): str(getattr(options, name)) for name in shared})
    memory = room.share_memory(options, crew)
    with ExitStack() as resources:
        with crew.together():
            options.check_paths(writes=crew.rank == 0)
            mesh, disk = _mesh(options, crew), spill_folder(options.disk)
            device = choose_device(options.device, crew.local_size)
            config = load_config(options.model)
            training, held_out = (resources.enter_context(closing(TokenCache(disk))) for _ in range(2))
            encoder = load_encoder(options.model, config, options.reading)
            _tokenise(options, encoder, training, held_out, notify)

            trainee = empty_trainee(options, config)
            model, loss, optimizer = trainee.model, trainee.loss, trainee.optimizer
            if (end := encoder.reply_end_id()) is not None and end not in end_ids(model):
                # Otherwise the model would learn to end its replies with a token that does not stop `generate`.
                model.generation_config.eos_token_id = [*end_ids(model), end]
            settings = trainee.settings | {
                "device": device,
                "memory": memory.rank_bytes if device.type == "cpu" or options.memory else None,
                "device_memory": options.device_memory,
                "disk": disk,
                "mesh": mesh,
                "weights": weights_folder(options.model),
            }
            trim_heap()
            plan = og.plan(model, optimizer, **settings)
        crew.check_same({"the training data": training.summary, "the held-out data": held_out.summary})
        admit(model, training, held_out)
        if crew.size > 1:
            # Machines differ, and the figures below must be those of the plan that all will follow.
            settings |= {"precision": crew.gather(plan.precision)[0], "zero": max(crew.gather(plan.zero))}
            plan = og.plan(model, optimizer, **settings)

        width = max(training.longest, held_out.longest)
        activations = estimate_activations(model, width, full_logits=not loss.chunked)
        fitting = room.rows_that_fit(options, crew, memory, plan, activations)
        rows = fitting if rows is None or options.micro_batch_size else min(rows, fitting)
        spill_bytes = sum(crew.gather_on_machine(room.spill_bytes(plan, activations, rows)))
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
        with crew.together():
            with open_weights(settings["weights"]) as weights:
                weights.bind(model)
                usual_dtype = torch.float32 if options.lora and not options.merge else weights.dtype
            export_dtype = _DTYPES[options.export_dtype] if options.export_dtype else usual_dtype
            exported = frozen if options.merge else trained if options.lora else trained + frozen
            export = [(options.out, exported * export_dtype.itemsize + MIB)] if crew.rank == 0 else []
            room.check_disks((disk, spill_bytes), *export)
        what = f"{trained:,} parameters" + (f" of adapters, beside {frozen:,} frozen," if options.lora else "")
        notify(
            f"Training {what} in {plan.precision} on {device}, with {isa()} kernels and "
            f"micro-batches of {rows} x {width} tokens."
        )
        if crew.size > 1:
            notify(_describe_ranks(crew, mesh, plan.zero))
        if spill_bytes:
            budget = format_size(memory.machine_bytes)
            notify(f"What does not fit in {budget} goes to {disk}: up to {format_size(spill_bytes)}.")
        if not loss.chunked:
            notify("This model does more to its logits than scale them, so they are held whole.")

        with crew.together():
            files = _tokenizer_files(encoder.tokenizer, disk)
            if options.lora:
                files["generation_config.json"] = model.generation_config.to_json_string().encode()
            if crew.rank == 0:
                _start_output(options.out, files)
        torch.manual_seed(options.seed)
        with crew.together():
            model, optimizer = og.prepare(model, optimizer, **settings)
        yield Job(
            model=model,
            optimizer=optimizer,
            loss=loss,
            training=training,
            held_out=held_out,
            micro_batching=MicroBatching(rows=rows, width=width, exact=options.micro_batch_size is not None),
            mesh=mesh,
            memory_bytes=memory.machine_bytes,
            precision=plan.precision,
            export_dtype=export_dtype,
            tokenizer_files=files,
            merge_into=options.model if options.merge else None,
            tokenizer=encoder.tokenizer,
            crew=crew,
            spare_bytes=min(crew.gather(memory.rank_bytes - plan.min_memory_bytes)),
        )


def _mesh(options: Options, crew: Crew) -> og.Mesh:
    options.check_ranks(crew.size)
    return og.Mesh({"dp": crew.size // options.tp, "tp": options.tp})


def _describe_ranks(crew: Crew, mesh: og.Mesh, zero: int) -> str:
    ways = [f"{mesh.size('dp')} data-parallel at ZeRO stage {zero}"] * (mesh.size("dp") > 1)
    ways += [f"{mesh.size('tp')} tensor-parallel"] * (mesh.size("tp") > 1)
    here = f"{crew.local_size} on this machine, " if crew.local_size < crew.size else ""
    return f"{crew.size} ranks, {' x '.join(ways)}; {here}threads on each: {torch.get_num_threads()}."


def _tokenise(options: Options, encoder: Encoder, training: TokenCache, held_out: TokenCache, notify: Notify) -> None:
    assert options.data is not None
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


def _tokenizer_files(tokenizer: Any, disk: Path) -> dict[str, bytes]:
    if tokenizer is None:
        return {}
    try:
        with tempfile.TemporaryDirectory(dir=disk) as folder:
            tokenizer.save_pretrained(folder)
            files = (path for path in Path(folder).rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise DiskError(f"Cannot write the tokenizer to {disk}: {error}. Pass another --disk.") from error


def _start_output(out: Path, files: dict[str, bytes]) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(content)
    except OSError as error:
        raise DiskError(f"Cannot write the tokenizer to {out}: {error.strerror}. Choose another --out.") from error

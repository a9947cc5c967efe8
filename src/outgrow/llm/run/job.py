"""Everything before the first step. Whatever can be refused is refused here, before a weight is read."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow import system
from outgrow.errors import DiskError
from outgrow.formats import open_weights
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.kernels.library import isa
from outgrow.llm.data.batches import MicroBatching
from outgrow.llm.data.cache import TokenCache
from outgrow.llm.data.corpus import tokenise
from outgrow.llm.data.files import Notify
from outgrow.llm.export.merging import export_merged
from outgrow.llm.forecast import agreement, needs
from outgrow.llm.models.generation import end_ids, greedy, working_bytes
from outgrow.llm.models.hub import weights_folder
from outgrow.llm.models.pretrained import load_config, load_encoder
from outgrow.llm.models.trainable import choose_device, empty_trainable_model, make_current
from outgrow.llm.options import Options, flag
from outgrow.llm.run.crew import Crew
from outgrow.memory import format_size, spill_folder

# Where things are and how much there is may differ between machines.
_OWN_OPTIONS = ("model", "data", "eval", "out", "reading", "memory", "disk", "device", "device_memory", "timeout")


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
    """On rank 0 only."""
    merge_into: str | None
    """The base model, if the export is to be a whole model in place of an adapter."""
    tokenizer: Any
    crew: Crew
    spare_bytes: int
    """What the budget leaves this rank beyond the least that the model needs."""

    def sample(self, prompt: list[int], max_new_tokens: int, deadline: float = math.inf) -> list[int]:
        """The model's greedy reply, cut at the first rank's `time.monotonic()` deadline. Every rank calls this."""
        return greedy(
            self.model,
            prompt,
            max_new_tokens,
            use_cache=working_bytes(self.model.config, len(prompt), max_new_tokens) <= self.spare_bytes,
            agree=lambda token: self.crew.gather(token)[0],
            enough=lambda: self.crew.gather(time.monotonic() > deadline)[0],
        )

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
    memory = agreement.share_memory(options, crew)
    with ExitStack() as resources:
        with crew.together():
            options.check_paths(writes=crew.rank == 0)
            mesh, disk = _mesh(options, crew), spill_folder(options.disk)
            device = choose_device(options.device, crew.local_size)
            make_current(device)
            config = load_config(options.model)
            training, held_out = (resources.enter_context(closing(TokenCache(disk))) for _ in range(2))
            encoder = load_encoder(options.model, config, options.reading)
            lengths = tokenise(options, encoder, training, held_out, notify)

            trainee = empty_trainable_model(options, config, system.available_bytes() // crew.local_size)
            model, loss, optimizer = trainee.model, trainee.loss, trainee.optimizer
            if (end := encoder.reply_end_id()) is not None and end not in end_ids(model):
                # Otherwise the model would learn to end its replies with a token that does not stop `generate`.
                model.generation_config.eos_token_id = [*end_ids(model), end]
            settings: dict[str, Any] = trainee.settings | {
                "device": device,
                "memory": memory.rank_bytes,
                "device_memory": needs.device_memory(options, device),
                "disk": disk,
                "mesh": mesh,
                "weights": weights_folder(options.model),
            }
        crew.check_same({"the training data": training.summary, "the held-out data": held_out.summary})
        admit(model, training, held_out)

        chosen = agreement.plan_job(options, crew, memory, trainee, settings, lengths, rows)
        plan, rows, width = chosen.model, chosen.passes.rows, lengths.longest
        settings |= {"precision": plan.precision, "zero": plan.zero, "activations": chosen.passes.activations}
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
        with crew.together(), open_weights(settings["weights"]) as weights:
            weights.bind(model)
            export_dtype = needs.export_dtype(options, weights.dtype)
        output = needs.output_of(options, model, plan, export_dtype)
        spill_bytes = agreement.check_disks(chosen, crew, disk, output, len(training))
        what = f"{trained:,} parameters" + (f" of adapters, beside {frozen:,} frozen," if options.lora else "")
        notify(
            f"Training {what} in {plan.precision} on {device}, with {isa()} kernels and "
            f"micro-batches of {rows} x {width} tokens."
        )
        if chosen.activations == "recompute":
            notify("Activations are computed again in the backward pass.")
        if crew.size > 1:
            notify(_describe_ranks(crew, mesh, plan.zero))
        if spill_bytes:
            budget = format_size(memory.machine_bytes)
            notify(f"What does not fit in {budget} goes to {disk}: up to {format_size(spill_bytes)}.")
        if not loss.chunked:
            notify("This model does more to its logits than scale or cap them, so they are held whole.")

        with crew.together():
            files = _start_output(options, encoder.tokenizer, model) if crew.rank == 0 else {}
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


def _start_output(options: Options, tokenizer: Any, model: Any) -> dict[str, bytes]:
    """Writes the files that go with the weights, and returns them."""
    out = options.out
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".outgrow-partial-") as folder:
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            if options.lora:  # An adapter's export has none of its own.
                model.generation_config.to_json_file(Path(folder, "generation_config.json"))
            paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
            for name, path in paths.items():
                (out / name).parent.mkdir(exist_ok=True)
                path.replace(out / name)
        return {name: (out / name).read_bytes() for name in paths}
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise DiskError(f"Cannot write the tokenizer to {out}: {error}. Choose another --out.") from error

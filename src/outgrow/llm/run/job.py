"""Everything before the first step. Whatever can be refused is refused here, before a weight is read."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow import system
from outgrow.comm import Group
from outgrow.errors import DiskError, InputError
from outgrow.formats import open_weights
from outgrow.formats.staging import staged
from outgrow.formats.weights import PretrainedWeights
from outgrow.kernels.library import isa
from outgrow.llm.data.batches import MicroBatching
from outgrow.llm.data.corpus import Corpus, load_corpus
from outgrow.llm.data.files import Notify
from outgrow.llm.export.tuned import GENERATION_FILE, export_tuned, with_source_files
from outgrow.llm.forecast import agreement, needs
from outgrow.llm.forecast.choice import JobPlan
from outgrow.llm.forecast.sharing import measure_sharing
from outgrow.llm.forecast.workload import Lengths
from outgrow.llm.models.end_token import count_twins
from outgrow.llm.models.generation import end_ids
from outgrow.llm.models.hub import has_weights, weights_folder
from outgrow.llm.models.lora import keeping_trained_layers, resolve_adapter, tokenizer_source
from outgrow.llm.models.pretrained import load_config, load_encoder
from outgrow.llm.models.trainable import TrainableModel, empty_trainable_model, use_device
from outgrow.llm.options import DEFAULT_BETA, JobOptions, Precision, TaskName, flag
from outgrow.llm.tasks import TASKS, Task
from outgrow.memory import format_size, spill_folder

# Where things are and how much there is may differ between machines.
_OWN_OPTIONS = ("model", "adapter", "data", "eval", "out", "reading", "timeout")
_MACHINE_OPTIONS = ("memory", "disk", "disk_writes", "device", "device_memory")
_SAME_EVERYWHERE = "Give every machine the same flags, data and model."


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The data in tokens and the model without weights: enough to tell which run this is, and to plan it."""

    options: JobOptions
    """With the task's defaults filled in."""
    task: Task
    corpus: Corpus
    tokenizer: Any
    trainable: TrainableModel
    weights: Path
    device: torch.device
    group: Group


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What a run chose for itself and its numbers depend on, so that a resumed run chooses the same."""

    precision: Precision
    rows: int
    """Of a micro-batch."""
    turns: dict[str, int] | None = None
    """The plan's limits for micro-batches that take turns, which decide the order in which gradients add up."""


@dataclass(frozen=True, kw_only=True)
class PreparedJob(Inputs):
    """The inputs with the model prepared, and all that its steps need. Every rank has one."""

    tokenizer_files: dict[str, bytes]
    """On the first rank only."""
    model: Any
    optimizer: Any
    micro_batching: MicroBatching
    mesh: og.Mesh
    memory: needs.Memory
    spare_bytes: int
    """What the budget leaves a rank beyond the least that the model needs."""
    tracer: og.MemoryTracer
    export_dtype: torch.dtype

    def export(self) -> None:
        """Writes the result to --out. Every rank calls this. The model stays as it is."""
        options = self.options
        export_tuned(
            self.model, options.model, options.out, self.export_dtype, merge=options.merge, files=self.tokenizer_files
        )


def check_same_flags(options: JobOptions, group: Group) -> None:
    shared = (field.name for field in fields(options) if field.name not in _OWN_OPTIONS + _MACHINE_OPTIONS)
    group.check_same({flag(name): str(getattr(options, name)) for name in shared}, _SAME_EVERYWHERE)


@contextmanager
def read_inputs(
    options: JobOptions, group: Group, memory: needs.Memory, notify: Notify, names: Collection[str]
) -> Iterator[Inputs]:
    """Tokenises the data, which stays on disk until the end of the block, and builds the empty model.

    `names` are those of the tensors in the checkpoint to resume, if there is one.
    """
    with ExitStack() as resources:
        with group.together():
            options.check_ranks(group.size)
            disk = spill_folder(options.disk)
            device = use_device(options.device, group.local_size)
            options = resolve_adapter(options)
            config = load_config(options.model)
            encoder = load_encoder(tokenizer_source(options), config, options.reading)
            corpus = resources.enter_context(closing(load_corpus(options, encoder, disk, notify, memory.rank_bytes)))
            options = _with_task_defaults(options, corpus.task)
            free_bytes = system.available_bytes() // group.local_size
            had_weights = has_weights(options.model)
            trainable = empty_trainable_model(options, config, free_bytes, names)  # What it refuses costs no download.
            weights = weights_folder(options.model)
            if not had_weights:  # They may disagree with the config.
                trainable = empty_trainable_model(options, config, free_bytes, names)
            _stop_generating_at(corpus.reply_end_id, trainable.model)
        data = {"the training data": corpus.training.summary, "the held-out data": corpus.held_out.summary}
        group.check_same(data, _SAME_EVERYWHERE)
        yield Inputs(
            options=options,
            task=TASKS[corpus.task](options),
            corpus=corpus,
            tokenizer=encoder.tokenizer,
            trainable=trainable,
            weights=weights,
            device=device,
            group=group,
        )


def prepare_job(
    inputs: Inputs, memory: needs.Memory, tracer: og.MemoryTracer, notify: Notify, earlier: Choices | None
) -> PreparedJob:
    """Plans the job as `outgrow plan` does, and loads the weights by that plan. A resumed run passes `earlier`."""
    options, group, trainable = inputs.options, inputs.group, inputs.trainable
    chosen = _plan(inputs, memory, earlier)
    with group.together(), open_weights(inputs.weights) as weights:
        weights.bind(trainable.model)
        export_dtype = needs.export_dtype(options, weights.dtype)
        if weights.scheme and not options.lora:
            notify(f"{options.model} is stored in {weights.scheme}. Full tuning starts from its decoded values.")
        if group.index == 0:
            _check_end_of_reply(inputs, weights, notify)
    output = needs.output_of(options, trainable.model, chosen.plan, export_dtype)
    spill_bytes = agreement.check_disks(chosen, group, spill_folder(options.disk), output, len(inputs.corpus.training))
    for remark in (*needs.memory_remarks(options), *_describe(inputs, chosen, memory, spill_bytes), *chosen.remarks):
        notify(remark)

    with group.together():
        files = _start_output(options, inputs.tokenizer, trainable.model) if group.index == 0 else {}
    torch.manual_seed(options.seed)
    with group.together(), keeping_trained_layers(trainable.model):
        model, optimizer = og.prepare(trainable.model, trainable.optimizer, plan=chosen.plan)
    assert chosen.plan.options.mesh is not None
    exact = options.micro_batch_size is not None
    return PreparedJob(
        **vars(inputs),
        tokenizer_files=files,
        model=model,
        optimizer=optimizer,
        micro_batching=MicroBatching(rows=chosen.passes.rows, width=inputs.corpus.longest, exact=exact),
        mesh=chosen.plan.options.mesh,
        memory=memory,
        spare_bytes=min(group.gather(memory.rank_bytes - chosen.plan.min_memory_bytes)),
        tracer=tracer,
        export_dtype=export_dtype,
    )


def _with_task_defaults(options: JobOptions, name: TaskName) -> JobOptions:
    task = TASKS[name](options)
    if options.lr is None:
        options = replace(options, lr=task.lora_lr if options.lora else task.lr)
    if name == "dpo":
        return replace(options, beta=options.beta or DEFAULT_BETA, reading=replace(options.reading, task=name))
    if options.beta is not None:
        raise InputError("--beta is for DPO, and this run is supervised. Pass --task dpo, or leave --beta out.")
    return options


def _plan(inputs: Inputs, memory: needs.Memory, earlier: Choices | None) -> JobPlan:
    options = inputs.options
    if earlier and options.precision == "auto":
        options = replace(options, precision=earlier.precision)
    corpus = inputs.corpus

    def row_at(number: int) -> list[list[int]]:
        return [sequence.input_ids for sequence in inputs.task.sequences(corpus.training[number])]

    loss = inputs.trainable.loss
    sharing = measure_sharing(options, loss, len(corpus.training), row_at, trains=inputs.task.uses_dropout)
    lengths = Lengths(
        longest=corpus.longest,
        mean=corpus.mean_length,
        per_row=2 if corpus.training.holds_pairs else 1,
        sharing=sharing,
    )
    rows = earlier.rows if earlier else None
    return agreement.agreed_plan(
        options,
        inputs.group,
        memory,
        inputs.trainable,
        lengths,
        device=inputs.device,
        weights=inputs.weights,
        rows=rows,
        turns=earlier.turns if earlier else None,
        sequences=len(corpus.training),
    )


def _stop_generating_at(end_id: int | None, model: Any) -> None:
    """Otherwise the model would learn to end its replies with a token that does not stop `generate`."""
    if end_id is not None and end_id not in end_ids(model):
        model.generation_config.eos_token_id = [*end_ids(model), end_id]


def _check_end_of_reply(inputs: Inputs, weights: PretrainedWeights, notify: Notify) -> None:
    end_id = inputs.corpus.reply_end_id
    if end_id is None or not (twins := count_twins(inputs.trainable.model, weights, end_id)):
        return
    token = inputs.tokenizer.convert_ids_to_tokens(end_id)
    ways = "Pass --lora-targets all,embed_tokens,lm_head"
    if inputs.options.adapter:
        ways = "Train a new adapter with --lora-targets all,embed_tokens,lm_head"
    if end_id != inputs.tokenizer.eos_token_id:
        ways += ", or --chat-template plain to end replies with the model's own end token"
    notify(
        f"Replies end with {token}, which is untrained in the base model: its frozen output layer cannot tell it from "
        f"{twins:,} other token{'s' * (twins > 1)}, so the adapter cannot learn to stop. {ways}."
    )


def _describe(inputs: Inputs, chosen: JobPlan, memory: needs.Memory, spill_bytes: int) -> Iterator[str]:
    """What the user should know of the plan."""
    options, group = inputs.options, inputs.group
    plan = chosen.plan
    parameters = list(inputs.trainable.model.parameters())
    what = f"{sum(p.numel() for p in parameters if p.requires_grad):,} parameters"
    if options.lora:
        what += f" of adapters, beside {sum(p.numel() for p in parameters if not p.requires_grad):,} frozen,"
    pairs = " x 2" * inputs.corpus.training.holds_pairs
    batches = f"micro-batches of {chosen.passes.rows}{pairs} x {inputs.corpus.longest} tokens"
    yield f"Training {what} in {plan.precision} on {inputs.device}, with {isa()} kernels and {batches}."
    yield f"Rows are {chosen.work.lengths.sharing.describe(chosen.passes.computed_share(chosen.work))}."
    if options.adapter:
        yield f"The run starts from the adapter {options.adapter}, on the base model {options.model}."
    if options.lora_dropout and not inputs.task.uses_dropout:
        yield "DPO trains without dropout, so --lora-dropout has no effect on this run."
    if chosen.recomputed_blocks:
        blocks = f"{chosen.recomputed_blocks} of {len(chosen.work.blocks)} blocks"
        yield f"The activations of {blocks} are computed again in the backward pass."
    if group.size > 1:
        ways = [f"{plan.dp_size} data-parallel at ZeRO stage {plan.zero}"] * (plan.dp_size > 1)
        ways += [f"{options.tp} tensor-parallel"] * (options.tp > 1)
        here = f"{group.local_size} on this machine, " if group.local_size < group.size else ""
        yield f"{group.size} ranks, {' x '.join(ways)}; {here}threads on each: {torch.get_num_threads()}."
    if spill_bytes:
        budget = format_size(memory.machine_bytes)
        yield f"What does not fit in {budget} goes to {plan.disk}: up to {format_size(spill_bytes)}."
    if not inputs.trainable.loss.chunked:
        yield "This model does more to its logits than scale or cap them, so they are held whole."


def _start_output(options: JobOptions, tokenizer: Any, model: Any) -> dict[str, bytes]:
    """Writes the files that go with the weights, and returns them."""
    with staged(options.out, 0) as stage:
        try:
            if tokenizer is not None:
                tokenizer.save_pretrained(stage)
            if options.lora:  # An adapter's export has none of its own.
                model.generation_config.to_json_file(stage / GENERATION_FILE)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise DiskError(f"Cannot write the tokenizer to {options.out}: {error}. Choose another --out.") from error
        own = {path.relative_to(stage).as_posix(): path.read_bytes() for path in stage.rglob("*") if path.is_file()}
        files = with_source_files(own, options.model)
        if GENERATION_FILE not in own:  # The export writes the model's, which may have gained an end token.
            files.pop(GENERATION_FILE, None)
        for name in files.keys() - own.keys():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(files[name])
        return files

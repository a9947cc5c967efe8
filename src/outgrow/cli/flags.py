"""Each flag, once. A command names those that it takes, and receives their values by name."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from outgrow.errors import InputError
from outgrow.llm.options import (
    DEFAULT_BETA,
    Activations,
    DataOptions,
    ExportDtype,
    Format,
    JobOptions,
    Precision,
    Quantize,
    Schedule,
    TaskName,
    Zero,
)

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(JobOptions)}


# What other trainers call our options.
OTHER_NAMES = {
    "learning_rate": "lr",
    "output_dir": "out",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_length": "seq_len",
    "max_seq_length": "seq_len",
    "lora_r": "lora",
    "rank": "lora",
    "target_modules": "lora_targets",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "lr_scheduler_type": "schedule",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "resume_from_checkpoint": "resume",
}


def _panel(
    title: str, defaults: Mapping[str, Any] = _DEFAULTS, /, **flags: tuple[Any, ...]
) -> dict[str, inspect.Parameter]:
    """A flag is its type and help, then optionally what its absence means, its value's name, and its least value."""

    def parameter(
        name: str, kind: Any, help: str, unset: str = "", metavar: str | None = None, least: int | None = None
    ) -> inspect.Parameter:
        default = defaults.get(name)
        # A switch that is off by default needs no --no- form.
        names = [f"--{name}"] if default is False else []
        shown = unset or default is not False
        option = typer.Option(*names, help=help, rich_help_panel=title, show_default=shown, metavar=metavar, min=least)
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
        )

    return {name: parameter(name, *flag) for name, flag in flags.items()}


_COLUMN = (str | None, "Read this column instead.", "", "NAME")
DATA = _panel(
    "Data",
    task=(TaskName | None, "On preferences: sft learns the chosen reply, dpo the pair.", "by the rows"),
    seq_len=(int | None, "Most tokens in a sequence.", "1024, or the model's limit"),
    format=(Format | None, "What the files hold.", "by name"),
    encoding=(str | None, "Of files with no byte-order mark.", "UTF-8, else Windows-1252"),
    chat_template=(str | None, "A Jinja file, plain or chatml.", "the model's"),
    text_column=_COLUMN,
    prompt_column=_COLUMN,
    completion_column=_COLUMN,
    messages_column=_COLUMN,
    input_ids_column=_COLUMN,
)
FINETUNE = {
    **_panel(
        "Machine",
        memory=(str | None, "Such as 4GiB; covers all processes here.", "80% of what is free", "SIZE"),
        disk=(Path | None, "Takes what does not fit.", "a cache folder", "DIR"),
        disk_writes=(str, "What the whole run should write at most.", "", "SIZE"),
        device=(str | None, "cpu, cuda, cuda:N, mps or xpu.", "a CUDA GPU, if there is one"),
        device_memory=(str | None, "The same for each GPU.", "90% of what is free", "SIZE"),
        precision=(Precision, "Of weights and compute."),
        activations=(Activations, "What becomes of those that backward needs."),
        state_bits=(int, "Of AdamW's moments: 32 or 8."),
        master_bits=(int, "Of the weights that train: 32, or 16 for bf16 with stochastic rounding."),
        micro_batch_size=(int | None, "Sequences or pairs in one pass.", "what fits"),
    ),
    **_panel(
        "Training",
        batch_size=(int, "Sequences or pairs in one optimizer step, over all ranks."),
        steps=(int | None, "Optimizer steps, in place of --epochs."),
        epochs=(float | None, "Passes over the data.", "1"),
        lr=(float | None, "The highest learning rate.", "5e-5, 3e-4 with --lora; for DPO 1e-6 and 1e-5"),
        beta=(float | None, "Of DPO. A higher one keeps the model nearer its start.", str(DEFAULT_BETA)),
        schedule=(Schedule, "The rate after warm-up."),
        warmup=(str | None, "Steps of rising rate, or their share: 0.1 or 10%.", "3%", "STEPS|SHARE"),
        weight_decay=(float, "Spares biases and norm weights."),
        max_grad_norm=(float, "Clips by the global norm; 0 does not."),
        seed=(int, "For the data's order, dropout and new adapters."),
        shuffle=(bool, "A new order every epoch."),
        eval=(str | None, "Held-out data, or a fraction of DATA.", "", "DATA|FRACTION"),
        eval_every=(int | None, "Steps between evaluations.", "an epoch"),
    ),
    **_panel(
        "LoRA",
        lora=(int | None, "Train adapters of this rank, and freeze the rest.", "", "RANK"),
        lora_alpha=(float | None, "Adapters are scaled by alpha / rank.", "twice the rank"),
        lora_targets=(str | None, "Such as q_proj,v_proj or all,experts,embed_tokens,lm_head.", "all", "NAMES"),
        lora_dropout=(float | None, "Of the adapters' inputs.", "0, or the starting adapter's"),
        quantize=(Quantize | None, "Hold the frozen linear layers in 4 bits, as QLoRA does, or multiply in 8."),
        merge=(bool, "Save a whole model in place of the adapter."),
    ),
    **_panel(
        "Saving",
        export_dtype=(ExportDtype | None, "Of the saved weights.", "the source's"),
        save_every=(int | None, "Steps between checkpoints; 0 for only when stopped.", "every 30 minutes"),
        keep_checkpoints=(int, "Older checkpoints are removed."),
        resume=(bool, "Go on from the newest checkpoint in --out."),
        tensorboard=(bool, "Short for --report-to tensorboard."),
        report_to=(str | None, "Also send the metrics to tensorboard, wandb or mlflow.", "", "NAMES"),
    ),
    **DATA,
    **_panel(
        "Ranks",
        nproc=(int | None, "Ranks to start on this machine.", "--tp"),
        zero=(Zero, "Shard nothing, state, gradients too, weights too."),
        tp=(int, "Ranks that split each layer."),
        timeout=(float | None, "Seconds to wait for another rank.", "600"),
    ),
}
HARDWARE = _panel(
    "Other hardware (an estimate)",
    ranks=(int | None, "Ranks on all machines; --nproc of them on each."),
    tflops=(float | None, "One rank's rate of matrix products.", "measured"),
    disk_speed=(str | None, "Of a machine's disk, in a second: 2GB.", "measured", "SIZE"),
    disk_space=(str | None, "Free on a machine's disk.", "this machine's", "SIZE"),
    network_speed=(str | None, "From a rank to other machines, in a second.", "1.25GB", "SIZE"),
    link_speed=(str | None, "Between host and GPU, in a second.", "measured, or 25GB", "SIZE"),
)
REPLIES = _panel(
    "Replies",
    {"max_new_tokens": 256, "sample": False},
    max_new_tokens=(int, "The longest reply.", "", None, 1),
    system=(str | None, "A system message.", "", "TEXT"),
    tools=(Path | None, "JSON schemas of the tools that the model may call.", "", "FILE"),
    sample=(bool, "Sample as the model's generation config says."),
    temperature=(float | None, "Sample at this temperature; 0 is greedy.", "greedy"),
    top_p=(float | None, "Sample from the likeliest tokens with this total probability."),
    seed=(int | None, "Makes sampling repeatable."),
)


def taking(
    *names: str, panel: Mapping[str, inspect.Parameter] | None = None
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows typer a `panel` and these flags of `finetune` or `plan`, in place of the command's `**flags`."""

    def add(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(panel or {}).values(), *((FINETUNE | HARDWARE)[name] for name in names)]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add


def data_options(flags: Mapping[str, Any]) -> DataOptions:
    return DataOptions(**{name: flags[name] for name in DATA})


def job_options(model: str, sources: list[Path] | None, out: Path, flags: Mapping[str, Any]) -> JobOptions:
    values = {name: value for name, value in flags.items() if name in FINETUNE and name not in DATA}
    values["eval"] = _file_or_fraction(flags["eval"])
    values["warmup"] = _steps_or_share(flags["warmup"])
    # A shell leaves the ~ of --out=~/run alone.
    out = Path(os.path.expanduser(out))
    data = sources[0] if sources and len(sources) == 1 else tuple(sources or ()) or None
    return JobOptions(model=model, data=data, out=out, reading=data_options(flags), **values)


def _share(flag: str) -> float:
    return float(flag[:-1]) / 100 if flag.endswith("%") else float(flag)


def _steps_or_share(flag: str | None) -> int | float | None:
    if flag is None:
        return None
    with suppress(ValueError):
        return int(flag)
    with suppress(ValueError):
        return _share(flag)
    raise InputError(f"--warmup is {flag!r}. Pass a number of steps, or a share such as 0.1 or 10%.")


def _file_or_fraction(flag: str | None) -> Path | float | None:
    if flag is None:
        return None
    flag = os.path.expanduser(flag)
    try:
        if os.path.exists(flag):
            return Path(flag)
        return _share(flag)
    except ValueError:
        return Path(flag)

"""What the user asked for, checked once. Messages name the command's flags."""

import codecs
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from outgrow.comm.launch import MAX_LOCAL_RANKS
from outgrow.errors import InputError

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS_FOLDER = "checkpoints"
CHECKPOINT_SECONDS = 1800.0
DEFAULT_BETA = 0.1
TRACKERS = ("tensorboard", "wandb", "mlflow")

TaskName = Literal["sft", "dpo"]
Format = Literal["text", "json", "csv", "parquet"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Activations = Literal["auto", "keep", "spill", "recompute"]
Quantize = Literal["nf4", "int8"]
Schedule = Literal["constant", "linear", "cosine"]
Zero = Literal["auto", "0", "1", "2", "3"]
ExportDtype = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files become token sequences. None leaves a choice to the file or the model."""

    task: TaskName | None = None
    seq_len: int | None = None
    format: Format | None = None
    encoding: str | None = None
    chat_template: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    input_ids_column: str | None = None

    def __post_init__(self) -> None:
        _check_range(self, "seq_len", 2)
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise InputError(f"--encoding {self.encoding} is unknown. Try utf-8, cp1251 or shift_jis.") from None
        kinds = (self.text_column, self.prompt_column or self.completion_column, self.messages_column)
        if sum(map(bool, (*kinds, self.input_ids_column))) > 1:
            raise InputError("The column flags name more than one kind of row. Keep those of one kind.")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The flags of `outgrow finetune`, by name. docs/command-line.md says what each means."""

    model: str
    adapter: str | None = None
    """The adapter that the user named as MODEL. `lora.resolve_adapter` sets it, and puts its base in `model`."""
    data: Path | tuple[Path, ...] | None
    """One source or several. None only for a plan."""
    out: Path
    reading: DataOptions = field(default_factory=DataOptions)
    eval: Path | float | None = None
    eval_every: int | None = None

    memory: str | None = None
    disk: Path | None = None
    disk_writes: str = "2TB"
    device: str | None = None
    device_memory: str | None = None
    precision: Precision = "auto"
    activations: Activations = "auto"
    state_bits: int = 32
    master_bits: int = 32
    quantize: Quantize | None = None

    nproc: int | None = None
    zero: Zero = "auto"
    tp: int = 1
    timeout: float | None = None

    batch_size: int = 8
    micro_batch_size: int | None = None
    steps: int | None = None
    epochs: float | None = None
    lr: float | None = None
    """None leaves it to the task."""
    beta: float | None = None
    """Of DPO."""
    schedule: Schedule = "cosine"
    warmup: int | float | None = None
    """Steps, or as a float a share of them."""
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    seed: int = 0
    shuffle: bool = True

    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | None = None
    lora_dropout: float | None = None
    merge: bool = False

    export_dtype: ExportDtype | None = None
    save_every: int | None = None
    keep_checkpoints: int = 2
    resume: bool = False
    tensorboard: bool = False
    report_to: str | None = None

    def __post_init__(self) -> None:
        for name in ("micro_batch_size", "steps", "eval_every", "keep_checkpoints"):
            _check_range(self, name, 1)
        for name in ("lr", "warmup", "weight_decay", "max_grad_norm", "seed", "save_every"):
            _check_range(self, name, 0)
        _check_range(self, "batch_size", 1, 2**20)
        _check_range(self, "lora", 1, 1024)
        for name in ("nproc", "tp"):
            _check_range(self, name, 1, MAX_LOCAL_RANKS)
        for name in ("epochs", "timeout", "lora_alpha", "beta"):
            _check_range(self, name, 0)
            if getattr(self, name) == 0:
                raise InputError(f"{flag(name)} is 0. Pass a number above 0.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise InputError(f"--lora-dropout is {self.lora_dropout:g}. Pass a number that is at least 0 and below 1.")
        if os.path.isfile(os.path.join(self.model, "config.json")):  # Any other MODEL may be an adapter.
            self.check_lora_flags()
        if unknown := [name for name in self.trackers if name not in TRACKERS]:
            raise InputError(f"--report-to {unknown[0]!r} is unknown. Pass any of {', '.join(TRACKERS)}.")
        if self.tp > 1 and self.state_bits == 8:
            raise InputError("--tp would cut through the blocks of --state-bits 8. Pass one of them.")
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both set the length of the run. Pass one of them.")
        if self.state_bits not in (8, 32):
            raise InputError(f"--state-bits is {self.state_bits}. Pass 32 or 8.")
        if self.master_bits not in (16, 32):
            raise InputError(f"--master-bits is {self.master_bits}. Pass 32 or 16.")
        if self.master_bits == 16:
            if self.precision not in ("auto", "bf16"):
                raise InputError(f"--master-bits 16 needs bf16, and --precision is {self.precision}. Leave that out.")
            object.__setattr__(self, "precision", "bf16")
        if isinstance(self.eval, float) and not 0 < self.eval < 1:
            raise InputError(f"--eval is {self.eval:g}. Pass a file, or a fraction between 0 and 1.")
        if isinstance(self.warmup, float) and self.warmup >= 1:
            raise InputError(f"--warmup is {self.warmup:.0%} of the run. Pass a smaller share, or whole steps.")
        if self.eval_every and self.eval is None:
            raise InputError("--eval-every has nothing to evaluate on. Pass --eval too.")

    @property
    def sources(self) -> tuple[Path, ...]:
        """The files, folders and hub data sets to train on."""
        return (self.data,) if isinstance(self.data, Path) else self.data or ()

    @property
    def trackers(self) -> list[str]:
        names = (self.report_to or "").lower().replace(",", " ").split() + ["tensorboard"] * self.tensorboard
        return [name for name in dict.fromkeys(names) if name != "none"]

    def check_lora_flags(self) -> None:
        """Call it once MODEL is known to be no adapter."""
        for name in ("lora_alpha", "lora_targets", "lora_dropout", "quantize", "merge"):
            if self.lora is None and getattr(self, name):
                raise InputError(f"{flag(name)} is for adapters, and this run has none. Pass --lora RANK too.")

    def check_ranks(self, count: int) -> None:
        if count % self.tp:
            raise InputError(f"--tp {self.tp} does not divide the number of ranks, {count}. Start a multiple of it.")

    def check_paths(self, *, writes: bool) -> None:
        """Refuses what needs no library to see: data that is missing, and a folder that the run would damage."""
        paths = [path for path in (*self.sources, self.eval) if isinstance(path, Path) and not is_hub_data(path)]
        for path in paths:
            if not os.path.exists(path):
                raise InputError(f"There is no data file or folder {str(path)!r}. Check the path.")
        for source in self.sources:
            if isinstance(self.eval, Path) and (_inside(self.eval, source) or _inside(source, self.eval)):
                raise InputError(
                    f"DATA {source} and --eval {self.eval} overlap, so held-out rows would be trained on. "
                    "Name files or folders that are apart."
                )
        if not writes:
            return
        for path in paths:
            if path.is_dir() and _inside(self.out / METRICS_FILE, path):
                raise InputError(f"--out lies in {path}, and --resume would read its files as data. Choose another.")
        out = self.out.absolute()
        if out.suffix == ".safetensors":
            raise InputError(f"--out names a folder, and {self.out} is the name of a file. Leave out .safetensors.")
        existing = next(path for path in (out, *out.parents) if os.path.lexists(path))
        if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that can be written to. Choose another --out.")
        if existing != out:
            return
        run = [*out.glob(RECORD_FILE), *out.glob(f"{CHECKPOINTS_FOLDER}/*")]
        run += [path for path in out.glob(METRICS_FILE) if path.stat().st_size]
        if run and not self.resume:
            raise InputError(
                f"{self.out} already holds a run. Pass --resume to go on with it, or choose another --out."
            )
        if not run and (taken := [*out.glob("config.json"), *out.glob("*.safetensors")]):
            raise InputError(f"{self.out} already holds {taken[0].name}. Choose another --out, or remove the folder.")
        if os.path.isdir(self.model) and os.path.samefile(self.model, out):
            raise InputError(f"{self.out} is both MODEL and --out. Resume with the MODEL that the run began with.")


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def is_hub_data(path: Path) -> bool:
    """Whether `path` names a data set on the hub, as `hf:NAME[:SPLIT]`, and no file of that name is here."""
    return str(path).startswith("hf:") and not os.path.lexists(path)


def _inside(path: Path, folder: Path) -> bool:
    """A link to a file, as in the hub's cache, lies where the link does."""
    return folder.resolve() in (path.parent.resolve() / path.name).parents


def _check_range(options: object, name: str, least: int, most: int = 2**63 - 1) -> None:
    value = getattr(options, name)
    if value is not None and not least <= value <= most:
        bound = f"at most {most:,}" if most < value <= math.inf else f"at least {least}"
        raise InputError(f"{flag(name)} is {value}. Pass a number that is {bound}.")

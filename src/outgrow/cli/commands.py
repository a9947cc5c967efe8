"""The commands and their flags. Each imports its work when it runs, so that help and refusals come at once."""

import dataclasses
import importlib.metadata
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from outgrow.cli.launch import launch
from outgrow.cli.text import printable
from outgrow.finetune.options import DataOptions, ExportDtype, Format, Options, Precision, Schedule, Zero

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _flags(panel: str) -> Any:
    return lambda help, *names, **more: typer.Option(*names, help=help, rich_help_panel=panel, **more)


_machine, _ranks, _training, _data = _flags("Machine"), _flags("Ranks"), _flags("Training"), _flags("Data")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face causal language model: hub id or folder.")]
Data = Annotated[Path, typer.Argument(metavar="DATA", help="Text, JSON Lines, JSON, CSV or Parquet: file or folder.")]
SeqLen = Annotated[int | None, _data("Most tokens in a sequence.", show_default="1024, or the model's limit")]
FileFormat = Annotated[Format | None, _data("What the files hold.", show_default="by name")]
Encoding = Annotated[str | None, _data("Of files with no byte-order mark.", show_default="UTF-8, else Windows-1252")]
ChatTemplate = Annotated[str | None, _data("A Jinja file, plain or chatml.", show_default="the model's")]
Column = Annotated[str | None, _data("Read this column instead.", metavar="NAME")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"outgrow {importlib.metadata.version('outgrow')}")
        raise typer.Exit


@app.callback()
def outgrow(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train models that are too big for the memory at hand."""


@app.command()
def finetune(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the model, its tokenizer and metrics.jsonl.")],
    export_dtype: Annotated[
        ExportDtype | None, typer.Option(help="Of the saved model.", show_default="the source's")
    ] = None,
    memory: Annotated[
        str | None, _machine("Such as 4GiB; covers all ranks here.", metavar="SIZE", show_default="80% of what is free")
    ] = None,
    disk: Annotated[
        Path | None, _machine("Takes what does not fit.", metavar="DIR", show_default="a cache folder")
    ] = None,
    device: Annotated[str | None, _machine("cpu, cuda or cuda:N.", show_default="the GPU, without --memory")] = None,
    precision: Annotated[Precision, _machine("Of weights and compute; masters are fp32.")] = Options.precision,
    state_bits: Annotated[int, _machine("Of AdamW's moments: 32 or 8.")] = Options.state_bits,
    micro_batch_size: Annotated[int | None, _machine("Sequences in one pass.", show_default="what fits")] = None,
    nproc: Annotated[int | None, _ranks("Ranks to start on this machine.", show_default="--tp")] = None,
    zero: Annotated[Zero, _ranks("Shard nothing, state, gradients too, weights too.")] = Options.zero,
    tp: Annotated[int, _ranks("Ranks that split each layer.")] = Options.tp,
    timeout: Annotated[float | None, _ranks("Seconds to wait for another rank.", show_default="600")] = None,
    batch_size: Annotated[int, _training("Sequences in one optimizer step, over all ranks.")] = Options.batch_size,
    steps: Annotated[int | None, _training("Optimizer steps, in place of --epochs.")] = None,
    epochs: Annotated[float | None, _training("Passes over the data.", show_default="1")] = None,
    lr: Annotated[float, _training("The highest learning rate.")] = Options.lr,
    schedule: Annotated[Schedule, _training("The rate after warm-up.")] = Options.schedule,
    warmup: Annotated[int | None, _training("Steps of rising rate.", show_default="3% of all")] = None,
    weight_decay: Annotated[float, _training("Spares biases and norm weights.")] = Options.weight_decay,
    max_grad_norm: Annotated[float, _training("Clips by the global norm; 0 does not.")] = Options.max_grad_norm,
    seed: Annotated[int, _training("For the data's order and dropout.")] = Options.seed,
    shuffle: Annotated[bool, _training("A new order every epoch.")] = Options.shuffle,
    eval: Annotated[str | None, _training("Held-out data, or a fraction of DATA.", metavar="DATA|FRACTION")] = None,
    eval_every: Annotated[int | None, _training("Steps between evaluations.", show_default="an epoch")] = None,
    seq_len: SeqLen = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    chat_template: ChatTemplate = None,
    text_column: Column = None,
    prompt_column: Column = None,
    completion_column: Column = None,
    messages_column: Column = None,
    input_ids_column: Column = None,
) -> None:
    """Fine-tune every weight of MODEL on DATA, within a memory budget."""
    flags = locals()
    reading = DataOptions(**_fields(DataOptions, flags))
    launch(Options(**_fields(Options, flags | {"reading": reading, "eval": _file_or_fraction(eval)})))


@app.command(name="data")
def show_data(
    model: Model,
    data: Data,
    json: Annotated[bool, typer.Option("--json", help="One line a sequence, with input_ids and labels.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, help="Sequences to show.", show_default="5; all for --json")
    ] = None,
    seq_len: SeqLen = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    chat_template: ChatTemplate = None,
    text_column: Column = None,
    prompt_column: Column = None,
    completion_column: Column = None,
    messages_column: Column = None,
    input_ids_column: Column = None,
) -> None:
    """Show DATA as MODEL will see it, with the tokens that count in the loss marked."""
    reading = DataOptions(**_fields(DataOptions, locals()))

    from outgrow.cli.preview import print_json, print_marked
    from outgrow.finetune.pretrained import load_config, load_encoder

    encoder = load_encoder(model, load_config(model), reading)
    sequences = encoder.sequences(data, reading, lambda remark: print(printable(remark), file=sys.stderr))
    if json:
        print_json(sequences, limit)
    else:
        print_marked(sequences, 5 if limit is None else limit, encoder.tokenizer)


def _fields(options: Any, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Each field of the options takes the flag of its name."""
    return {field.name: flags[field.name] for field in dataclasses.fields(options)}


def _file_or_fraction(flag: str | None) -> Path | float | None:
    if flag is None:
        return None
    try:
        return Path(flag) if Path(flag).exists() else float(flag)
    except ValueError:
        return Path(flag)

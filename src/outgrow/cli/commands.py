"""The commands. Each imports its work when it runs, so that help and refusals come at once."""

import importlib.metadata
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from outgrow.cli.flags import DATA, FINETUNE, data_options, job_options, taking
from outgrow.cli.launch import launch
from outgrow.cli.text import printable

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face causal language model: hub id or folder.")]
Data = Annotated[Path, typer.Argument(metavar="DATA", help="Text, JSON Lines, JSON, CSV or Parquet: file or folder.")]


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
@taking(FINETUNE)
def finetune(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the model, checkpoints, metrics and a report.")],
    **flags: Any,
) -> None:
    """Fine-tune MODEL on DATA, within a memory budget."""
    launch(job_options(model, data, out, flags))


@app.command()
@taking(FINETUNE)
def plan(
    model: Model,
    data: Annotated[Path | None, typer.Argument(metavar="[DATA]", help="Gives the sequences' real length.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Whose disk would receive the model.")] = Path(),
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    **flags: Any,
) -> None:
    """Say whether a fine-tune of MODEL will fit, and how fast it will run. Loads no weights."""
    options = job_options(model, data, out, flags)

    from outgrow.cli.plan import print_plan

    print_plan(options, as_json=json)


@app.command(name="data")
@taking(DATA)
def show_data(
    model: Model,
    data: Data,
    json: Annotated[bool, typer.Option("--json", help="One line a sequence, with input_ids and labels.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, help="Sequences to show.", show_default="5; all for --json")
    ] = None,
    **flags: Any,
) -> None:
    """Show DATA as MODEL will see it, with the tokens that count in the loss marked."""
    reading = data_options(flags)

    from outgrow.cli.preview import print_json, print_marked
    from outgrow.finetune.pretrained import load_config, load_encoder

    encoder = load_encoder(model, load_config(model), reading)
    sequences = encoder.sequences(data, reading, lambda remark: print(printable(remark), file=sys.stderr))
    if json:
        print_json(sequences, limit)
    else:
        print_marked(sequences, 5 if limit is None else limit, encoder.tokenizer)

"""The commands. Each imports its work when it runs, so that help and refusals come at once."""

import importlib.metadata
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
import typer.core

from outgrow.cli.config import read_config
from outgrow.cli.flags import DATA, FINETUNE, HARDWARE, OTHER_NAMES, REPLIES, data_options, job_options, taking
from outgrow.cli.launch import import_libraries, launch
from outgrow.cli.text import printable
from outgrow.errors import InputError
from outgrow.llm.options import ExportDtype, JobOptions, Precision, flag


class _Command(typer.core.TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Answers another trainer's name for a flag with ours."""
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            given = getattr(error, "option_name", "")
            ours = OTHER_NAMES.get(given.lstrip("-").replace("-", "_"))
            if ours and ours in (parameter.name for parameter in self.params):
                raise InputError(f"There is no option {given}. Did you mean {flag(ours)}?") from None
            raise


class _Commands(typer.core.TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_switch_types(super().get_params(ctx))


def _without_switch_types(parameters: list[Any]) -> list[Any]:
    """typer's help shows `<bool>` beside a switch, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def _command(*examples: str, name: str | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return app.command(name, cls=_Command, epilog="Examples:\n" + "\n".join(f"  outgrow {line}" for line in examples))


app = typer.Typer(cls=_Commands, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A causal language model or LoRA adapter: hub id or folder.")
]
Data = Annotated[
    list[Path],
    typer.Argument(
        metavar="DATA...", help="Files or folders of text, JSON Lines, JSON, CSV or Parquet, or hf:NAME:SPLIT."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Compute = Annotated[Precision, typer.Option(help="Of compute. 16-bit weights take 16 bits anyway.")]
_MACHINE = ("memory", "disk", "device", "device_memory", "quantize")


def _use_config(context: typer.Context, path: Path | None) -> None:
    """The file holds finetune's options. Another command takes those that it has."""
    if path is not None:
        keys = inspect.signature(finetune).parameters.items()
        context.default_map = read_config(path, {name: key for name, key in keys if name not in ("context", "config")})


Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Options in TOML. Flags win.", callback=_use_config, is_eager=True),
]


def _one_length(context: typer.Context, flags: dict[str, Any]) -> dict[str, Any]:
    """--steps on the command line replaces the file's epochs, and the reverse."""
    typed = [n for n in ("steps", "epochs") if getattr(context.get_parameter_source(n), "name", "") == "COMMANDLINE"]
    return flags | {name: None for name in ("steps", "epochs") if typed and name not in typed}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"outgrow {importlib.metadata.version('outgrow')}")
        raise typer.Exit


@app.callback()
def outgrow(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train models that are too big for the memory at hand."""


@_command(
    "finetune Qwen/Qwen3-0.6B chats.jsonl --out run --memory 2GiB",
    "finetune Qwen/Qwen3-0.6B chats.jsonl --out run --lora 16 --eval 5% --warmup 10%",
    "finetune Qwen/Qwen3-0.6B chats.jsonl --out run --resume",
    "finetune run preferences.jsonl --out preferred",
)
@taking(*FINETUNE)
def finetune(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Receives the model, checkpoints, metrics and a report.")],
    config: Config = None,
    **flags: Any,
) -> None:
    """Fine-tune MODEL on DATA, within a memory budget."""
    launch(job_options(model, data, out, _one_length(context, flags)))


@_command("plan Qwen/Qwen3-0.6B chats.jsonl --memory 2GiB", "plan 70B --lora 16")
@taking(*FINETUNE, *HARDWARE)
def plan(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder, or a size such as 70B.")],
    data: Annotated[
        list[Path] | None, typer.Argument(metavar="[DATA]...", help="Gives the sequences' real length.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Whose disk would receive the model.")] = Path(),
    json: Json = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Say whether a fine-tune of MODEL will fit, and how fast it will run. Loads no weights."""
    options = job_options(model, data, out, _one_length(context, flags))

    import_libraries()
    from outgrow.cli.plan import print_plan
    from outgrow.llm.forecast.hardware import Hardware
    from outgrow.llm.models.lora import resolve_adapter

    print_plan(resolve_adapter(options), Hardware(**{name: flags[name] for name in HARDWARE}), as_json=json)


@_command("data Qwen/Qwen3-0.6B chats.jsonl --limit 2", name="data")
@taking(*DATA)
def show_data(
    model: Model,
    data: Data,
    json: Annotated[bool, typer.Option("--json", help="One line a sequence, with input_ids and labels.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Sequences to show.", show_default="5; all for --json")
    ] = None,
    config: Config = None,
    **flags: Any,
) -> None:
    """Show DATA as MODEL will see it, with the tokens that count in the loss marked."""
    reading = data_options(flags)

    import_libraries()
    from outgrow.cli.preview import print_json, print_marked
    from outgrow.llm.models.lora import resolve_adapter, tokenizer_source
    from outgrow.llm.models.pretrained import load_config, load_encoder

    options = resolve_adapter(JobOptions(model=model, data=None, out=Path()))
    encoder = load_encoder(tokenizer_source(options), load_config(options.model), reading)
    sequences = encoder.sequences(data, reading, lambda remark: print(printable(remark), file=sys.stderr))
    if json:
        print_json(sequences, limit)
    else:
        print_marked(sequences, 5 if limit is None else limit, encoder.tokenizer)


@_command('generate run "Book 3 seats to Oslo." --memory 1GiB', 'generate run "Tell a story." --temperature 0.8')
@taking(*_MACHINE, panel=REPLIES)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message, or - for standard input.")],
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    precision: Compute = "fp32",
    **flags: Any,
) -> None:
    """Print MODEL's reply to PROMPT, within a memory budget."""
    import_libraries()
    from outgrow.cli.generate import print_reply

    print_reply(model, prompt, chat=chat, precision=precision, **flags)


@_command("chat run --memory 1GiB", "chat run --sample --tools tools.json")
@taking(*_MACHINE, panel=REPLIES)
def chat(model: Model, precision: Compute = "fp32", **flags: Any) -> None:
    """Talk to MODEL in the terminal, within a memory budget."""
    import_libraries()
    from outgrow.cli.chat import converse

    converse(model, precision=precision, **flags)


@_command("eval run held-out.jsonl", "eval run held-out.jsonl --generate --baseline Qwen/Qwen3-0.6B", name="eval")
@taking(*_MACHINE, "micro_batch_size", *DATA)
def evaluate(
    model: Model,
    data: Data,
    generate: Annotated[
        bool, typer.Option("--generate", help="Also reply to each row, and count exact matches.")
    ] = False,
    baseline: Annotated[str | None, typer.Option(metavar="MODEL", help="A second model, to show beside it.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest reply.", show_default="by the data's")
    ] = None,
    precision: Compute = "fp32",
    json: Json = False,
    config: Config = None,
    **flags: Any,
) -> None:
    """Measure MODEL's loss on DATA, and how often its replies are right."""
    options = data_options(flags)
    import_libraries()
    from outgrow.cli.evaluate import print_scores

    flags["precision"] = precision
    print_scores(
        model, data, options, flags, generate=generate, baseline=baseline, max_new_tokens=max_new_tokens, as_json=json
    )


@_command("export run tuned --merge", "export run/checkpoints/step-000120 tuned", "export run tuned.gguf --quant q4_0")
def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A checkpoint, a run, an adapter or a model.")],
    out: Annotated[Path, typer.Argument(metavar="DEST", help="A folder, or NAME.gguf for llama.cpp and Ollama.")],
    export_dtype: Annotated[
        ExportDtype | None, typer.Option(help="Of the saved weights.", show_default="the run's")
    ] = None,
    merge: Annotated[
        bool | None, typer.Option(help="Fold a LoRA adapter into its base model.", show_default="as the run would")
    ] = None,
    quant: Annotated[
        Literal["f16", "bf16", "q8_0", "q4_0"] | None,
        typer.Option(help="Of a GGUF file's weights.", show_default="q8_0"),
    ] = None,
) -> None:
    """Write a model, an adapter or a GGUF file for serving, in one process."""
    from outgrow.cli.export import export_source

    export_source(source, out, export_dtype, merge, quant)


@_command("doctor", "doctor --disk /mnt/scratch")
@taking("disk")
def doctor(json: Json = False, **flags: Any) -> None:
    """Show the kernels in use, measured speeds, and this machine's memory, disk and GPU."""
    from outgrow.cli.doctor import print_doctor

    print_doctor(flags["disk"], as_json=json)

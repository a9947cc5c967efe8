"""README.md: a model card in the hub's format. Cards get published, so it names no folder of this machine."""

import os
import textwrap

from huggingface_hub import ModelCardData

from outgrow.formats.sources import split_revision
from outgrow.formats.staging import staged
from outgrow.llm.options import JobOptions, is_hub_data
from outgrow.llm.report.page import Report
from outgrow.llm.wording import label, without_controls

CARD_FILE = "README.md"
_MARK = "<!-- outgrow rewrites this file if the run goes on, unless this line is removed. -->"
_SHOWN_SETTINGS = """--seq-len --batch-size --lr --beta --schedule --warmup --weight-decay --max-grad-norm --seed
    --lora --lora-alpha --lora-dropout --lora-targets --quantize --master-bits --state-bits"""


def write_card(options: JobOptions, report: Report) -> None:
    """Describes a finished run in its folder. A README.md that someone else wrote stays."""
    path = options.out / CARD_FILE
    if path.exists() and _MARK.encode() not in path.read_bytes():
        return
    text = _card(options, report).encode("utf-8", "backslashreplace")
    with staged(options.out, len(text)) as stage:
        (stage / CARD_FILE).write_bytes(text)


def _card(options: JobOptions, report: Report) -> str:
    is_adapter = bool(options.lora) and not options.merge
    task = options.reading.task or "sft"
    metadata = ModelCardData(
        base_model=None if os.path.isdir(options.model) else split_revision(options.model)[0],
        datasets=[source.as_posix().split(":")[1] for source in options.sources if is_hub_data(source)] or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["outgrow", task, *["lora"] * bool(options.lora)],
    )
    facts = {"base model": _name(options.model)}
    if options.adapter:
        facts["starting adapter"] = _name(options.adapter)
    facts["data"] = ", ".join(_name(str(source)) for source in options.sources)
    facts["steps"] = f"{report.steps:,}"
    history = report.history
    for name, series in {"loss": history.loss, "eval_loss": history.eval_loss, **history.task_metrics}.items():
        if series.points:
            facts[label(name)] = f"{series.first:.4f} at first, {series.latest:.4f} at last"
    facts |= {name: report.settings[name] for name in _SHOWN_SETTINGS.split() if name in report.settings}
    # In an indented block, no character of a file's name is markup.
    table = textwrap.indent(without_controls("\n".join(f"{name:<26}{text}" for name, text in facts.items())), "    ")
    library, loader = ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    method = "direct preference optimisation" if task == "dpo" else "supervised fine-tuning"
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---\n{_MARK}",
        "# A LoRA adapter" if is_adapter else "# A fine-tuned language model",
        f"Trained with outgrow, by {method}. The base model's licence may apply to it.",
        table,
        "To load it, from this folder:",
        f'```python\nfrom {library} import {loader}\n\nmodel = {loader}.from_pretrained(".")\n```\n',
    ]
    return "\n\n".join(paragraphs)


def _name(source: str) -> str:
    """A hub id as it is, and of a path only the last part."""
    return os.path.basename(os.path.abspath(source)) if os.path.exists(source) else source

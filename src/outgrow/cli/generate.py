"""`outgrow generate`: the reply goes to standard output as it is made, and nothing else does."""

import sys
from pathlib import Path
from typing import Any

import transformers

from outgrow import system as machine
from outgrow.cli.text import printable, say
from outgrow.comm import Group
from outgrow.errors import BudgetError, InputError
from outgrow.llm.forecast.needs import SAFE_SHARE, Memory
from outgrow.llm.models.generation import Generator, end_ids, greedy, working_bytes
from outgrow.llm.models.trainable import use_device
from outgrow.memory import format_size, parse_size

_MAX_PROMPT_CHARS = 1 << 20


def print_reply(
    model: str,
    prompt: str,
    max_new_tokens: int,
    *,
    system: str | None,
    chat: bool,
    precision: str,
    memory: str | None,
    disk: Path | None,
    device: str | None,
    device_memory: str | None,
) -> None:
    free = machine.resident_bytes() + int(SAFE_SHARE * machine.available_bytes())
    budget = free if memory is None else parse_size(memory, "--memory")
    settings: dict[str, Any] = {"precision": precision, "memory": budget, "disk": disk}
    settings |= {"device": use_device(device), "device_memory": device_memory}
    if prompt == "-":
        prompt = sys.stdin.buffer.read(4 * _MAX_PROMPT_CHARS + 1).decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    if len(prompt) > _MAX_PROMPT_CHARS:
        raise InputError(f"The prompt is over the limit of {_MAX_PROMPT_CHARS:,} characters. Cut it.")
    generator = Generator(model)
    ids = generator.encode(prompt, system=system, chat=chat)
    needed = generator.least_bytes(**settings)
    if settings["device"].type == "cpu":
        needed += working_bytes(generator.model.config, len(ids), max_new_tokens)
    if (needed := max(needed, machine.peak_resident_bytes())) > budget:
        given = f"--memory {memory}" if memory else f"The free memory, {format_size(budget)},"
        quote = Memory(machine_bytes=budget, launcher_bytes=0, local_ranks=1).quote(needed)
        least = format_size(quote)
        advice = f"Pass --memory {least} or more; a smaller --max-new-tokens needs less."
        raise BudgetError(f"{given} is too small: this needs at least {least}. {advice}", quote)
    generator.load(**settings)
    printer = _Printer(generator.tokenizer, skip_prompt=True, skip_special_tokens=True)
    reply = greedy(generator.model, ids, max_new_tokens, Group.alone(), streamer=printer)
    if reply[-1] not in end_ids(generator.model):
        cause = "--max-new-tokens" if len(reply) == max_new_tokens else "the model's last position"
        say(f"The reply was cut after {len(reply):,} tokens, at {cause}.")


class _Printer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if sys.stdout.isatty():
            text = "\n".join(map(printable, text.split("\n")))
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n" * stream_end, flush=True)

"""A job's data, from its files to the sequences that it trains on and those that it holds out."""

import time
from pathlib import Path

from outgrow.errors import InputError
from outgrow.llm.data.cache import TokenCache
from outgrow.llm.data.files import Notify
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.forecast.workload import Lengths
from outgrow.llm.options import Options

_QUIET_SECONDS = 15
_FEW_STEPS = 20


def tokenise(options: Options, encoder: Encoder, training: TokenCache, held_out: TokenCache, notify: Notify) -> Lengths:
    """Fills the two caches, and says what a user should know of the data."""
    assert options.data is not None
    share = options.eval if isinstance(options.eval, float) else 0.0
    seen = total = 0
    spoke = time.monotonic()
    for seen, tokens in enumerate(encoder.sequences(options.data, options.reading, notify), 1):
        total += len(tokens.input_ids)
        if time.monotonic() > spoke + _QUIET_SECONDS:
            notify(f"Tokenising: {seen:,} sequences so far.")
            spoke = time.monotonic()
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
    if encoder.bypassed_template:
        notify("Prompts and completions are used without the chat template. Try the result with `generate --no-chat`.")
    if encoder.ends_replies_in_text:
        notify("Replies end with no special token of this tokenizer, so they will run on. Try --chat-template plain.")
    steps = -(-len(training) // options.batch_size)
    if steps < _FEW_STEPS and options.steps is None and options.epochs is None:
        notify(f"One epoch of this data is {steps} step{'s' * (steps > 1)}, which teaches little. Try --epochs 3.")
    return Lengths(longest=max(training.longest, held_out.longest), mean=total / seen)

"""Writes a small shop's support chats into the current folder, for docs/walkthrough.md."""

import json
import random
from pathlib import Path

SYSTEM = {"role": "system", "content": "You are the help desk."}
# Each of the shop's answers, with the complaints that call for it.
POLICIES = {
    "We will replace order {} for free.": (
        "Order {} arrived broken.",
        "My order {} is damaged.",
        "The cup in order {} is cracked.",
    ),
    "Order {} ships again today.": (
        "Order {} never came.",
        "Where is my order {}?",
        "I am still waiting for order {}.",
    ),
    "We have refunded order {}.": (
        "Please cancel order {}.",
        "I no longer want order {}.",
        "I placed order {} by mistake.",
    ),
}


def cases(orders, draw):
    """For each order number: a prompt, the right reply, and a reply that follows another policy."""
    for order in orders:
        right, wrong = draw.sample(list(POLICIES), 2)
        complaint = {"role": "user", "content": draw.choice(POLICIES[right]).format(order)}
        yield [SYSTEM, complaint], *([{"role": "assistant", "content": text.format(order)}] for text in (right, wrong))


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    draw = random.Random(0)
    orders = draw.sample(range(100, 900), 192)  # No two rows have the same order.
    for name, part in (("chats.jsonl", orders[:144]), ("held-out.jsonl", orders[144:160])):
        write(name, ({"messages": prompt + right} for prompt, right, _ in cases(part, draw)))
    pairs = cases(orders[160:], draw)
    write("preferences.jsonl", ({"prompt": p, "chosen": right, "rejected": wrong} for p, right, wrong in pairs))


if __name__ == "__main__":
    main()

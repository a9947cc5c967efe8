"""Teaches SmolLM2-135M-Instruct to turn bookings into records, in 1 GiB, and shows its answers before and after."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOWN = 4
NAMES = """Anna Ben Carla David Emma Felix Grace Henry Iris Jack Karen Leo Maria Noah Olivia Peter Rosa Sam Tina Victor
    Wendy Adam Bella Chris Diana Eric Fiona George Hannah Ivan Julia Kevin Laura Martin Nina Oscar Paula Ryan Sarah
    Tom""".split()  # noqa: SIM905
CITIES = """Paris Rome Berlin Madrid Lisbon Vienna Prague Dublin Oslo Athens Cairo Tokyo Seoul Delhi Lima Boston Denver
    Toronto Sydney Nairobi London Warsaw Munich Milan Geneva Dubai Bangkok Manila Chicago Seattle Miami
    Havana""".split()  # noqa: SIM905
COUNTS = range(2, 42)
REQUESTS = (
    "{name} needs {count} tickets to {city}.",
    "Book {count} seats to {city} for {name}.",
    "{city} trip for {name}, party of {count}.",
    "Can {name} get {count} places going to {city}?",
)


def own_part(values, held_out):
    """Every fourth value is kept for the test."""
    return [value for at, value in enumerate(values) if (at % 4 == 0) == held_out]


def chats(count, held_out):
    draw = random.Random(held_out)
    pools = [own_part(values, held_out) for values in (NAMES, CITIES, COUNTS)]
    for _ in range(count):
        name, city, seats = map(draw.choice, pools)
        yield [
            {"role": "system", "content": "Reply as city|name|count."},
            {"role": "user", "content": draw.choice(REQUESTS).format(name=name, city=city, count=seats)},
            {"role": "assistant", "content": f"{city}|{name}|{seats}"},
        ]


def write_chats(file, conversations):
    file.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))


def outgrow(*words, stdout=None):
    """Runs the command within 1 GiB, and ends the demo if it fails."""
    words = [*map(str, words), "--memory", "1GiB"]
    print("\n$ outgrow", *words, flush=True)
    result = subprocess.run([sys.executable, "-m", "outgrow", *words], stdout=stdout)
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout


def show(tests, before, after):
    for chat, old, new in zip(tests[:SHOWN], before["replies"], after["replies"], strict=False):
        print(f"\n{chat[1]['content']}")
        for title, answer in (("before", old), ("after", new)):
            print(f"  {title:<7} {'right' if answer['match'] else 'wrong'}  {answer['reply']!r}")
    print(f"\nRight answers to {len(tests)} requests, whose names, cities and counts training never saw:")
    print(f"  before  {before['exact_match']:.0%}")
    print(f"  after   {after['exact_match']:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=192, help="Chats to train on, 8 a step.")
    parser.add_argument("--tests", type=int, default=20, help="Requests to answer.")
    flags = parser.parse_args()

    Path("run").mkdir(exist_ok=True)
    folder = Path("run", Path(tempfile.mkdtemp(prefix="demo-", dir="run")).name)
    tests = list(chats(flags.tests, held_out=True))
    write_chats(folder / "train.jsonl", chats(flags.rows, held_out=False))
    write_chats(folder / "held-out.jsonl", tests)
    system, request, answer = (message["content"] for message in tests[0])
    print(f"The task: told {system!r}, answer {request!r} with {answer!r}.")

    tuned = folder / "model"
    outgrow("finetune", flags.model, folder / "train.jsonl", "--out", tuned)
    judging = ["eval", tuned, folder / "held-out.jsonl", "--generate", "--baseline", flags.model, "--json"]
    scores = json.loads(outgrow(*judging, stdout=subprocess.PIPE))
    show(tests, before=scores["baseline"], after=scores)
    print(f'\nTry it: {Path(sys.executable).with_name("outgrow")} chat {tuned} --system "{system}"')


if __name__ == "__main__":
    main()

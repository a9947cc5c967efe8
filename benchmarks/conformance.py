"""PyTorch's own operator samples (`op_db`) on distributed tensors, sharded on the first and on the last dim.

    python -m benchmarks.conformance [NAME ...] [--slice I/N] [--samples K] [--ranks 2] [--verbose]

An operator is right if every sample gives plain PyTorch's values, gradients and aliasing on every rank. An error or
a crash counts against it. Exits with 1 if any is silently wrong or fewer than 99% are right.
"""

import argparse
import fnmatch
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from benchmarks.operator_samples import Verdict, judge, names
from outgrow.comm import Ranks

GOAL = 0.99
# Some samples come out of sets, and every rank must meet them in one order.
SAME_ORDER = {"PYTHONHASHSEED": "0"}


def merged(verdicts: Sequence[Verdict]) -> Verdict:
    first = verdicts[0]
    first.wrong = list(dict.fromkeys(line for verdict in verdicts for line in verdict.wrong))
    first.errors = list(dict.fromkeys(line for verdict in verdicts for line in verdict.errors))
    return first


def run(patterns: Sequence[str], part: int, parts: int, samples: int | None, world_size: int) -> Iterator[Verdict]:
    ranks = Ranks(world_size, SAME_ORDER)
    try:
        known = ranks.run(names)[0]
        chosen = [name for name in known if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
        for name in chosen[part::parts]:
            try:
                yield merged(ranks.run(judge, name, samples))
            except Exception as error:
                yield Verdict(name, errors=[f"the ranks stopped: {' '.join(str(error).split())[-400:]}"])
                ranks.close()
                ranks = Ranks(world_size, SAME_ORDER)
    finally:
        ranks.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="operator names, which may hold wildcards")
    parser.add_argument("--slice", default="0/1", metavar="I/N", help="every Nth operator, from the Ith on")
    parser.add_argument("--samples", type=int, help="at most this many samples of each operator, evenly spread")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="also list the operators that fell back")
    options = parser.parse_args()
    part, parts = map(int, options.slice.split("/"))

    verdicts = []
    for verdict in run(options.names, part, parts, options.samples, options.ranks):
        verdicts.append(verdict)
        for kind, lines in (("WRONG", verdict.wrong), ("ERROR", verdict.errors)):
            if lines:
                print(f"{kind} {verdict.name}, {len(lines)} of {verdict.cases} cases: {lines[0][:500]}", flush=True)
        if verdict.excluded:
            print(f"excluded {verdict.name}: {verdict.excluded}", flush=True)
    tried = [verdict for verdict in verdicts if not verdict.excluded]
    if not tried:
        parser.error("no operator matches")
    right, wrong = [verdict for verdict in tried if verdict.right], sum(bool(verdict.wrong) for verdict in tried)
    if options.verbose:
        counts = Counter(name for verdict in tried for name in verdict.fallbacks)
        print("fallbacks:", ", ".join(f"{name} ({count})" for name, count in counts.most_common()))
    print(
        f"PyTorch {torch.__version__}, {options.ranks} ranks: {len(tried)} operators, {len(verdicts) - len(tried)} "
        f"excluded; {sum(v.cases for v in tried)} cases, {sum(v.gradient_cases for v in tried)} with gradients, "
        f"{sum(v.rounding_cases for v in tried)} decided in fp64\n"
        f"right: {len(right)} ({len(right) / len(tried):.1%}); silently wrong: {wrong}; "
        f"errors: {len(tried) - len(right) - wrong}\n"
        f"right without a fallback: {sum(not v.forward_fallbacks for v in right)} forward, "
        f"{sum(not v.fallbacks for v in right)} forward and backward"
    )
    return int(wrong > 0 or len(right) < GOAL * len(tried))


if __name__ == "__main__":
    sys.exit(main())

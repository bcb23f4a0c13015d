import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks import timing, wide
from benchmarks.data import allow_peers_on_gpu
from benchmarks.report import digits, duration, environment, print_table
from benchmarks.wide.cases import draw_cases
from benchmarks.wide.measure import measure

TARGET, FLOOR_TARGET = 2, 1.3
CASES = 144


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=wide.__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, help=f"how many to draw (default {CASES})")
    parser.add_argument("--seconds", type=float, default=290, help="start no case after this long")
    parser.add_argument("--only", default="", help="of those drawn, the cases with this text")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this image")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the times mean nothing")
    return parser.parse_args()


def measure_all(arguments):
    count, largest, effort = (
        (16, 300, timing.QUICK) if arguments.quick else (CASES, 1e8, timing.FULL)
    )
    drawn = itertools.islice(draw_cases(arguments.seed, largest), arguments.cases or count)
    cases = [case for case in drawn if arguments.only.lower() in str(case).lower()]
    deadline = time.monotonic() + arguments.seconds
    for done, case in enumerate(cases):
        if time.monotonic() > deadline:
            print(f"Out of time after {done} of {len(cases)} cases; raise --seconds.\n")
            return
        if sys.stderr.isatty():
            print(f"{done}/{len(cases)}", end="\r", file=sys.stderr)
        yield measure(case, effort)


def cells(result):
    floor = f"{digits(result.floor_ratio)}x" if result.floor_ratio else ""
    rival = f"{duration(result.rival_seconds)} ({result.rival})"
    return f"{digits(result.ratio)}x", result.case, duration(result.ours), rival, floor, result.note


def summary(counted):
    mean = statistics.geometric_mean(result.ratio for result in counted)
    slow = sum(result.ratio < TARGET for result in counted)
    return f"{len(counted)} cases: geometric mean {digits(mean)}x, {slow} under {TARGET}x"


def main():
    arguments = parse_arguments()
    if torch.cuda.is_available():
        allow_peers_on_gpu()
    print(f"Seed {arguments.seed}. {environment()}\n")
    results = list(measure_all(arguments))
    counted = sorted((result for result in results if result.ratio), key=lambda r: r.ratio)
    print_table(["ratio", "case", "ours", "fastest peer", "floor", "note"], map(cells, counted))
    if others := [(result.case, result.note) for result in results if not result.ratio]:
        print_table(["not counted", "why"], others)
    if counted:
        floors = [result.floor_ratio for result in counted if result.floor_ratio]
        far = sum(ratio > FLOOR_TARGET for ratio in floors)
        print(f"{summary(counted)}.")
        print(f"{far} of {len(floors)} large one-pass cases take over {FLOOR_TARGET}x the floor.")
    if arguments.json:
        rows = [result._asdict() for result in results]
        record = {"seed": arguments.seed, "environment": environment(), "results": rows}
        arguments.json.write_text(json.dumps(record, indent=1))
    if arguments.chart and counted:
        from benchmarks.wide.chart import save_chart

        save_chart(counted, TARGET, summary(counted), arguments.chart)
    return any(result.ours is None for result in results)


if __name__ == "__main__":
    sys.exit(main())

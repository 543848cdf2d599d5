"""Score, apply and rake on 10 million rows through every interface, in this checkout and in an earlier commit.

Each version runs in a process of its own, and they take turns case by case, so that both meet the same machine.
"""

import compileall
import io
import json
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import features, interfaces
from benchmarks.timing import best, header, ms, row

ROOT = Path(__file__).parent.parent
RELEASE = "406f529"
TURNS = 2


def cases(folder):
    """Names, each with a function that prepares the work."""
    frame = features.table(10_000_000)
    for case in features.cases(frame, folder):
        if case.name.split(",")[0] not in ("score", "apply a rake", "rake"):
            continue
        for interface in interfaces.INTERFACES:
            if (interface != "expression" or case.expression) and (interface != "command" or case.command):
                rows = interfaces.input_of(case, frame)
                yield f"{case.name}: {interface}", partial(interfaces.prepared, folder, case, rows, interface)


def serve(folder):
    """Time each case whose name comes in on standard input."""
    known = dict(cases(Path(folder)))
    print(json.dumps(list(known)), flush=True)
    work, prepared = None, None
    for line in sys.stdin:
        if line != prepared:
            work = None  # frees the last case's data first
            work, prepared = known[line.strip()](), line
        print(best(work, budget=0.4)[0], flush=True)


def start(package, folder):
    folder.mkdir()
    program = f"import sys; sys.path[:0] = sys.argv[1:3]; import {__name__} as suite; suite.serve(sys.argv[3])"
    command = [sys.executable, "-c", program, package, ROOT, folder]
    environment = os.environ | {"PYTHONPATH": str(package)}  # for the commands that it runs
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def run(folder, only):
    commit = os.environ.get("BESIDE_COMMIT", RELEASE)
    archive = subprocess.check_output(["git", "archive", commit, "polars_calib"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "earlier", filter="data")
    for package in (ROOT, folder / "earlier"):  # as pip does, or a command might compile its modules at each start
        compileall.compile_dir(package / "polars_calib", quiet=1)
    with start(ROOT, folder / "ours") as ours, start(folder / "earlier", folder / "theirs") as theirs:
        names, _ = (json.loads(process.stdout.readline()) for process in (ours, theirs))
        ratios = defaultdict(list)
        header("work", "now, ms", f"{commit}, ms", "now is faster by")
        for name in (name for name in names if any(part in name for part in only.split("|"))):
            turns = [(seconds(ours, name), seconds(theirs, name)) for _ in range(TURNS)]
            now, before = np.min(turns, axis=0)
            row(name, ms(now), ms(before), f"{before / now:.2f}x")
            ratios[name.rpartition(": ")[2]].append(before / now)
    print()
    ratios["all"] = [ratio for of_interface in ratios.values() for ratio in of_interface]
    header("interface", "geometric mean")
    for interface, own in ratios.items():
        row(interface, f"{geometric_mean(own):.2f}x")

import argparse
import compileall
import os
import tempfile
from pathlib import Path

import polars as pl

import polars_calib
from benchmarks import cluster, interfaces, models, monitoring, peers, polls, release, scale, shapes, sql, voter_files

SUITES = {
    "peers": peers.run,
    "interfaces": interfaces.run,
    "scale": scale.run,
    "shapes": shapes.run,
    "sql": sql.run,
    "cluster": cluster.run,
    "release": release.run,
    "models": models.run,
    "monitoring": monitoring.run,
    "polls": polls.run,
    "voter-files": voter_files.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables of timings.")
    parser.add_argument("suite", nargs="?", default="peers", choices=SUITES)
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    arguments = parser.parse_args()
    print(f"Polars {pl.__version__}, {os.cpu_count()} cores\n")
    compileall.compile_dir(Path(polars_calib.__file__).parent, quiet=1)  # as an install does; commands start faster
    with tempfile.TemporaryDirectory() as folder:
        SUITES[arguments.suite](Path(folder), arguments.only)

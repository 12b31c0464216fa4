import argparse
import importlib
import subprocess
import sys

from tests.support.servers import Servers

NAMES = ["throughput", "costs", "drain", "beat", "rows", "scale"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure, and print Markdown tables.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()}")
if len(names) == 1:
    with Servers() as servers:
        importlib.import_module(f"benchmarks.{names[0]}").main(servers)
else:
    # A process each, since celery-once keeps its first server for good.
    for name in names:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)

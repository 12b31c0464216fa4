import argparse
import importlib

from tests.support.servers import Servers

NAMES = ["throughput", "costs", "contention", "drain", "waiting", "limits", "beat", "schedules", "rows"]
NAMES += ["scale", "history", "dashboard"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure, and print Markdown tables.")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark {unknown.pop()}")
for name in names:
    with Servers() as servers:
        importlib.import_module(f"benchmarks.{name}").main(servers)

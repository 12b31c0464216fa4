import argparse
import sys
from collections import Counter

from tests.chaos.checker import broken_promises
from tests.chaos.run import run
from tests.support.servers import REAL_STORES, Servers

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description="Run faults against each store.")
parser.add_argument("stores", nargs="+", choices=REAL_STORES)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()

failures = 0
with Servers() as servers:
    for kind in arguments.stores:
        history = run(servers, kind, arguments.seconds, arguments.seed)
        broken = broken_promises(history)
        failures += len(broken)
        counts = f"{len(history.sent)} calls, {len(history.of('start'))} runs, {len(history.of('slot'))} slots"
        print(f"{kind}: {len(history.faults)} faults, {history.edits} edits, {counts}, {len(broken)} broken promises")
        print(f"  {dict(Counter(history.faults))}")
        for promise, evidence in broken.items():
            print(f"  BROKEN {promise}, {len(evidence)} times: {evidence[:3]}")
sys.exit(bool(failures))

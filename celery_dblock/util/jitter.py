"""Random pauses, so that contenders do not come back in step."""

import random

# Workers that seed the global generator alike must still pause differently.
_random = random.SystemRandom()


def around(seconds: float) -> float:
    return seconds * _random.uniform(0.75, 1.25)


def backoff(tries: int, first: float, longest: float) -> float:
    """A pause of up to `first` seconds, doubled for each earlier try, and never above `longest`."""
    return _random.uniform(0, min(first * 2 ** min(tries, 30), longest))

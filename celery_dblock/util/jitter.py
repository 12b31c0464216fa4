"""Random pauses, so that processes that were refused together do not all come back together."""

import random

# Not the global generator, which users may seed with the same value in every worker.
_random = random.SystemRandom()


def around(seconds: float) -> float:
    """Vary a duration by up to a quarter."""
    return seconds * _random.uniform(0.75, 1.25)


def backoff(tries: int, first: float, longest: float) -> float:
    """Return a pause of up to `first` seconds, doubled for each earlier try, and never above `longest`."""
    return _random.uniform(0, min(first * 2 ** min(tries, 30), longest))


def chance(probability: float) -> bool:
    return _random.random() < probability

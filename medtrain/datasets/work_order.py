"""The order in which a process works through cases whose results go to a shared cache."""

import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def in_own_order(items: Iterable[T]) -> list[T]:
    """Shuffled, whatever the seed. Hosts and jobs that fill one cache at once then find most of the work done by the
    others, with no lock to wait for and no need to know of each other.
    """
    shuffled = list(items)
    random.SystemRandom().shuffle(shuffled)
    return shuffled

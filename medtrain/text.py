"""Small pieces of the sentences in messages."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items as a list in a sentence."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def by(numbers: tuple[float, ...]) -> str:
    return "×".join(str(number) if isinstance(number, int) else f"{number:.4g}" for number in numbers)

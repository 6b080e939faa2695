"""A progress bar for long work."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

DELAY = 2.0  # seconds: shorter work shows nothing


def progress(items: Sequence[Item], label: str) -> Iterable[Item]:
    """The items, with a bar that shows only at a terminal or in a notebook."""
    if len(items) < 2 or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        return items
    from tqdm import tqdm

    return tqdm(items, label, leave=False, delay=DELAY)

"""What a reader says: notes on what it left out or merged, and errors that name their source."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType

from torchvf.data.arrays import within_memory

_notes: ContextVar[dict[str, list[str]]] = ContextVar("notes")  # the sources of each note
_source: ContextVar[str] = ContextVar("source", default="")


class ReadingWarning(UserWarning):
    """A reader left something out, merged something, or chose between two readings."""


def say(note: str) -> None:
    """Add to the warning of the `noting` block around the reader."""
    _notes.get()[note].append(_source.get())


@contextmanager
def noting() -> Iterator[None]:
    """Give all that is said in the block as one warning, at the line that asked for the data."""
    notes: dict[str, list[str]] = defaultdict(list)
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)
    grouped = defaultdict(list)
    for note, sources in notes.items():
        first, *others = dict.fromkeys(sources)
        grouped[f"{first} and {len(others)} more" if others else first].append(note)
    if grouped:
        parts = (f"{name}: " * bool(name) + "; ".join(said) for name, said in grouped.items())
        warnings.warn(". ".join(parts), ReadingWarning, stacklevel=4)


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the name of a file, or of a part of one, before what is said about its content."""
    token = _source.set(str(source))
    try:
        with within_memory():
            yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None
    finally:
        _source.reset(token)


def library(name: str) -> ModuleType:
    """A library of the ``formats`` extra."""
    try:
        return import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(
            f"reading {_source.get()} needs {package}; install it with: pip install {package}"
        ) from error

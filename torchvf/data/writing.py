"""Writing a file so that a failure leaves the earlier one whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PathName = str | os.PathLike[str]


def check_target(path: PathName, inputs: Iterable[PathName] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of the inputs."""
    path = Path(path)
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device; name a file")
    if path.exists() and any(Path(other).exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"{path} is also an input and would be lost; choose another output")


@contextmanager
def replacing(path: PathName) -> Iterator[Path]:
    """A draft to write to, which takes the place of ``path`` once the block has succeeded."""
    check_target(path)
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, Path(path).name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)

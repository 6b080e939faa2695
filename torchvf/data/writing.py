"""Writing a file so that a failure leaves the earlier one whole."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathName = str | os.PathLike[str]

# What `kill`, a job scheduler or a closed terminal sends. Python runs no `finally` for these.
ENDINGS = [ending for ending in signal.Signals if ending.name in ("SIGTERM", "SIGHUP")]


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
    """A draft to write to, which takes the place of ``path`` once the block has succeeded.

    The draft gets the group and permissions of an earlier file, and is private until then.
    """
    check_target(path)
    target = Path(path).resolve()
    folder = target.with_name(f".draft-{secrets.token_hex(8)}")
    with _finally(lambda: shutil.rmtree(folder, ignore_errors=True)):
        folder.mkdir(0o700)
        draft = folder / Path(path).name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            with suppress(PermissionError, AttributeError):  # not our group, or Windows
                os.chown(draft, -1, target.stat().st_gid)
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _finally(clean: Callable[[], None]) -> Iterator[None]:
    """Call ``clean`` after the block, also when a signal ends the process in it."""

    def end(number: int, _: object) -> None:
        clean()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [ending for ending in ENDINGS if is_main and signal.getsignal(ending) == signal.SIG_DFL]
    try:
        for ending in fatal:
            signal.signal(ending, end)
        yield
    finally:
        clean()
        for ending in fatal:
            signal.signal(ending, signal.SIG_DFL)

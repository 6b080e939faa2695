"""The command line: arguments in, text and files out."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torchvf.cli.arguments import build_parser

INTERRUPTED = 130  # the shell's status for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A user's mistake is one line on stderr."""
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _dispatch(argv)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        name = getattr(error, "filename", None)
        _tell("error", f"{name}: {getattr(error, 'strerror', '')}" if name else error)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _dispatch(argv: list[str]) -> None:
    # Commands load only once they are chosen, so that --help does not wait for torch.
    if argv[:1] == ["train"]:
        import_module("torchvf.cli.train").run(argv[1:])
    else:
        arguments = build_parser().parse_args(argv)
        import_module(f"torchvf.cli.{arguments.command}").run(arguments)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _tell("warning", message)


def _tell(kind: str, message: object) -> None:
    print(f"torchvf: {kind}: {' '.join(str(message).split())}", file=sys.stderr)

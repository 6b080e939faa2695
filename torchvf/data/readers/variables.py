"""Which of a file's variables are the samples, and which their times, labels, inputs and names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchvf.data.arrays import check_size
from torchvf.data.layout import listed
from torchvf.data.readers.cells import SAMPLE
from torchvf.data.readers.containers import Content, Opaque
from torchvf.data.readers.headings import is_trajectory, time_rank
from torchvf.data.readers.notes import say
from torchvf.data.readers.options import Options, as_list, means

Arrays = dict[str, Any]  # y or its columns by name, the ROLES, and u/NAME for each named input
LISTED = 20  # variables in a message
ROLES = ("t", "trajectory", "u", "names", "input_names")
SOLVERS_TIMES = ("tout", "tspan", "ts", "t_eval", "tvec")  # what solvers and their users write


def select(content: Content, options: Options, is_npz: bool) -> dict[str, Arrays]:
    """The arrays of each part that holds runs: the file itself, or each of its numbered groups."""
    content = {_in_folder(path): value for path, value in content.items()}
    roles = _roles(content, options)
    taken = {path for found in roles.values() for path in found.values()}
    folders = defaultdict(list)
    for path in _named(content, options) or content:
        if path not in taken and _holds_samples(content[path]):
            folders[posixpath.dirname(path)].append(path)
    if not folders and "y" in content:
        folders[""] = ["y"]
    if len({_unnumbered(folder) for folder in folders}) != 1:
        if "y" not in folders.get("", []):
            raise _ambiguous(content)
        folders = defaultdict(list, {"": folders[""]})
    parts, used = dict[str, Arrays](), set()
    for folder in sorted(folders, key=lambda name: (len(name), name)):
        paths = _samples(content, folders[folder], options, is_npz)
        used |= {*paths, *roles[folder].values()}
        arrays = {role: _loaded(content, path) for role, path in roles[folder].items()}
        columns = {posixpath.basename(path): _loaded(content, path) for path in paths}
        parts |= dict(_parts(folder, columns, arrays))
    if options.variable is None and (unused := [path for path in content if path not in used]):
        say(f"left out the variable {listed(unused)}")
    return parts


def _in_folder(path: str) -> str:
    """An array named like ``run2``, or in a numbered cell, is the ``y`` of that run."""
    name = posixpath.basename(path)
    stem = name.rstrip("0123456789")
    is_run = stem != name and (not stem or (is_trajectory(stem) and stem.casefold() != "id"))
    return f"{path}/y" if is_run else path


def _unnumbered(folder: str) -> str:
    return re.sub(r"\d+", "", folder)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else getattr(value, "shape", ())


def _holds_samples(value: Any) -> bool:
    if isinstance(value, list | Opaque):
        return isinstance(value, list)
    return np.prod(value.shape) > 1 and (value.dtype.kind in "biufc" or bool(value.dtype.names))


def _named(content: Content, options: Options) -> list[str]:
    """The paths that ``variable`` means: a variable, a group, or a name in several groups."""
    paths = []
    for name in as_list(options.variable):
        wanted = "/" + name.replace(".", "/").strip("/").casefold() + "/"
        plain = {path: re.sub(r"/\d+(?=/)", "", f"/{path}/".casefold()) for path in content}
        fits = [path for path in content if path == name] or [
            path for path in content if wanted in f"/{path}/".casefold() or wanted in plain[path]
        ]
        if not any(_holds_samples(content[path]) for path in fits):
            raise ValueError(f"there is no array of numbers {name!r}; {_holdings(content)}")
        paths += fits
    return paths


def _roles(content: Content, options: Options) -> dict[str, dict[str, str]]:
    """For each folder, the path of each role's variable: its own, or the nearest one above it."""
    own: dict[str, dict[str, str]] = defaultdict(dict)
    for path in content:
        own[posixpath.dirname(path)][posixpath.basename(path)] = path
    roles = {}
    for folder in own:
        above = [name for name in own if not name or f"{folder}/".startswith(f"{name}/")]
        near = {k: path for name in sorted(above, key=len) for k, path in own[name].items()}
        roles[folder] = _roles_among(near, content, options)
    return roles


def _roles_among(near: dict[str, str], content: Content, options: Options) -> dict[str, str]:
    states = as_list(options.variable) + as_list(options.columns)
    near = {name: path for name, path in near.items() if name == "y" or name not in states}
    roles = {role: near[role] for role in ROLES if role in near and (role != "u" or "y" in near)}
    inputs = [name for name in as_list(options.inputs) if name in near]
    roles |= {f"u/{name}": near[name] for name in inputs if near[name] != roles.get("u")}
    clocks = [name for name, path in near.items() if _is_time(name, content[path])]
    if "t" not in roles and (clocks or "dt" in near):
        roles["t"] = near[min(clocks, key=lambda name: time_rank(name) or 0, default="dt")]
    for role, choice in (("t", options.time), ("trajectory", options.trajectory)):
        for name in as_list(choice)[:1]:
            fits = [path for key, path in near.items() if means(name, key)]
            roles.pop(role, None)
            if fits or name in content:
                roles[role] = name if name in content and name not in near else fits[0]
    return roles


def _is_time(name: str, value: Any) -> bool:
    """Whether a variable is named like a time, and rises."""
    if (time_rank(name) is None and name not in SOLVERS_TIMES) or not _holds_samples(value):
        return False
    times = np.asarray(value[0] if isinstance(value, list) else value[:SAMPLE])
    axes = [axis for axis in range(times.ndim) if times.shape[axis] > 1 and times.ndim <= 2]
    return any(np.mean(np.diff(times, axis=axis) > 0) > 0.75 for axis in axes)


def _samples(content: Content, paths: list[str], options: Options, is_npz: bool) -> list[str]:
    """One array of samples, or the vectors that are their columns."""
    by_name = {posixpath.basename(path): path for path in paths}
    shapes = {path: _shape(content[path]) for path in paths}
    named = [by_name.get(name) for name in as_list(options.variable) or as_list(options.columns)]
    if named and all(named):
        return [path for path in named if path]
    if (y := by_name.get("y")) is not None:
        rivals = [path for path in paths if shapes[path] == shapes[y] and _is_float(content[path])]
        if not _is_vector(content[y]) or rivals in ([], [y]) or (is_npz and "names" in content):
            return [y]
        if is_npz:  # in which y has always been the whole state
            raise _ambiguous(content)
    vectors = all(_is_vector(content[path]) for path in paths) and len(set(shapes.values())) == 1
    if len(paths) > 1 and not vectors:
        raise _ambiguous(content)
    return paths


def _is_float(value: Any) -> bool:
    return (value[0] if isinstance(value, list) else value).dtype.kind == "f"


def _is_vector(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(sum(size > 1 for size in item.shape) <= 1 for item in items)


def _loaded(content: Content, path: str) -> Any:
    if isinstance(value := content[path], Opaque):
        raise ValueError(f"{path!r} is a MATLAB {value.kind}; save it as an array of numbers")
    check_size(_shape(value), path)
    return value if isinstance(value, list) else np.asanyarray(value)


def _parts(name: str, columns: Arrays, roles: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Cell arrays give a part for each cell, unless they are one ``y`` with its times."""
    first = next(iter(columns.values()))
    if not isinstance(first, list) or (len(columns) == 1 and "t" in roles):
        yield name, roles | {"y": columns if len(columns) > 1 else first}
        return
    for i in range(len(first)):
        own_columns, own_roles = (
            {key: v[i] if isinstance(v, list) and len(v) == len(first) else v for key, v in items}
            for items in (columns.items(), roles.items())
        )
        yield from _parts(posixpath.join(name, str(i + 1)), own_columns, own_roles)


def _holdings(content: Content) -> str:
    def described(value: Any) -> str:
        if isinstance(value, Opaque):
            return f"a MATLAB {value.kind}, which must be saved as an array of numbers"
        return " × ".join(map(str, _shape(value) or (1,))) + " cells" * isinstance(value, list)

    items = [f"{path!r} ({described(value)})" for path, value in content.items()]
    more = f" and {len(items) - LISTED} more" * (len(items) > LISTED)
    return f"the file holds {', '.join(items[:LISTED]) or 'nothing'}{more}"


def _ambiguous(content: Content) -> ValueError:
    return ValueError(
        "cannot tell where the samples are; name their array or group as variable, or several "
        f"vectors that are their columns: {_holdings(content)}"
    )

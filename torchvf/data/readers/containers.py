"""The variables in NumPy, MATLAB and HDF5 files, by their paths, such as ``runs/2/y``."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchvf.data.arrays import check_size
from torchvf.data.readers.notes import library

# Arrays, of which those in HDF5 are not yet loaded; lists of them, for cell arrays; or `Opaque`.
Content = dict[str, Any]

MAX_NAMES = 10_000_000  # text is loaded before it is known to be needed
_MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


class Opaque(NamedTuple):
    """A variable that only the program that wrote it can read."""

    kind: str


@contextmanager
def open_numpy(path: Path) -> Iterator[Content]:
    """The arrays of an ``.npz``, or that of an ``.npy`` as ``y``, mapped and not loaded."""
    with path.open("rb") as file:
        if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
            raise ValueError("this is not a NumPy file, whatever its name says")
    try:
        found = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(found, np.ndarray):
            content = {"y": found}
        else:
            with found:
                check_size((sum(item.file_size for item in found.zip.infolist()) // 8,), "it")
                content = {name: np.asarray(values) for name, values in found.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects, which could run code" if "bject" in str(error) else error
        raise ValueError(f"cannot be read as plain arrays: {cause}") from None
    yield content


@contextmanager
def open_matlab(path: Path) -> Iterator[Content]:
    """Variables as MATLAB shows them, without axes of length one."""
    from scipy.io import matlab

    with path.open("rb") as file:
        try:
            is_hdf5 = matlab.matfile_version(file)[0] == 2
            if not is_hdf5:
                for name, shape, _ in matlab.whosmat(file):
                    check_size(shape, name)
                found = matlab.loadmat(file, simplify_cells=True)
        except (matlab.MatReadError, ValueError, IndexError, OSError, zlib.error) as error:
            raise ValueError(f"this is not a whole MATLAB file ({error})") from None
    if is_hdf5:
        with _hdf5_file(path) as root:
            found = _from_version_73(root)
    yield dict(_flattened({name: v for name, v in found.items() if not name.startswith("__")}))


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Structs as folders, arrays of them as numbered folders, and cell arrays as lists."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value) if value.ndim == 1 else Opaque("cell array of rows and columns")
    if kind == "mat_struct":
        value = {name: getattr(value, name) for name in value._fieldnames}
    elif kind.startswith("Matlab") or hasattr(value, "toarray"):
        value = Opaque("table, datetime, string, sparse matrix or other object")
    if isinstance(value, list) and all(np.isscalar(item) for item in value):
        value = np.array(value)
    elif isinstance(value, list) and not all(_is_numbers(item) for item in value):
        value = {str(i + 1): item for i, item in enumerate(value)}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{path}/{name}".lstrip("/"))
    elif isinstance(value, list):
        yield path, [np.atleast_1d(item) for item in value]
    else:
        yield path, value if isinstance(value, Opaque) else np.asarray(value)


def _is_numbers(item: Any) -> bool:
    return isinstance(item, np.ndarray | float | int) and np.asarray(item).dtype.kind in "biufc"


def _from_version_73(node: Any) -> Any:
    """A variable of a version 7.3 file, in the form that SciPy gives for the older ones."""
    kind = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if hasattr(node, "keys"):
        if kind not in ("", "struct"):
            return Opaque("sparse matrix or other object")
        members = {name: item for name, item in _members(node) if not name.startswith("#")}
        fields = {name: _from_version_73(item) for name, item in members.items()}
        if kind and members and not any("MATLAB_class" in item.attrs for item in members.values()):
            return [dict(zip(fields, v, strict=True)) for v in zip(*fields.values(), strict=True)]
        return fields
    if node.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if not kind.startswith(("cell", "char", *_MATLAB_NUMBERS)) and kind:
        return Opaque(kind)
    check_size(node.shape, node.name)
    values = node[()].T  # MATLAB keeps its first axis fastest
    if kind == "char":
        return np.squeeze(["".join(map(chr, row)).rstrip() for row in values])[()]
    if values.dtype.names:
        values = values["real"] + 1j * values["imag"]
    if values.dtype != object:
        return values.squeeze()
    if values.squeeze().ndim > 1:
        return Opaque("cell array of rows and columns")
    items = [_from_version_73(node.file[reference]) for reference in values.ravel()]
    items = [item[()] if isinstance(item, np.ndarray) else item for item in items]
    return items[0] if kind and len(items) == 1 else items


@contextmanager
def open_hdf5(path: Path) -> Iterator[Content]:
    content: Content = {}

    def visit(name: str, node: Any) -> None:
        if "pandas_type" in node.attrs:
            raise ValueError(
                "pandas wrote this file in a layout that may hold Python objects, which could run "
                "code; if you trust it, pass pandas.read_hdf's result to Trajectories.from_frame"
            )
        if _is_stored_here(node) and getattr(node, "shape", None) is not None:
            check = library("h5py").check_string_dtype
            is_text = check(node.dtype) and node.size <= MAX_NAMES
            content[name] = np.asarray(node.asstr()[()], str) if is_text else node

    with _hdf5_file(path) as root:
        root.visititems(visit)
        yield content


def _is_stored_here(node: Any) -> bool:
    """A dataset may name other files as its storage, which reading one file must not open."""
    return not (getattr(node, "external", None) or getattr(node, "is_virtual", False))


def _members(group: Any) -> list[tuple[str, Any]]:
    hard = library("h5py").HardLink
    names = [name for name in group if isinstance(group.get(name, getlink=True), hard)]
    return [(name, group[name]) for name in names if _is_stored_here(group[name])]


@contextmanager
def _hdf5_file(path: Path) -> Iterator[Any]:
    h5py = library("h5py")
    with path.open("rb") as file:
        try:
            with h5py.File(file, "r") as root:
                yield root
        except (OSError, RecursionError) as error:
            raise ValueError(f"this is not a whole HDF5 file ({error})") from None

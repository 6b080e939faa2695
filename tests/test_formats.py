"""Workbooks, Parquet, MATLAB and HDF5 files give the trajectories that a CSV of them gives."""

import datetime as dt
import sys

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.io import savemat

from torchvf import Trajectories
from torchvf.data.readers.notes import ReadingWarning

pytestmark = pytest.mark.filterwarnings("ignore::torchvf.data.readers.notes.ReadingWarning")

T = np.arange(12) / 4
Y = np.stack([np.c_[np.cos(T + k), 100 * np.sin(T + k)] for k in (0, 2)])
FLAT, TIMES, RUN = Y.reshape(-1, 2), np.tile(T, 2), np.repeat([1, 2], 12)
FRAME = pd.DataFrame({"run": RUN, "t": TIMES, "x": FLAT[:, 0], "v": FLAT[:, 1]})


def check(data):
    order = np.argsort([name != "x" for name in data.names], kind="stable")
    assert_allclose(np.c_[data.t, data.y[:, order]], np.c_[TIMES, FLAT])
    assert data.lengths.tolist() == [12, 12]


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as book:
        for name, table in sheets.items():
            table.to_excel(book, sheet_name=name, index=False, startrow=1, startcol=2)
    return path


def test_a_workbook_is_read_from_its_one_table_or_from_the_named_sheets(tmp_path):
    path = workbook(tmp_path / "a.XLSX", notes=pd.DataFrame({"by": ["me"]}), data=FRAME)
    with pytest.warns(ReadingWarning, match="left out the sheet 'notes'"):
        check(Trajectories.from_file(path))
    path = workbook(tmp_path / "b.xlsx", One=FRAME[:12], Two=FRAME[12:])
    check(Trajectories.from_file(path, sheet=["one", "two"]))
    for sheet in (None, "three"):
        with pytest.raises(ValueError, match=r"sheets.* 'One', 'Two'"):
            Trajectories.from_file(path, sheet=sheet)


def test_a_workbooks_dates_and_clocks_are_times_and_its_rows_keep_their_numbers(tmp_path):
    moments = pd.date_range("2024-01-31 22:00", periods=4, freq="50min")
    table = pd.DataFrame({"Date": moments.date, "Time": moments.time, "x": T[:4]})
    data = Trajectories.from_file(workbook(tmp_path / "a.xlsx", data=table))
    assert data.t.equal(Trajectories(T[:4], moments).t)
    path = workbook(tmp_path / "a.xlsx", data=table.assign(x=[1, 2, "#DIV/0!", 4]))
    with pytest.raises(ValueError, match="in 'data': line 5, column 'x': '#DIV/0!'"):
        Trajectories.from_file(path)


def test_a_workbooks_durations_run_past_a_day(tmp_path):
    book = openpyxl.Workbook()
    for row in [("time", "x"), *((dt.timedelta(hours=7 * k), k) for k in range(6))]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert Trajectories.from_file(tmp_path / "a.xlsx").t.tolist() == [25200 * k for k in range(6)]


def test_parquet_keeps_its_index(tmp_path):
    FRAME.set_index(["run", "t"]).to_parquet(tmp_path / "a.parquet")
    check(Trajectories.from_file(tmp_path / "a.parquet"))


def save_old(path, content):
    def stored(value):
        if isinstance(value, dict):
            return {name: stored(item) for name, item in value.items()}
        if not isinstance(value, list):
            return value
        cells = np.empty(len(value), object)
        cells[:] = [stored(item) for item in value]
        return cells

    savemat(path, stored(content))


def save_73(path, content):
    """As MATLAB writes with -v7.3: transposed, with cells as references, after a header."""

    def write(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for key, item in value.items():
                write(node, key, item)
        elif isinstance(value, list):
            items = [[write(refs, f"{id(value)}-{i}", v).ref] for i, v in enumerate(value)]
            node, kind = group.create_dataset(name, data=items, dtype=h5py.ref_dtype), "cell"
        else:
            kind = "char" if isinstance(value, str) else "double"
            value = np.array([*map(ord, value)], np.uint16) if kind == "char" else value
            node = group.create_dataset(name, data=np.atleast_2d(value).T)
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, value in content.items():
            write(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_hdf5(path, content, prefix=""):
    for name, value in content.items():
        if isinstance(value, dict):
            save_hdf5(path, value, f"{prefix}{name}/")
        else:
            with h5py.File(path, "a") as file:
                file[prefix + name] = value


PLAIN = {
    "y and t": ({"y": Y, "t": T, "mu": 2.0}, {}),
    "other names": ({"X": Y, "tspan": T}, {}),
    "a step": ({"states": Y, "dt": 0.25, "T": 3.0}, {}),
    "vectors": ({"run": RUN, "time": TIMES, "x": FLAT[:, 0], "y": FLAT[:, 1]}, {}),
    "vectors called u and x": ({"t": TIMES, "x": FLAT[:, 0], "u": FLAT[:, 1]}, {}),
    "a matrix with its times": ({"data": np.c_[TIMES, FLAT]}, {}),
    "a group": ({"result": {"Y": Y, "T": T}}, {}),
    "numbered groups": ({"run9": {"y": Y[0]}, "run10": {"y": Y[1]}, "t": T}, {}),
    "numbered arrays": ({"trial1": Y[0], "trial2": Y[1], "t": T}, {}),
    "a named array": ({"a": Y, "b": 2 * Y, "zeit": T}, {"variable": "a", "time": "zeit"}),
    "a named group": ({"a": {"y": Y, "t": T}, "b": {"y": -Y, "t": T}}, {"variable": "a"}),
    "other axes": ({"y": Y.transpose(1, 2, 0), "t": T}, {"axes": "tdn"}),
    "columns": ({"x": Y[..., 0], "v": Y[..., 1], "t": T}, {"variable": ["x", "v"], "axes": "nt"}),
}
CELLS = {
    "cells of runs": ({"runs": list(Y), "time": [T, T], "names": ["x", "v"]}, {}),
    "cells that share a step": ({"y": list(Y)}, {"step": 0.25}),
    "cells with their times": ({"runs": [np.c_[T, y] for y in Y]}, {}),
    "cells of vectors": ({"x": list(Y[..., 0]), "v": list(Y[..., 1]), "t": T}, {}),
    "cells of structs": ({"runs": [{"t": T, "pos": y} for y in Y]}, {}),
    "a named field": ({"s": [{"t": T, "a": y, "b": -y} for y in Y]}, {"variable": "s.a"}),
}


@pytest.mark.parametrize("save", [save_old, save_73])
@pytest.mark.parametrize("name", PLAIN | CELLS)
def test_matlab_files(tmp_path, save, name):
    content, options = (PLAIN | CELLS)[name]
    save(tmp_path / "a.mat", content)
    check(Trajectories.from_file(tmp_path / "a.mat", **options))


@pytest.mark.parametrize("name", PLAIN)
def test_hdf5_files(tmp_path, name):
    content, options = PLAIN[name]
    save_hdf5(tmp_path / "a.h5", content)
    check(Trajectories.from_file(tmp_path / "a.h5", **options))


def test_records_are_a_table(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"log": FRAME.to_records(index=False)})
    np.save(tmp_path / "a.npy", FRAME.to_records(index=False))
    check(Trajectories.from_file(tmp_path / "a.h5"))
    check(Trajectories.from_file(tmp_path / "a.npy"))


def test_a_variable_may_be_an_input_and_the_others_are_named(tmp_path):
    runs = {f"run{k}": {"pos": Y[k], "mu": k + 0.5, "seed": 3} for k in (0, 1)}
    save_hdf5(tmp_path / "a.h5", runs | {"t": T, "names": ["x", "v"]})
    with pytest.warns(ReadingWarning, match="left out the variable 'run0/seed', 'run1/seed'"):
        data = Trajectories.from_file(tmp_path / "a.h5", inputs="mu")
    assert (data.names, data.layout.input_names) == (("x", "v"), ("mu",))
    assert data.u[[0, -1], 0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"a": Y, "b": Y[0], "t": T}, {}, r"variable.* 'a' \(2 × 12 × 2\), 'b' \(12 × 2\)"),
        ({"train": {"y": Y}, "test": {"y": Y}, "t": T}, {}, "'test/y'"),
        ({"y": Y, "t": T}, {"variable": "z"}, "no array of numbers 'z'; the file holds"),
        ({"y": Y, "t": T}, {"time": "zeit"}, "no variable 'zeit'"),
        ({"y": Y[0].T, "t": T}, {}, "axes='dt'"),
        ({"x": T, "v": T, "t": T[1:]}, {}, "one length"),
    ],
)
def test_an_ambiguous_file_lists_what_it_holds(tmp_path, content, options, message):
    save_hdf5(tmp_path / "a.h5", content)
    with pytest.raises(ValueError, match=message):
        Trajectories.from_file(tmp_path / "a.h5", **options)


def test_y_is_not_the_whole_state_for_its_name_alone(tmp_path):
    np.savez(tmp_path / "a.npz", t=TIMES, x=FLAT[:, 0], y=FLAT[:, 1])
    with pytest.raises(ValueError, match=r"the file holds 't' .* 'x' .* 'y'"):
        Trajectories.from_file(tmp_path / "a.npz")
    check(Trajectories.from_file(tmp_path / "a.npz", variable=["x", "y"]))


def test_an_hdf5_file_cannot_have_another_file_read(tmp_path):
    (tmp_path / "other").write_bytes(T.tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("y", (12,), float, external=[(tmp_path / "other", 0, 96)])
    with pytest.raises(ValueError, match="holds nothing"):
        Trajectories.from_file(tmp_path / "a.h5", step=1)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "mat", "h5", "xls"])
@pytest.mark.parametrize("content", [b"", b"t,x\n0,1\n" * 40])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, suffix, content):
    (path := tmp_path / f"a.{suffix}").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.{suffix}: .*(not a whole|save it as)"):
        Trajectories.from_file(path)


@pytest.mark.parametrize(
    ("suffix", "module"), [("xlsx", "openpyxl"), ("h5", "h5py"), ("parquet", "pyarrow.parquet")]
)
def test_a_missing_library_gives_its_command(tmp_path, monkeypatch, suffix, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module.partition('.')[0]}$"):
        Trajectories.from_file(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_data_that_memory_cannot_hold_get_a_clear_error(tmp_path, monkeypatch, allocate):
    np.save(tmp_path / "a.npy", Y)
    monkeypatch.setattr(np, "repeat", lambda *_: allocate(2**57))
    with pytest.raises(ValueError, match=r"a\.npy: .*more memory"):
        Trajectories.from_file(tmp_path / "a.npy", step=1)
    with pytest.raises(ValueError, match="more memory"):
        Trajectories(Y, 1)

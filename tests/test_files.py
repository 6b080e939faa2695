"""Files as people save them give the same trajectories, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from torchvf import Trajectories

T = np.arange(12) / 4
Y = np.stack([np.c_[np.cos(T + k), 100 * np.sin(T + k)] for k in (0, 2)]).round(2)
FLAT = Y.reshape(-1, 2)
FRAME = pd.DataFrame(
    {"Run": np.repeat(["a", "b"], 12), "Time (s)": np.tile(T, 2), "x": FLAT[:, 0], "v": FLAT[:, 1]}
)
CSV = FRAME.to_csv(index=False)
HEADER, *ROWS = CSV.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "data.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return Trajectories.from_file(tmp_path / "data.csv", **options)

    return read


def check(data, names=("x", "v")):
    assert data.names == names
    assert_allclose(data.y, FLAT)
    assert_allclose(data.t, np.tile(T, 2))
    assert data.offsets.tolist() == [0, 12, 24]


SAME = {
    "plain": CSV,
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   "),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs and decimal commas": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "comments": "# a, b\n" + CSV.replace("\nb,0.0", "\n# second run\nb,0.0"),
    "commented header": "# " + CSV,
    "title": "Trial of 3 May,,,\n,,,\nRate,100\n" + CSV,
    "units row": "\n".join([HEADER, ",s,m,m/s", *ROWS]),
    "empty rows": CSV.replace("\n", "\n\n") + ",,,\n",
    "pandas index": FRAME.to_csv(),
    "row numbers of R": "\n".join([HEADER, *(f"{i + 1},{row}" for i, row in enumerate(ROWS))]),
    "shuffled": FRAME.sample(frac=1, random_state=0).to_csv(index=False),
    "other names": CSV.replace("Run,Time (s)", "SUBJECT_ID,t [ms]"),
    "labels that look equal": CSV.replace("a,", "1.1,").replace("b,", "1.10,"),
    "remarks and a frame counter": FRAME.assign(note="ok", frame=range(24)).to_csv(index=False),
    "runs without labels": FRAME.drop(columns="Run").to_csv(index=False),
    "trailing separator": CSV.replace("\n", ",\n"),
    "typographic minus": CSV.replace("-", "−"),
    "joined files": CSV.replace("\nb,0.0,", f"\n{HEADER}\nb,0.0,"),
    "total": CSV + "Total,33,1,2\n",
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_table_agree(read, name):
    check(read(SAME[name]))


def test_columns_take_the_roles_that_the_user_names(read):
    text = CSV.replace("Run,Time (s)", "fish,Zeit (s)")
    data = read(text, time="zeit", trajectory="fish", columns="v", inputs=["x"])
    assert (data.names, data.layout.input_names) == (("v",), ("x",))
    assert_allclose(np.c_[data.u, data.y], FLAT)


def test_a_temperature_is_not_the_time(read):
    assert read("T,t\n300,0\n290,1\n295,2\n").y[:, 0].tolist() == [300, 290, 295]
    assert read("T,x\n0,5\n1,6\n2,7\n").names == ("x",)
    with pytest.raises(ValueError, match="found no time"):
        read("T (K),x\n300,0\n290,1\n295,2\n")


def test_without_a_header_an_even_first_column_is_the_time(read):
    check(read("\n".join(row[2:] for row in ROWS)), ("y1", "y2"))
    text = "\n".join(f"{x} {v}" for x, v in Y[0])
    assert_allclose(read(text, step=0.25).y, Y[0])
    with pytest.raises(ValueError, match="found no time"):
        read(text)


def test_a_clock_runs_on_past_midnight(read):
    assert read("time,x\n23:59:58,1\n00:00:01,2\n").t.diff().item() == 3


def test_a_measurement_named_like_a_counter_stays(read):
    assert read("t,steps,frame\n0,70,1\n1,20,2\n2,35,3\n").names == ("steps",)


def test_missing_cells_stay_missing(read):
    data = read("t;a;b\n0;NaN;-\n1;;2,5\n2;1,5;n/a\n")
    assert_array_equal(data.y, [[np.nan, np.nan], [np.nan, 2.5], [1.5, np.nan]])


@pytest.mark.parametrize(
    "times",
    [
        "date 2024-01-31 2024-02-01",
        "date 31/01/2024 01/02/2024",
        "date 1/31/2024 2/1/2024",
        "date 01.02.2024 02.02.2024",
        "date 20240131 20240201",
        "timestamp 2024-03-30T12:00+01:00 2024-03-31T13:00+02:00",
        "Date,Time 2024-01-31,23:00:00 2024-02-01,23:00:00",
        "time 01:00:00 25:00:00",
    ],
)
def test_dates_are_times(read, times):
    data = read("{},x\n{},1.5\n{},2.5\n".format(*times.split()))
    assert (data.t.diff().item(), data.names) == (86400, ("x",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        (CSV.encode("utf-16"), "UTF-8"),
        ("t,x\n0,1\n1,oops\n2,3\n", "line 3, column 'x': 'oops'"),
        ("t,x\n0,oops\n1,1\n2,3\n", "line 2, column 'x': 'oops'"),
        ("t,x\n0,1\n1,inf\n", "line 3, column 'x'"),
        ("t,x\n0,1\n,2\n2,3\n", "line 3.*no time"),
        ("t,x\n0,1\n1,2,5\n2,3\n", "line 3.*no heading"),
        ("t x v\n0 1 2\n1 2\n2 3 4\n", "line 3 has 2 cells"),
        ("t,x,x\n0,1,2\n", "more than once"),
        ("year,month,x\n2020,1,2\n", "could be the time"),
        ("date,x\n01/02/2024,1\n01/03/2024,2\n", "day or the month"),
        ("t\tx\n0\t1,234\n1\t2,500\n", "decimals or thousands"),
        ("t;x\n0,5;1.234\n1,5;2.500\n", "decimals or thousands"),
        (CSV.replace("a,0.25", ",0.25"), "line 3.*no trajectory label"),
        (CSV.replace("Run", "fish").replace("a,", "1,").replace("b,", "2,"), "'fish' separates"),
        (
            FRAME[:12].melt("Time (s)", ["x", "v"]).sample(frac=1, random_state=0).to_csv(),
            "'variable' separates",
        ),
    ],
)
def test_a_bad_or_ambiguous_table_names_the_cause(read, text, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read(text)


def test_frames_may_hold_times_and_labels_in_their_index():
    check(Trajectories.from_frame(FRAME))
    check(Trajectories.from_frame(FRAME.set_index(["Run", "Time (s)"])))
    dated = pd.DataFrame({"x": [1, None, 3]}, pd.date_range("2024", periods=3), dtype="Int64")
    data = Trajectories.from_frame(dated)
    assert_array_equal(np.c_[data.t - data.t[0], data.y], [[0, 1], [86400, np.nan], [172800, 3]])


def test_several_files_are_several_trajectories_matched_by_name(tmp_path):
    FRAME[:12][["Time (s)", "x", "v"]].to_csv(tmp_path / "a.csv")
    FRAME[12:][["v", "x", "Time (s)"]].to_csv(tmp_path / "b.TSV", sep="\t")
    check(Trajectories.from_file([tmp_path / "a.csv", tmp_path / "b.TSV"]))
    FRAME.rename(columns={"Time (s)": "t_ms"}).to_csv(tmp_path / "c.csv")
    with pytest.raises(ValueError, match="unit"):
        Trajectories.from_file([tmp_path / "a.csv", tmp_path / "c.csv"])
    FRAME.rename(columns={"v": "w"}).to_csv(tmp_path / "c.csv")
    with pytest.raises(ValueError, match=r"c\.csv: expected the columns"):
        Trajectories.from_file([tmp_path / "a.csv", tmp_path / "c.csv"])


def test_numpy_files(tmp_path):
    npz, npy = tmp_path / "data.npz", tmp_path / "data.npy"
    mixed = np.random.default_rng(0).permutation(24)
    labels = np.repeat([3, 8], 12)[mixed]
    np.savez(npz, y=FLAT[mixed], t=np.tile(T, 2)[mixed], trajectory=labels, names=["x", "v"])
    check(Trajectories.from_file(npz))
    assert_allclose(Trajectories.from_file(npz, inputs="x").u, FLAT[:, :1])
    np.savez(npz, y=Y, t=T, u=[1, 2])
    assert Trajectories.from_file(npz).u[[0, -1], 0].tolist() == [1, 2]
    np.save(npy, Y.transpose(0, 2, 1))
    check(Trajectories.from_file(npy, step=0.25, axes="ndt"), ("y1", "y2"))
    np.save(npy, np.c_[np.tile(T, 2), FLAT])
    check(Trajectories.from_file(npy), ("y1", "y2"))


def test_pickled_truncated_and_foreign_numpy_files_are_refused(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, y=np.array([{}], dtype=object), t=T)
    for content, message in [
        (path.read_bytes(), "Python objects"),
        (path.read_bytes()[:100], "cannot be read"),
        (CSV.encode(), "not a NumPy file"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            Trajectories.from_file(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"inputs": ["y1", "y2"]}, "no column"), ({"columns": "y1", "inputs": "y1"}, "another role")],
)
def test_the_columns_of_an_array_have_one_role_each(tmp_path, options, message):
    np.savez(tmp_path / "data.npz", y=Y, t=T)
    with pytest.raises(ValueError, match=message):
        Trajectories.from_file(tmp_path / "data.npz", **options)


def test_periods_name_columns_as_the_other_options_do(read):
    assert read(CSV.replace("v", "Angle (deg)"), periods={"angle": 360}).periods == {1: 360}
    assert read("\n".join(row[2:] for row in ROWS), periods={"3": 360}).periods == {1: 360}


def test_a_first_row_of_0_and_1_is_not_lost(read):
    assert read("0,1\n0.5,0.6\n1,0.4\n").y[:, 0].tolist() == [1, 0.6, 0.4]
    assert read("0,1\n0.0,1.0\n0.5,0.6\n1.0,0.4\n").y[:, 0].tolist() == [1, 0.6, 0.4]
    with pytest.raises(ValueError, match="headings or values"):
        read("0,1\n1,1\n2,3\n")

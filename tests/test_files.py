"""Files as people save them give the same trajectories, or an error that names the cause."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from torchvf import Trajectories
from torchvf.data.readers.notes import ReadingWarning

pytestmark = pytest.mark.filterwarnings("ignore::torchvf.data.readers.notes.ReadingWarning")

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
    "old Mac line ends": CSV.replace("\n", "\r"),
    "a label in capitals": CSV.replace("a,0.5,", "A,0.5,"),
    "a label with a period and a space": CSV.replace("a,0.5,", "a. ,0.5,"),
    "labels that differ in case only": CSV.replace("b,", "aa,").replace("\na,", "\nAa,"),
    "initials that mean missing": CSV.replace("b,", "NA,"),
    "a number typed in two ways": CSV.replace("a,", "1,")
    .replace("b,", "2,")
    .replace("\n1,", "\n01,", 1),
    "shuffled with numbered runs": FRAME.assign(Run=[3] * 12 + [7] * 12)
    .sample(frac=1, random_state=0)
    .to_csv(),
    "a run called SD, in order of time": FRAME.replace("b", "SD")
    .sort_values("Time (s)", kind="stable")
    .to_csv(index=False),
    "a footer": CSV + "Source: the lab,,,\n",
    "mean and spread": CSV + "\nMean,1,1,2\nSD,1,1,2\n",
    "a run called total": CSV.replace("b,", "total,"),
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
        "date 45316 45317",
        "date 1/31/24 2/1/24",
        "date 31-Jan-24 2024-02-01",
        "timestamp 20240131134500 20240201134500",
        "Date,Time 1/31/2024,1:07PM 2/1/2024,13:07",
        "time 0.5h 1470min",
        "time(mm:ss) 00:30 1440:30",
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
        ("# a\nt,x\n0,1\n\n# b\n1,2\n,\n2,oops\n", "line 8, column 'x'"),
        ("t,x\n" + "0,1\n" * 400 + "\n1,2,3\n", "line 403 has 3 cells"),
        ('t,x\n0,"1,234.5"\n1,2\n', "line 2.*thousands separators"),
        ("date,x\n13/01/2024,1\n01/14/2024,2\n", "line 3.*'01/14/2024' is not a time"),
        ("date,x\n24/01/29,1\n24/01/30,2\n24/01/31,3\n", "four digits"),
        ("date,x\n3 May,1\n4 May,2\n", "line 2.*not a time"),
        ("time,x\n2024-01-01 10:00 CET,1\n2024-06-01 10:00 CEST,2\n", "line 2.*zone"),
        ("time,x\n00:30,1\n45:10,2\n", "hours or minutes"),
        ("time,x\n5 min,1\n10,2\n15 min,3\n", "line 3.*not a time"),
        ("run,t,x\n1,0,1\n1,1,2\nNA,0,3\n2,0,3\n", "line 4.*no trajectory label"),
        ("run,t,x\nAa,0,1\nAa,1,2\naa,2,3\naa,3,3\n", "'Aa', 'aa'.*one run or several"),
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


@settings(derandomize=True, max_examples=25, deadline=None, phases=[Phase.generate])
@given(
    st.sampled_from(["%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%y", "%d-%b-%Y", "%a, %B %d, %Y"]),
    st.sampled_from(["%H:%M", "%I:%M:%S %p", "%H:%M:%S.%f", "%H:%M:%S UTC", "%I:%M%p"]),
    st.integers(0, 23),
    st.sampled_from([str, str.lower]),
)
def test_every_spelling_of_a_moment_gives_that_moment(date, clock, hour, case):
    moments = pd.date_range(f"2024-05-11 {hour}:07", periods=12, freq="7h")
    table = pd.DataFrame({"time": moments.strftime(f"{date} {clock}").map(case), "x": T})
    assert_array_equal(Trajectories.from_frame(table).t, Trajectories(T, moments).t)


def test_the_user_may_settle_the_order_of_day_and_month(read):
    text = "date,x\n01/02/2024,1\n01/03/2024,2\n"
    assert [read(text, dayfirst=first).t.diff().item() / 86400 for first in (True, False)] == [
        29,
        1,
    ]


def test_each_run_has_its_own_midnight(read):
    rows = "".join(f"{run},{hour % 24}:00:00,{hour}\n" for run in "ab" for hour in range(22, 27))
    assert set(read("run,time,x\n" + rows).t.reshape(2, 5).diff().ravel().tolist()) == {3600}
    rows = "".join(f"{hour}:00:00,{hour + run}\n" for run in (0, 1) for hour in range(18))
    assert read("time,x\n" + rows).lengths.tolist() == [18, 18]


@pytest.mark.parametrize("step", [100, 1000])
def test_dates_closer_than_float64_can_tell_keep_their_steps_or_are_refused(read, step):
    moments = pd.date_range("2024", periods=12, freq=f"{step}ns")
    assert_allclose(read(pd.DataFrame({"t": moments, "x": T}).to_csv()).t.diff(), step * 1e-9)
    with pytest.raises(ValueError, match="subtract the first"):
        Trajectories(T, moments)


@pytest.mark.parametrize("mark", ["", "-", "N/a"])
def test_tiny_numbers_keep_their_digits(read, mark):
    rows = "".join(f"{t},{1e-18 * x:.32f}\n" for t, x in zip(T, Y[0, :, 0], strict=True))
    assert_allclose(read(f"t,x\n{rows}9,{mark}\n").y[:-1, 0], 1e-18 * Y[0, :, 0], rtol=1e-11)


@pytest.mark.parametrize("name", ["Id", "run", "index", "track", "days", "Unnamed: 0"])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("runs", [1, 2])
def test_a_measurement_stays_in_the_state_whatever_its_name(read, name, whole, runs):
    t = np.tile(np.arange(200), runs)
    wave = (3 * np.sin(t / 9)).round(0 if whole and "Un" not in name else 1)
    data = read(pd.DataFrame({"t": t, name: wave, "v": np.cos(t / 9)}).to_csv(index=False))
    assert (len(data), data.names) == (runs, (name, "v"))


def test_numbered_subjects_are_found_among_visits_in_order_of_date():
    t = np.arange(60.0)
    table = pd.DataFrame({"id": t % 3, "t": t, "x": t % 3 + np.sin(t / 20)})
    assert Trajectories.from_frame(table).lengths.tolist() == [20, 20, 20]
    pairs = table.assign(id=t // 2)
    assert set(Trajectories.from_frame(pairs).lengths.tolist()) == {2}
    noise = np.random.default_rng(0).normal(size=60)
    with pytest.raises(ValueError, match="'id' could label runs or be measured"):
        Trajectories.from_frame(table.assign(x=noise))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (SAME["remarks and a frame counter"], r"'note' \(no numbers\).*'frame' \(another clock\)"),
        (SAME["pandas index"], "row numbers"),
        (SAME["title"], "Trial of 3 May"),
        (SAME["total"], "'Total'"),
        (SAME["a label in capitals"], "merged the labels 'a', 'A'"),
        (CSV + ROWS[-1], "averaged.* 24 of 25"),
        (CSV.replace("a,", "#1,"), "comments.* line 2, 3"),
        (CSV.replace("a,0.5,", "q,0.5,"), "'q' as trajectories of one sample"),
    ],
)
def test_what_is_left_out_or_merged_is_said_once_at_the_users_line(read, text, note):
    with pytest.warns(ReadingWarning, match=f"data.csv: .*{note}") as said:
        read(text)
    assert [warning.filename for warning in said] == [__file__]


def test_a_clean_table_is_read_in_silence(read):
    with warnings.catch_warnings(action="error"):
        check(read(CSV))
        check(read(CSV.replace("a,", "1,").replace("b,", "2,")))
        check(read(SAME["remarks and a frame counter"], columns=["x", "v"]))


def test_with_a_step_a_row_without_values_takes_its_time(read):
    assert read("x,v\n1,2\nNaN,NaN\n3,4\n,\n", step=1).t.tolist() == [0, 1, 2]
    assert len(Trajectories.from_frame(pd.DataFrame({"x": [1, None, 3]}), step=1).t) == 3
    with pytest.raises(ValueError, match=r"line 3 .* missing sample"):
        read("x,v\n1,2\n,\n3,4\n", step=1)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_and_arrow_columns_read_like_plain_ones(backend):
    text = CSV.replace("0.25,0.97,24.74", "0.25,-,")
    table = pd.read_csv(io.StringIO(text), dtype_backend=backend)
    expected = np.where(np.arange(24)[:, None] == 1, np.nan, FLAT)
    assert_allclose(Trajectories.from_frame(table).y, expected)
    assert_allclose(Trajectories(table[["v"]][:12], table["Time (s)"][:12]).y, expected[:12, 1:])
    days = pd.date_range("2024-03-08", periods=4, tz="UTC")
    for t in (days, days.tz_convert("America/New_York"), days.date, days - days[0]):
        dated = pd.DataFrame({"t": t, "x": T[:4]}).convert_dtypes(dtype_backend=backend)
        assert Trajectories.from_frame(dated).t.diff().tolist() == [86400] * 3


def test_categories_and_periods_are_read():
    check(Trajectories.from_frame(FRAME.astype("category")))
    monthly = pd.DataFrame({"x": T[:3]}, pd.period_range("2001-01", periods=3, freq="M"))
    for data in (Trajectories.from_frame(monthly), Trajectories(monthly, monthly.index)):
        assert (data.t.diff() / 86400).tolist() == [31, 28]


def lines(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


A, B = Y[..., 0]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines(A, B), {"step": 0.25}),
        (lines(T, A, B), {}),
        (lines(["a", *A], ["b", *B]), {"step": 0.25}),
        (lines(["Two runs"], ["time", *T], ["a", *A], ["b", *B]), {}),
        (lines(["subject", *T], [7, *A], [9, *B]), {}),
        (lines(["country", *T], ["a", *A], ["b", *B]), {}),
        (lines(["country", *range(2001, 2013)], ["a", *A], ["b", *B]), {"step": 0.25}),
        (lines(["subject", *range(12)], [7, *A], [9, *B]), {"step": 0.25}),
        (pd.DataFrame([A, B], ["a", "b"], T).to_csv(sep=";", decimal=","), {}),
        (pd.DataFrame([A, B]).to_csv(), {"step": 0.25}),
        (lines(["t", "a", "b"], *np.c_[T, A, B]), {"axes": "tn"}),
    ],
)
def test_each_line_or_column_may_be_a_run(read, text, options):
    data = read(text, **{"axes": "nt"} | options)
    assert_allclose(np.c_[data.t, data.y], np.c_[np.tile(T, 2), FLAT[:, 0]])
    assert data.lengths.tolist() == [12, 12]


def test_lines_may_differ_in_length_or_be_variables(read):
    assert read(lines(A, B[:5]), step=1, axes="nt").lengths.tolist() == [12, 5]
    check(read(FRAME.T.to_csv(header=False), axes="dt"))
    check(Trajectories.from_frame(FRAME.T, axes="dt"))
    waves = lines(*np.sin(np.arange(50) / 8 + 2 * np.arange(5)[:, None]))
    for text, options in ((waves, {"step": 1}), (lines(["t", *T], ["x", *A]), {})):
        with pytest.raises(ValueError, match="axes"):
            read(text, **options)
    with pytest.raises(ValueError, match="cell 3 of the line 'b': 'oops'"):
        read("a,1,2,3\nb,4,oops,6\n", step=1, axes="nt")


def test_a_table_may_be_a_grid(read):
    assert read(CSV, grid=(2,)).layout.grid == (1, 2)
    with pytest.raises(ValueError, match="grid"):
        read(CSV, grid=(2, 2))

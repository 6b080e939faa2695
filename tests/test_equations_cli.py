"""Equations on the command line."""

import pandas as pd
import pytest

from torchvf import systems
from torchvf.cli import main


def test_fit_prints_the_equations_and_equations_writes_them(tmp_path, capsys):
    y, t, _ = systems.lotka_volterra().sample(10, 60, noise=0.02)
    frame = pd.DataFrame(y.flatten(0, 1).numpy(), columns=["prey", "=fox"])
    frame.assign(t=t.repeat(10).numpy(), trajectory=frame.index // 60).to_csv(
        tmp_path / "data.csv", index=False
    )
    field = str(tmp_path / "field.safetensors")
    assert main(["fit", str(tmp_path / "data.csv"), "-o", field]) == 0
    printed = capsys.readouterr().out
    assert main(["equations", field]) == 0
    text = capsys.readouterr().out
    assert "prey*`=fox`" in text and text in printed

    for name in ("law.csv", "law.tex"):
        assert main(["equations", field, "-o", str(tmp_path / name)]) == 0
    table = pd.read_csv(tmp_path / "law.csv")
    assert table.coefficient.tolist() == pytest.approx([1, -1, -1, 1], abs=0.02)
    assert not table.column.str.startswith("=").any()
    assert r"\text{=fox}" in (tmp_path / "law.tex").read_text()
    assert main(["equations", field, "--time-unit", "day"]) == 1
    assert "plain numbers" in capsys.readouterr().err

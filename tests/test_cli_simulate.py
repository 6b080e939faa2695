"""``torchvf simulate``."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from torchvf import SmoothField
from torchvf.cli import main


def test_the_command_line_simulates(tmp_path):
    y = lfilter([0.4], [1, -0.8], np.random.default_rng(0).standard_normal(2000))
    relaxing = SmoothField().fit(y, 0.2)
    field, table, more = (str(tmp_path / name) for name in ("f.safetensors", "a.csv", "b.csv"))
    relaxing.save(field)
    options = ["--duration", "2", "--samples", "5", "--paths", "3", "--seed", "4"]
    assert main(["simulate", field, "--start", "1", *options, "-o", table]) == 0
    expected = relaxing.simulate(np.ones((3, 1)), np.linspace(0, 2, 5), seed=4)
    np.testing.assert_allclose(pd.read_csv(table).iloc[:, -1], expected.flatten(), atol=1e-5)
    assert main(["simulate", field, "--history", table, *options, "-o", more]) == 0
    assert pd.read_csv(more).iloc[:, 0].nunique() == 9

"""Two further peers, tuned on the true error like those of `peers`."""

import time
import warnings
from itertools import product
from math import comb

import faiss
import numpy as np
import pysindy
from peers import Candidates, smooth, windows
from sklearn.preprocessing import PolynomialFeatures


def faiss_knn(y: np.ndarray, t: np.ndarray) -> Candidates:
    """Savitzky-Golay derivatives, then the mean over a flat FAISS search of all samples."""
    for window, k in product(windows(len(t)), (4, 16, 64, 256)):
        start = time.perf_counter()
        x, v = smooth(y, t, window)
        index = faiss.IndexFlatL2(x.shape[1])
        index.add(x)

        def predict(q: np.ndarray, index=index, v=v, k=k) -> np.ndarray:
            return sum(v[rows] for rows in index.search(q, k)[1].T) / k

        yield f"window={window} k={k}", predict, time.perf_counter() - start


def weak_sindy(y: np.ndarray, t: np.ndarray) -> Candidates:
    """PySINDy's weak form, with the libraries, thresholds and size limit of `peers.sindy`.

    Test functions of three widths cover each trajectory about four times over.
    """
    dim, m = y.shape[-1], len(t)
    if dim > 128:
        return
    degrees = [d for d in (1, 2, 3, 5) if comb(dim + d, d) <= 300][-3 if dim < 10 else -1 :]
    thresholds = (0.0, 0.02, 0.1) if dim < 10 else (0.0, 0.05)
    reaches = sorted({min(reach, 0.4 * m) for reach in (8, 20, 50)})  # in samples, to each side
    for reach, degree, threshold in product(reaches, degrees, thresholds):
        start = time.perf_counter()
        np.random.seed(0)  # noqa: NPY002  PySINDy places its test functions with the global state
        library = pysindy.WeakPDELibrary(
            pysindy.PolynomialLibrary(degree),
            spatiotemporal_grid=t,
            H_xt=reach * (t[1] - t[0]),
            K=max(round(2 * m / reach), 8),
        )
        with warnings.catch_warnings(action="ignore"):
            model = pysindy.SINDy(pysindy.STLSQ(threshold), library).fit(list(y), t=t)
        terms = PolynomialFeatures(degree).fit(y[0])  # the same terms, evaluated faster

        def predict(q: np.ndarray, terms=terms, weights=model.optimizer.coef_) -> np.ndarray:
            return terms.transform(q) @ weights.T

        setting = f"reach={reach:g} degree={degree} threshold={threshold}"
        yield setting, predict, time.perf_counter() - start

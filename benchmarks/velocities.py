"""`fit_velocities` on 2,000 points at 10% noise, beside kernel ridge tuned on the truth."""

from statistics import geometric_mean

import numpy as np
from cases import allen_cahn, firing_rate_network, pendulum, van_der_pol, van_der_pol_chain
from measure import options
from scipy.linalg import eigh
from sklearn.metrics.pairwise import rbf_kernel

import torchvf


def in_a_box(f, dim):
    return lambda seed: (x := np.random.default_rng(seed).uniform(-2, 2, (2000, dim)), f(x))


def bump(x):
    push = 2 * np.exp(-4 * ((x - 0.4) ** 2).sum(1))
    return np.stack([x[:, 1], push - x[:, 0] - 0.2 * x[:, 1]], 1)


CASES = {
    "van-der-pol-2": in_a_box(van_der_pol, 2),
    "pendulum-2": in_a_box(pendulum, 2),
    "bump-2": in_a_box(bump, 2),
    "van-der-pol-10": van_der_pol_chain(10).probes,
    "rate-network-10": firing_rate_network(10).probes,
    "rate-network-10-box": in_a_box(firing_rate_network(10).f, 10),
    "van-der-pol-50": van_der_pol_chain(50).probes,
    "rate-network-50": firing_rate_network(50).probes,
    "allen-cahn-50": allen_cahn(50).probes,
}


def kernel_guesses(x, v, probes):
    """Gaussian kernels on 1,000 centres, at each width and ridge."""
    for width in (0.25, 0.5, 1, 2, 4, 8):
        gamma = 0.5 / (width**2 * x.var(0).sum())
        values, vectors = eigh(rbf_kernel(x[:1000], gamma=gamma))
        whiten = vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
        design, query = (rbf_kernel(a, x[:1000], gamma) @ whiten for a in (x, probes))
        strengths, axes = eigh(design.T @ design)
        for ridge in 10.0 ** np.arange(-6, 2):
            yield query @ (axes @ (axes.T @ (design.T @ v) / (strengths + ridge)[:, None]))


def main():
    args, ratios = options(__doc__, CASES).parse_args(), {}
    for name in args.cases:
        (x, v), (probes, truth) = CASES[name](2 * args.seed), CASES[name](2 * args.seed + 1)
        v = v + 0.1 * np.sqrt((v**2).mean()) * np.random.default_rng(0).standard_normal(v.shape)
        peer = min(np.linalg.norm(guess - truth) for guess in kernel_guesses(x, v, probes))
        for kind in args.fields:
            guess = getattr(torchvf, kind)().fit_velocities(x, v)(probes).numpy()
            ratios.setdefault(kind, []).append(np.linalg.norm(guess - truth) / peer)
            print(f"{name}, {kind}: {ratios[kind][-1]:.2f} of the peer's error", flush=True)
    for kind, each in ratios.items():
        print(f"{kind}: {geometric_mean(each):.2f}")


if __name__ == "__main__":
    main()

"""Field errors of warm and cold networks after a user's own loop, under ordinary optimisers.

The loop takes batches of 32 windows of two Runge-Kutta steps, from noisy starts, at a constant
rate. All seeds, starts and optimisers of one architecture and system train side by side under
`torch.vmap`, which changes nothing as these optimisers treat each weight alone.
"""

import argparse
from copy import deepcopy
from functools import partial
from itertools import pairwise, product

import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.optim import SGD, Adam, RMSprop

import torchvf
from torchvf import systems
from torchvf.numerics.stepping import rk4_step

SYSTEMS = ("van_der_pol", "pendulum", "lotka_volterra", "lorenz")
OPTIMISERS = [(Adam, 1e-3), (RMSprop, 1e-3), (Adam, 1e-2), (RMSprop, 1e-2), (SGD, 1e-2)]
WINDOW = torch.tensor([0, 4, 8])


def plain(activation, *widths):
    def build(field):
        sizes = pairwise([field.dim, *widths, field.dim])
        return nn.Sequential(*[m for size in sizes for m in (nn.Linear(*size), activation())][:-1])

    return build


class Residual(nn.Module):
    def __init__(self, field):
        super().__init__()
        self.first, self.last = nn.Linear(field.dim, 64), nn.Linear(64, field.dim)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden + self.block(hidden))


ARCHITECTURES = {
    "tanh-64": plain(nn.Tanh, 64),
    "tanh-2x128": plain(nn.Tanh, 128, 128),
    "softplus-2x64": plain(nn.Softplus, 64, 64),
    "relu-3x64": plain(nn.ReLU, 64, 64, 64),
    "residual": Residual,
    "MLP": torchvf.MLP,
}


def train(nets, y, t, x, v, marks):
    """Field errors ``(marks, optimisers, nets)``; a network that has blown up has infinity."""
    copies = [stack_module_state(nets)[0] for _ in OPTIMISERS]
    optimisers = [k(c.values(), rate) for (k, rate), c in zip(OPTIMISERS, copies, strict=True)]
    call = torch.vmap(partial(functional_call, nets[0]))
    generator, step, errors = torch.Generator().manual_seed(0), t[WINDOW[1]].float(), []
    for count in range(marks[-1] + 1):
        weights = {name: torch.cat([c[name] for c in copies]) for name in copies[0]}
        many = len(nets) * len(copies)
        if count in marks:
            misses = call(weights, x.expand(many, -1, -1)).detach() - v
            errors.append((misses.norm(dim=(1, 2)) / v.norm()).nan_to_num(torch.inf, torch.inf))
        sizes = len(y), len(t) - int(WINDOW[-1])
        run, first = (torch.randint(size, (32, 1), generator=generator) for size in sizes)
        start, *targets = y[run, first + WINDOW].float().unbind(1)
        state, loss = start.expand(many, -1, -1), 0
        for target in targets:
            state = rk4_step(lambda x, w: call(w, x), state, step, [weights] * 3)
            loss = loss + (state - target).square().mean((1, 2)).sum() / len(WINDOW)
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    return torch.stack(errors).unflatten(1, (len(copies), len(nets)))


def compare(architecture, name, seeds, marks, teach=torchvf.warm_start):
    """Errors ``(marks, optimisers, seeds)`` from a warm start, and from a cold one."""
    system = getattr(systems, name)()
    y, t, _ = system.sample(30, 100, noise=0.02)
    x = system.sample(30, 20, noise=0, seed=1).y.flatten(0, 1).float()
    field, cold = torchvf.SmoothField().fit(y, t), []
    for seed in range(seeds):
        torch.manual_seed(seed)
        cold.append(ARCHITECTURES[architecture](field))
    warm = [teach(deepcopy(net), field) for net in cold]
    return train(warm + cold, y, t, x, system.field(x).float(), marks).chunk(2, -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", nargs="+", default=list(ARCHITECTURES))
    parser.add_argument("--systems", nargs="+", default=SYSTEMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1000])
    given = parser.parse_args()
    print("warm / cold, in percent:", *(f"{kind.__name__} {rate}" for kind, rate in OPTIMISERS))
    leads, losses = [], []
    for case in product(given.architectures, given.systems):
        warm, cold = compare(*case, given.seeds, given.steps)
        leads.append((cold / warm).log().mean(-1))
        losses.append(warm.amin(-1) > cold.amax(-1))  # every warm seed is behind every cold one
        for steps, *row in zip(given.steps, warm, cold, losses[-1], strict=True):
            cells = (
                f"{100 * a.median():6.1f} /{100 * b.median():6.1f}{'!' if lost else ' '}"
                for a, b, lost in zip(*row, strict=True)
            )
            print(f"{case[0]:14}{case[1]:15}{steps:5}", *cells, flush=True)
    finite = torch.stack(leads).nan_to_num(torch.nan, torch.nan, torch.nan)
    print("geometric mean of cold over warm:", finite.nanmean(0).exp(), sep="\n")
    print("cases in which warm is worse beyond the spread:", sum(losses), sep="\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

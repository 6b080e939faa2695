"""Which parameters and hidden states the data leave open."""

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torchvf.data.layout import listed
from torchvf.estimators.parametric.laws import Law
from torchvf.inference.parameters import Fit

SILENT = 0.3  # of the prior's spread: an error this large is the prior's, and not the data's
VAGUE = 0.5  # of a value: with such an error its size is unknown ...
INFLATED = 100.0  # ... for others' sake, if knowing them would cut its variance this many times
EXACT = 1e9  # such a factor is a symmetry of the equations, however clean the data are
LINKED = 0.2  # correlation; among n that only count together it is 1 / (n − 1)


def errors_and_notes(law: Law, fit: Fit) -> tuple[Tensor, list[str]]:
    """Standard errors ``(P,)``, infinite where the data set none, and what to say of them."""
    count = len(law.parameters)
    covariance = fit.covariance()[:count, :count]
    values, spread = fit.parameters.values[:count], fit.parameters.spread[:count]
    errors = covariance.diagonal().sqrt().nan_to_num(torch.inf)
    correlation = (covariance / errors / errors[:, None]).nan_to_num()
    inflation = torch.linalg.pinv(correlation, rtol=1e-15, hermitian=True).diagonal()
    is_open = (errors > SILENT * spread) | (inflation > EXACT)
    is_tied = is_open | ((errors > VAGUE * values.abs()) & (inflation > INFLATED))
    links = (correlation.abs() > LINKED) & is_tied & is_tied[:, None]
    labels = torch.tensor(connected_components(links.numpy(force=True))[1]).to(is_tied.device)
    is_open, notes = torch.isin(labels, labels[is_open]), []
    for label in labels[is_tied].unique():
        names = [name for name, own in zip(law.parameters, labels, strict=True) if own == label]
        if len(names) > 1:
            notes.append(
                f"The data cannot tell {listed(names, len(names))} apart: put a known value for "
                "one of them in the model, or measure more."
            )
        elif is_open[labels == label].all():
            notes.append(f"The data do not determine {names[0]!r}.")
    return errors.masked_fill(is_open, torch.inf), notes


def unread(law: Law, fit: Fit) -> Tensor:
    """``(K,)``: the hidden states that no equation reads, like the recovered in an epidemic."""
    is_read = fit.linear.flow.generator.flatten(0, 2).any(0)
    return ~is_read & (torch.arange(len(is_read), device=is_read.device) >= law.measured)

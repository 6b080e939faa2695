"""Who drives whom: a field's slopes on its data, as a table."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchvf.fields.pointwise import Pointwise
from torchvf.model.readings import user_columns
from torchvf.model.slopes import slot_slopes, sparse_part
from torchvf.numerics.windows import thin

if TYPE_CHECKING:
    import pandas as pd

STATES = 256  # at which slopes are read ...
CELLS = 2**24  # ... or as many as give this many slopes
MAX_DENSE = 1024  # columns, if each may drive all others


@torch.no_grad()
def links(field: Pointwise) -> "pd.DataFrame":
    """See `Field.links`."""
    import pandas as pd

    layout, chart, envelope = field.layout, field.chart, field.envelope
    part = sparse_part(field.get_submodule("model")) if "model" in field._modules else None
    part = None if chart.is_warped or "directions" in field._modules else part
    if part is None and field.dim > MAX_DENSE:
        raise ValueError(
            f"this field has no sparse laws, so each of its {field.dim:,} columns drives all "
            f"others; a table of such links is limited to {MAX_DENSE:,} columns"
        )
    count = len(part.slots.sources) if part else field.dim**2
    rows = thin(len(envelope.points), min(STATES, CELLS // count))
    x = chart.decode(envelope.points[rows])
    u = envelope.inputs[rows] * chart.input_scale + chart.input_centre
    if part:
        columns = torch.cat(
            [user_columns(chart), field.dim + torch.arange(u.shape[1], device=u.device)]
        )
        targets, sources = columns[part.slots.outputs], columns[part.slots.columns]
        sizes = chart.decode_change(torch.ones_like(envelope.points[:1])).abs()[0]
        sizes = torch.cat([sizes, chart.input_scale])
        slopes = (
            slot_slopes(part, envelope.arguments(chart)[rows])
            * (sizes[targets] / sizes[sources])[:, None]
        )
        pairs, inverse = torch.stack([targets, sources]).unique(dim=1, return_inverse=True)
        slopes = slopes.new_zeros(pairs.shape[1], len(rows)).index_add_(0, inverse, slopes)
    else:
        slopes = _dense_slopes(field, x, u)
        pairs = slopes.ne(0).any(0).nonzero().T
        slopes = slopes[:, pairs[0], pairs[1]].T
    deviations = torch.cat([x, u], 1).std(0)
    speeds = field(x, u=u if u.shape[1] else None, pull=False).square().mean(0).sqrt()
    sizes = slopes.square().mean(1).sqrt()
    strengths = sizes * deviations[pairs[1]] / speeds[pairs[0]]
    names = pd.Index([*layout.names, *layout.input_names])
    table = {"source": names[pairs[1].tolist()], "target": names[pairs[0].tolist()]}
    numbers = {"slope": slopes.mean(1), "rms_slope": sizes, "strength": strengths.nan_to_num(0, 0)}
    frame = pd.DataFrame(
        table | {name: values.numpy(force=True) for name, values in numbers.items()}
    )
    return frame[frame.source != frame.target].reset_index(drop=True)


def _dense_slopes(field: Pointwise, x: Tensor, u: Tensor) -> Tensor:
    """``(B, D, D + U)``."""
    if not u.shape[1]:
        return field.jacobian(x, pull=False)
    driven = torch.func.jacrev(lambda u: field(x, u=u, pull=False).sum(0))(u).transpose(0, 1)
    return torch.cat([field.jacobian(x, u=u, pull=False), driven], 2)

"""From laws to the term that a field keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchvf.estimators.wide.laws import Law, table
from torchvf.estimators.wide.sample import Space
from torchvf.model.forms import OUTER
from torchvf.model.local import Local
from torchvf.model.readings import Slots


def slots_of(laws: Sequence[Law], space: Space) -> Slots:
    """Law by law, then slot by slot, then member by member."""
    parts = [
        (
            law.outputs.expand_as(law.sources),
            law.sources,
            law.centre[:, None],
            1 / law.scale[:, None],
        )
        for law in laws
    ]
    flat = ([part.flatten() for part in torch.broadcast_tensors(*own)] for own in parts)
    outputs, sources, centres, gains = map(torch.cat, zip(*flat, strict=True))
    return Slots(
        readings=space.readings,
        outputs=outputs,
        sources=sources,
        centres=centres[:, None],
        gains=gains[:, None],
    )


def local_term(laws: Sequence[Law], space: Space) -> Local:
    slots, values = slots_of(laws, space), table(laws, [law.values.T for law in laws])
    degree = max(1, *(len(term) for law in laws for term in law.form.terms))
    factors, products, weights = [], [], [slots.sources.new_zeros(3, 0)]
    first_slot, first_unit = 1, 1 + len(slots.sources)
    sizes, numbers = (
        torch.empty_like(values[:, :1]),
        torch.empty_like(slots.sources.new_zeros(len(values))),
    )
    for number, law in enumerate(laws):
        members = torch.arange(len(law)).to(law.outputs)
        atoms: dict[int | None, Tensor] = {None: 0 * members}
        atoms |= {slot: first_slot + slot * len(law) + members for slot in range(len(law.sources))}
        atoms |= {~h: first_unit + i * len(law) + members for i, h in enumerate(law.form.units)}
        for p, (unit, product) in enumerate(law.form.parameters):
            read = [atoms[atom] for atom in [*product, *[None] * degree][:degree]]
            places = law.outputs * values.shape[1] + p
            if unit == OUTER:
                factors.append(torch.stack(read))
                products.append(places)
            else:
                weights.append(
                    torch.stack([atoms[~unit] - 1 - len(slots.sources), read[0], places])
                )
        first_slot, first_unit = (
            first_slot + law.sources.numel(),
            first_unit + len(law.form.units) * len(law),
        )
        sizes[law.outputs], numbers[law.outputs] = law.gains(space.chart)[:, 0], number
    return Local(
        coefficients=values,
        sizes=sizes,
        factors=torch.cat(factors, 1),
        products=torch.cat(products),
        weights=torch.cat(weights, 1),
        laws=numbers,
        slots=slots,
        units=first_unit - 1 - len(slots.sources),
    )

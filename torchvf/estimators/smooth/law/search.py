"""Finding short equations that explain the data as well as the best flexible fit does."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import torch

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.discovery import SHORT
from torchvf.estimators.smooth.law.completion import Proposal
from torchvf.estimators.smooth.law.equation import Effect, Integrals, Regression, best_equation
from torchvf.estimators.smooth.law.fit import Law, Shooting, loosened, redundancy
from torchvf.estimators.smooth.law.forms import all_forms, user_forms
from torchvf.estimators.smooth.law.runs import joined
from torchvf.estimators.smooth.scores import EXACT, Scores
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH, SLACK, Linearised
from torchvf.inference.validation import Validation
from torchvf.model.symbolic import user_values

MIN_NODES = 10
MAX_TERMS = 9  # in one equation
NODES_PER_TERM = 4  # with fewer, a search finds equations in the noise
FEW_CELLS = 2400  # nodes times columns: up to this, the search runs on all the data
SAMPLE_CELLS = 1200  # and beyond it on this many, where a polynomial is known to fit
RUN = 96  # nodes in a window, where the data are few
LOOSE = 1.0  # the slack of a first round in which the other equations are known only roughly
ROUNDS = 3
MIN_HELD = 4  # windows: fewer cannot tell a better field from a luckier one
OUTLINE = 10  # independent observations that what a law lacks is taken to amount to
MAX_REST = 0.05  # of a velocity: a law that leaves less to a better field still sums it up
SPARE_TERMS = 10  # low monomials that each equation may gain from all the data


def propose_law(
    prepared: Prepared, rival: Candidate, rollouts: Validation, terms: Sequence[str] = ()
) -> Proposal | None:
    """The best law, unless it plainly loses to ``rival``. ``terms`` are the user's candidates."""
    if terms and len(prepared.noise) > MAX_WIDTH:
        raise ValueError(
            f"terms= takes at most {MAX_WIDTH} columns, got {len(prepared.noise)}; for known "
            "equations in more, use ParametricField"
        )
    if len(prepared.noise) > MAX_WIDTH or prepared.nodes.count < MIN_NODES:
        return None
    search = Search(prepared, rival, terms)
    law, linear = search.best()
    if not law.pieces:
        return None
    trial = Candidate(search.without_held(law), ())  # type: ignore[arg-type]  # scores read `part`
    floor, wins = search.shooting.floor, None
    is_white = redundancy(linear, floor) == 1 and linear.misfit().median() < EXACT
    if not is_white and len(prepared.held) >= MIN_HELD:
        wins = not _is_beaten(trial, rival, Scores(prepared, rollouts))
    is_near = not search.is_plain and _rest(law, rival, linear) < MAX_REST
    if wins is False and is_near:
        law, linear = search.outline(law, linear)
        is_near = _rest(law, rival, linear) < MAX_REST
    if wins is False and not is_near:
        return None
    shooting = replace(search.shooting, redundancy=redundancy(linear, floor))
    spare = [form for form in search.forms[:SPARE_TERMS] if form.shape == "1"]
    whole = None if search.is_ample else prepared.nodes
    return Proposal(
        law, trial.model, spare * is_white, rival, shooting, linear, whole, wins, is_near
    )


def _is_beaten(law: Candidate, rival: Candidate, scores: Scores) -> bool:
    """On the held-out nodes: in likelihood, or by rollouts where those are rough."""
    if scores.more_likely(rival, law):
        return True
    return scores.is_rough(law) and scores.rollouts.beats(rival.model, law.model)


def _rest(law: Law, rival: Candidate, linear: Linearised) -> float:
    """The largest share of a column's velocity by which the two differ."""
    arguments = linear.nodes.arguments(linear.model.chart)[linear.nodes.valid]
    velocity = rival.velocity(arguments)
    return float(((law.part(arguments) - velocity).norm(dim=0) / velocity.norm(dim=0)).max())


class Search:
    """On all the nodes where they are few, and otherwise on a sample of the training nodes."""

    def __init__(self, prepared: Prepared, rival: Candidate, terms: Sequence[str]) -> None:
        self.prepared, self.rival, self.chart = prepared, rival, prepared.user_chart
        layout, width = prepared.rest.data.layout, len(prepared.noise)
        self.is_ample = prepared.train.count * width > FEW_CELLS
        self.is_plain = all(part.extrapolates for part in rival.parts) and not self.chart.is_warped
        self.is_polynomial = self.is_ample and self.is_plain and not (terms or layout.periods)
        if self.is_ample:
            cells = SAMPLE_CELLS if self.is_polynomial else FEW_CELLS
            self.nodes = prepared.train.thinned(cells // width)
        else:
            self.nodes = joined(prepared.nodes, prepared.chart, RUN)
        self.shooting = Shooting.of(prepared, rival.velocity)
        values = user_values(self.chart, self.nodes.arguments(prepared.chart)[self.nodes.valid])
        self.forms = all_forms(values, layout.periods) + user_forms(terms, layout, values)
        self.empty = Law([[]] * width, self.chart, (*layout.names, *layout.input_names))

    def best(self) -> tuple[Law, Linearised]:
        """The best law on the search's nodes, and its paths."""
        model = replace(self.shooting.model, slack=SLACK if self.is_polynomial else LOOSE)
        if not self.is_polynomial:
            model = loosened(Linearised(model, self.nodes)).model
        law, linear, least = self.empty, Linearised(model, model.on_paths(self.nodes)), inf
        for _ in range(1 if self.is_polynomial else ROUNDS):
            start = loosened(linear)
            if not start.misfit().isfinite().all():
                break
            proposal = self._proposed(start, law)
            if proposal.forms == law.forms or self._is_hopeless(proposal, start):
                break
            proposal, paths, cost = self.shooting.fitted(proposal, start)
            if not cost < least:
                break
            is_first, law, linear, least = not law.pieces, proposal, paths, cost
            if is_first and self._discount(linear):
                least = inf
        return law, linear

    def outline(self, law: Law, linear: Linearised) -> tuple[Law, Linearised]:
        """Of a law known to lack something, without the terms that only stand in for that."""
        self.shooting = replace(
            self.shooting, redundancy=max(float(linear.counts.sum()) / OUTLINE, 1)
        )
        law, linear, _ = self.shooting.fitted(self._proposed(linear, law), linear)
        return law, linear

    def without_held(self, law: Law) -> Law:
        """The law as the training nodes alone would have it."""
        train = self.prepared.train
        if self.is_ample or train is self.prepared.nodes:
            return law
        return self.shooting.step(law, self.shooting.along(law, train))[0]

    def _is_hopeless(self, law: Law, linear: Linearised) -> bool:
        """Whether even long equations stay far from a rival that ample data have set."""
        is_long = max(map(len, law.equations)) > SHORT
        return self.is_ample and is_long and _rest(law, self.rival, linear) > MAX_REST

    def _discount(self, linear: Linearised) -> bool:
        """Count fewer observations if the misses are alike, and not only for want of a term."""
        floor = self.shooting.floor
        if (own := redundancy(linear, floor)) == 1:
            return False
        flexible = redundancy(self.rival.linearised(self.nodes, self.prepared), floor)
        self.shooting = replace(self.shooting, redundancy=min(own, flexible))
        return True

    def _proposed(self, linear: Linearised, law: Law) -> Law:
        """Each column's best equation in turn, beside the others' as they then stand."""
        integrals, equations = (
            Integrals(linear, self.chart, self.forms, law.pieces),
            list(law.equations),
        )
        if law.pieces:
            effects = [integrals.effect(pieces, k) for k, pieces in enumerate(equations)]
        else:
            impulses = linear.integrals(self.rival.velocity)
            effects = [Effect(own, impulses[..., :0]) for own in torch.unbind(impulses, -1)]
        most = min(MAX_TERMS, self.nodes.count // NODES_PER_TERM)
        for k, earlier in enumerate(equations):
            regression = Regression(
                linear, effects, k, self.shooting.floor, self.shooting.redundancy
            )
            equations[k] = best_equation(regression, integrals, earlier, most, self.is_polynomial)
            effects[k] = integrals.effect(equations[k], k)
        return replace(law, equations=equations)

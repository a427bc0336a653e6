"""Decides from the trace alone which update each site gets.

A site has a closed-form block when its prior is of the right family and the program does nothing
with it but feed the slots that the block knows. Every other continuous site moves by gradient.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from contim_ppl.building.curves import SigmoidCurve, SparseGP
from contim_ppl.building.terms import Slots
from contim_ppl.inference.tracing.dataflow import Source, evaluate, sites_of, steps_of
from contim_ppl.inference.tracing.graph import GAMMA_FAMILIES, Graph
from contim_ppl.inference.tracing.linearity import factor_index
from contim_ppl.inference.tracing.program import Program, UnsupportedModelError
from contim_ppl.support.arrays import Array, namespace

WEIGHT_SLOTS = ("scale", "sender", "receiver", "pair")
RHYTHM = -1  # stands for a term's number where a curve is the rhythm
_NEGLIGIBLE = 1e-3  # prior probability of a negative kernel site, which the log scale leaves out


class Binding(NamedTuple):
    """A Gamma site as one factor of a slot.

    Attributes:
        places: The site's flat entry for each of the slot's, or its size where it has none there.
            None if the slot has the site's entries in their order.
    """

    site: str
    term: int
    slot: str
    shape: tuple[int, ...]
    places: np.ndarray | None

    def gather(self, value: Array, draws: tuple[int, ...] = ()) -> Array:
        """A site's value, with leading axes `draws`, in the slot's shape."""
        if self.places is None:
            return value.reshape(draws + self.shape)
        xp, flat = namespace(value), value.reshape(*draws, -1)
        return xp.concatenate([flat, xp.ones((*draws, 1), flat.dtype)], axis=-1)[..., self.places]

    def scatter(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The transpose of `gather`."""
        if self.places is None:
            return values.reshape(shape)
        size = int(np.prod(shape))
        return np.bincount(self.places.ravel(), values.ravel(), size + 1)[:size].reshape(shape)

    @property
    def entries(self) -> np.ndarray:
        """`places`, written out."""
        return (
            np.arange(np.prod(self.shape)).reshape(self.shape)
            if self.places is None
            else self.places
        )


@dataclasses.dataclass
class CurveSite:
    """A `SparseGP` site: the terms it shapes, and the sites among its kernel's leaves."""

    terms: list[int]
    hypers: dict[int, str]


class Plan:
    """The blocks of a program.

    Attributes:
        graph: What the program computes.
        bindings: For each Gamma site with a closed-form block, the slots that it feeds.
        curves: The sites with a Pólya-Gamma block.
        shapes_of: For a Gamma site, the site that is its shape or rate or both, and which.
        labels: The label site, and `label_probs` the Dirichlet site of their probabilities.
        gradient: The remaining latent sites.
        stepped: Those of them in which the density may jump.
        moving_slots: The (term, slot) pairs that depend on those.
        other_slots: The pairs that have a factor besides closed-form sites, be it only a constant.
        moving_priors: The closed-form sites whose priors depend on gradient sites.
    """

    def __init__(self, program: Program) -> None:
        self.program, outline = program, program.outline
        self.specs = tuple(term.spec for term in outline.process.terms)
        self.shapes = {name: shape.shape for name, shape in program.shapes.items()}
        self.graph = graph = Graph(program)
        self._uses: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        for place, sites in self._places():
            for name in sites:
                self._uses[name].append(place)

        self.labels, self.label_probs = self._find_labels()
        self.curves = {name: site for name in self.shapes if (site := self._as_curve(name))}
        self.bindings = self._find_bindings()
        self.shapes_of = {name: hyper for name in self.bindings if (hyper := self._shape_of(name))}
        self.hypers = [name for site in self.curves.values() for name in site.hypers.values()]
        self.hypers += [name for name, _ in self.shapes_of.values()]
        closed = {*self.curves, *self.bindings, *self.hypers, self.labels, self.label_probs}
        self.gradient = [name for name in self.shapes if name not in closed]
        parameters = [density.parameters for density in graph.densities.values()]
        steps = steps_of([graph.terms, parameters])
        self.stepped = [name for name in self.gradient if name in steps]

        self.moving_slots, self.other_slots = set(), set()
        for term, slot, sites in self._slots():
            if sites.intersection(self.gradient):
                self.moving_slots.add((term, slot))
            if not sites or (term, slot) in self.moving_slots or self._has_rest(term, slot):
                self.other_slots.add((term, slot))
        self.moving_priors = [
            name
            for name in [*self.bindings, *self.hypers]
            if graph.parents(name).intersection(self.gradient)
        ]
        self._refuse_the_rest()

    def feeding(self, terms: list[int]) -> set[str]:
        """The sites that some terms depend on, directly or through other sites' priors."""
        found: set[str] = set()
        fresh = set(sites_of([self.graph.terms[term] for term in terms]))
        while fresh:
            found |= fresh
            fresh = set().union(*map(self.graph.parents, fresh)) - found
        return found

    def _curve(self, term: int) -> Any:
        return self.graph.rhythm if term == RHYTHM else self.graph.terms[term].curve

    def _slots(self) -> Iterator[tuple[int, str, frozenset[str]]]:
        for term, slots in enumerate(self.graph.terms):
            for slot, value in zip(Slots._fields, slots, strict=True):
                if value is not None:
                    yield term, slot, sites_of(value)
        if self.graph.rhythm is not None:
            yield RHYTHM, "curve", sites_of(self.graph.rhythm)

    def _places(self) -> Iterator[tuple[tuple[Any, ...], frozenset[str]]]:
        for term, slot, sites in self._slots():
            yield ("slot", term, slot), sites
        for name in self.program.outline.sites:
            yield ("density", name), self.graph.parents(name)
        yield ("labels",), sites_of(self.graph.labels)

    def _is(self, name: str, *families: type) -> bool:
        outline = self.program.outline
        return outline.is_plain(name) and type(outline.prior(name)) in families

    def _is_hyper(self, name: str, places: list[tuple[Any, ...]]) -> bool:
        """Whether a site has a prior on single numbers, fixed bounds, and these uses alone."""
        density = self.graph.densities[name]
        is_simple = density.below_zero is not None and not sites_of(density.bounds)
        return is_simple and self._uses[name] == places

    def _is_positive(self, name: str) -> bool:
        below_zero = self.graph.densities[name].below_zero
        return not below_zero.sites and bool(np.all(evaluate(below_zero, {}) < _NEGLIGIBLE))

    def _find_labels(self) -> tuple[str | None, str | None]:
        if self.graph.labels is None:
            return None, None
        values, probs = self.graph.labels
        name = values.same_as
        if (
            name is None
            or not self._is(name, dist.CategoricalProbs)
            or self._uses[name] != [("labels",)]
            or self.graph.parents(name) != probs.sites
        ):
            raise UnsupportedModelError(
                f"The labels {sorted(values.sites) or '(fixed by the program)'} must be a latent "
                "Categorical(probs) site that only Labels(values, probs) uses. See sample_labels."
            )
        if probs.sites and (
            probs.same_as is None
            or not self._is(probs.same_as, dist.Dirichlet)
            or self._uses[probs.same_as] != [("density", name), ("labels",)]
            or self.graph.parents(probs.same_as)
            or self.graph.densities[name].parameters[0].same_as != probs.same_as
        ):
            raise UnsupportedModelError(
                f"The label probabilities come from {sorted(probs.sites)}. They must be constant, "
                "or a Dirichlet site with a constant concentration that only the labels use, "
                "and the same in the labels' site as in Labels(values, probs)."
            )
        return name, probs.same_as

    def _as_curve(self, name: str) -> CurveSite | None:
        places = self._uses[name]
        if not self._is(name, SparseGP) or not places or any(p[-1] != "curve" for p in places):
            return None
        if any(place[0] != "slot" for place in places):
            return None
        terms = [place[1] for place in places]
        curve = self._curve(terms[0])
        if not isinstance(curve, SigmoidCurve) or curve.coefficients.same_as != name:
            return None
        if RHYTHM in terms and len(terms) > 1:
            return None
        if not all(_are_same(self._curve(term), curve) for term in terms[1:]):
            return None
        leaves = jax.tree.leaves(curve.kernel)
        hypers = {place: leaf.same_as for place, leaf in enumerate(leaves) if leaf.sites}
        batch = self.shapes[name][:-1]
        if len(set(hypers.values())) < len(hypers) or not all(
            hyper
            and self._is_hyper(hyper, places)
            and self._is_positive(hyper)
            and self.shapes[hyper] in ((), batch)
            for hyper in hypers.values()
        ):
            return None
        return CurveSite(terms, hypers)

    def _find_bindings(self) -> dict[str, list[Binding]]:
        candidates = [
            name
            for name in self.shapes
            if self._is(name, *GAMMA_FAMILIES)
            and self._uses[name]
            and all(p[0] == "slot" and p[-1] in WEIGHT_SLOTS for p in self._uses[name])
        ]
        bindings = {}
        for name in candidates:
            found = [self._bind(name, term, slot) for _, term, slot in self._uses[name]]
            own = [binding for binding in found if binding is not None]
            if len(own) == len(found) and _is_conjugate(own, int(np.prod(self.shapes[name]))):
                bindings[name] = own
        return bindings

    def _bind(self, name: str, term: int, slot: str) -> Binding | None:
        if (index := factor_index(getattr(self.graph.terms[term], slot), name)) is None:
            return None
        size = int(np.prod(self.shapes[name]))
        index = self.specs[term].expand(slot, np.where(index < 0, size, index))
        in_order = index.size == size and (index.ravel() == np.arange(size)).all()
        return Binding(name, term, slot, index.shape, None if in_order else index)

    def _has_rest(self, term: int, slot: str) -> bool:
        return slot != "curve" and getattr(self.graph.terms[term], slot).same_as is None

    def _shape_of(self, name: str) -> tuple[str, tuple[bool, bool]] | None:
        """The hyperparameter that can be updated with this site's weights integrated out."""
        parameters, sites = self.graph.densities[name].parameters, self.graph.parents(name)
        if len(sites) != 1 or len({b.term for b in self.bindings[name]}) < len(self.bindings[name]):
            return None
        (hyper,) = sites
        if any(p.sites and p.same_as != hyper for p in parameters):
            return None
        if not self._is_hyper(hyper, [("density", name)]):
            return None
        return hyper, (bool(parameters[0].sites), bool(parameters[1].sites))

    def _refuse_the_rest(self) -> None:
        for name in self.gradient:
            if self.program.outline.sites[name]["fn"].support.is_discrete:
                raise UnsupportedModelError(
                    f"Site {name!r} is discrete, and event labels are the only discrete sites "
                    "that have an update. Sum it out, or fix it with handlers.condition."
                )
        for name, source in self.graph.deterministic.items():
            if self.labels in sites_of(source):
                raise UnsupportedModelError(
                    f"Site {name!r} depends on the labels, whose draws are not kept. "
                    "Work it out from fit.labels instead."
                )
        if (RHYTHM, "curve") in self.moving_slots:
            raise UnsupportedModelError(
                f"The rhythm depends on {sorted(sites_of(self.graph.rhythm))}. It must be "
                "constant, or a SparseGP curve whose kernel takes constants or positive sites of "
                "its own."
            )


def _are_same(first: Any, second: Any) -> bool:
    """Whether two trees of sources are made of the same sites and the same constants."""

    def is_same(one: Source, other: Source) -> bool:
        if one.sites or other.sites:
            return one.same_as is not None and one.same_as == other.same_as
        return np.array_equal(*evaluate([one, other], {}))

    leaves, structures = zip(*map(jax.tree.flatten, (first, second)), strict=True)
    return structures[0] == structures[1] and all(map(is_same, *leaves))


def _is_conjugate(bindings: list[Binding], size: int) -> bool:
    """Whether the rate is linear in each of the site's entries.

    It may feed both ends of one term if each entry belongs to one node, since i is never j.
    """
    node_of = np.full(size + 1, -1)
    for term in {binding.term for binding in bindings}:
        own = [binding for binding in bindings if binding.term == term]
        if len(own) > 1 and [binding.slot for binding in own] != ["sender", "receiver"]:
            return False
        for binding in own if len(own) > 1 else []:
            node, entries = np.arange(binding.shape[0])[:, None], binding.entries
            node_of[entries] = np.where(node_of[entries] < 0, node, node_of[entries])
            if ((node_of[entries] != node) & (entries < size)).any():
                return False
    return True

"""The edge process: a NumPyro distribution over all the events of a window."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from contim_ppl.building.clocks import Clock
from contim_ppl.building.curves import Curve, SigmoidCurve
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.terms import Term, TermSpec
from contim_ppl.building.tick_order import order_within
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.distributions.simulation import MAX_EVENTS, Simulator, with_window
from contim_ppl.likelihood.compensator import expected_events
from contim_ppl.likelihood.exposure import Exposures, TermExposure
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.support.arrays import Array, padded


class Labels(NamedTuple):
    """The events' latent labels, for the clustered models.

    An event of the labelled background's component k has label k; any other event draws its label
    from `probs`. A trigger with label k excites through the labelled reply's component k.

    Attributes:
        values: A site `Categorical(probs)`, with one entry for each event, history included.
            That site and the process together give the exact joint density of events and labels.
        probs: A constant or a Dirichlet site, shape (K,).
    """

    values: Array
    probs: Array


class EdgeProcess(dist.Distribution):
    """A point process on the pairs of a network, whose rate is rhythm × the sum of some terms.

    Its value is an `EdgeEvents`.

    Args:
        events: Gives the nodes, the window, who is at risk, and the history.
        terms: Made by `background` and `excitation`.
        rhythm: A curve on a periodic clock that multiplies every term.
        labels: Needed if there are labelled terms.
    """

    support = constraints.dependent
    pytree_data_fields = ("terms", "rhythm", "labels")
    pytree_aux_fields = ("events",)

    def __init__(
        self,
        events: EdgeEvents,
        terms: Sequence[Term],
        *,
        rhythm: Curve | SigmoidCurve | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.events, self.terms, self.rhythm, self.labels = events, tuple(terms), rhythm, labels
        _check(self)
        super().__init__(validate_args=False)

    @property
    def rhythm_clock(self) -> Clock | None:
        """The rhythm's clock, if there is a rhythm."""
        return self.rhythm.clock if self.rhythm else None

    @property
    def rate(self) -> Rate:
        """The parameters as arrays of their full shapes."""
        return Rate(
            tuple(term.spec for term in self.terms),
            tuple(term.factors() for term in self.terms),
            self.rhythm_clock,
            self.rhythm and self.rhythm.values.reshape(-1),
            self.labels and self.labels.probs,
        )

    def log_prob(self, value: Any) -> Array:
        """Σ log rate − ∫ rate, exactly, over all pairs at risk in the window of `value`."""
        window, rate, labels = self.observed(value)
        log_sum = jnp.log(window.joint_rates(rate, labels).sum(axis=1)).sum()
        expected = expected_events(window.exposures(rate.rhythm), rate, labels)
        return log_sum + window.log_rhythm(rate) - sum(term.sum() for term in expected)

    def observed(self, value: Any) -> tuple["Window", Rate, Array]:
        """The window of a value, the rate in JAX and, if there are any, the one-hot labels."""
        rate = jax.tree.map(jnp.asarray, self.rate)
        if rate.rhythm is not None and rate.rhythm.dtype != np.float64:
            raise ValueError(
                "A rhythm cannot be integrated in float32. Call numpyro.enable_x64() first."
            )
        events = self.as_edges(value)
        if events.num_nodes > self.events.num_nodes:
            raise ValueError("These events have nodes that the process lacks. Build it from them.")
        window = _window_of(events, rate.specs, rate.rhythm_clock)
        if self.labels is None:
            return window, rate, None
        if len(self.labels.values) != len(events.t):
            raise ValueError("The labels are those of other events. Build the process from these.")
        return window, rate, jax.nn.one_hot(self.labels.values, len(rate.label_probs))[window.rows]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """One draw of the window's events.

        Under `jit`, and so under `Predictive` with several draws, the number of events must be
        fixed, so the result is `PaddedEvents`.
        """
        if sample_shape:
            raise ValueError("Draws differ in length, so take one at a time or use Predictive.")
        seed = jax.random.bits(key, (4,), np.uint32)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((seed, self))):
            return self.simulate(np.asarray(seed))
        return PaddedEvents.draw(self, seed)

    def simulate(self, seed: Any = 0, max_events: int = MAX_EVENTS) -> Any:
        """Draw the window's events exactly, given its history.

        Raises:
            ExplosionError: If there are more than `max_events`.
        """
        edges = _simulated(self.events, max_events, seed, self.rate, self.labels)
        return self._from_edges(with_window(self.events, edges))

    def as_edges(self, value: Any) -> EdgeEvents:
        """A value of this distribution as edges on the process's own nodes and timeline."""
        if not isinstance(value, EdgeEvents):
            raise TypeError(f"An EdgeProcess is over EdgeEvents, not {type(value).__name__}.")
        return value.aligned_to(self.events)

    def _from_edges(self, events: EdgeEvents) -> Any:
        return events


class PaddedEvents(NamedTuple):
    """Draws of events as arrays of a fixed length, as `Predictive` stacks them.

    Attributes:
        size: The number of events in each draw.
        sender: Node indices, padded with zeros. So is `receiver`.
        time_bits: Each float64 model time as two uint32, which JAX keeps whole in 32-bit mode.
    """

    size: Array
    sender: Array
    receiver: Array
    time_bits: Array

    @classmethod
    def draw(cls, process: EdgeProcess, seed: Array) -> "PaddedEvents":
        """Simulate inside a trace, with room for 20 times the observed events and 10,000 more."""
        events = process.events
        room = 20 * len(events) + 10_000

        def simulate(seed: Array, rate: Rate, labels: Labels | None) -> PaddedEvents:
            edges = _simulated(events, room, np.asarray(seed), rate, labels)
            sender, receiver, t = (padded(column, room) for column in edges)
            bits = t.view(np.uint32).reshape(room, 2)
            return cls(np.int32(len(edges.t)), np.int32(sender), np.int32(receiver), bits)

        ints = [jax.ShapeDtypeStruct(shape, np.int32) for shape in [(), (room,), (room,)]]
        shapes = cls(*ints, jax.ShapeDtypeStruct((room, 2), np.uint32))  # type: ignore[call-arg]
        arguments = seed, process.rate, process.labels
        return jax.pure_callback(simulate, shapes, *arguments, vmap_method="sequential")

    def unpack(self, events: EdgeEvents) -> list[EdgeEvents]:
        """Each draw as `EdgeEvents`, on the window and history that the model was given."""
        room = self.sender.shape[-1]
        times = np.ascontiguousarray(self.time_bits).view(np.float64)
        draws = zip(*(np.reshape(x, (-1, room)) for x in (*self[1:3], times)), strict=True)
        sized = zip(draws, np.ravel(self.size), strict=True)
        return [with_window(events, Edges(*draw).at(slice(size))) for draw, size in sized]


def _simulated(
    events: EdgeEvents, max_events: int, seed: Any, rate: Rate, labels: Labels | None
) -> Edges:
    rate = jax.tree.map(lambda x: np.asarray(x, np.float64), rate)
    simulator = Simulator(rate, RiskSet(events), np.random.default_rng(seed), max_events)
    return simulator.run(labels and np.asarray(labels.values)[: events.num_history]).edges


class Window:
    """What `log_prob` works out from the events alone."""

    def __init__(self, events: EdgeEvents, like: Rate) -> None:
        events, self.rows = order_within(events, like.tick)
        self.risk, self._like = RiskSet(events), like
        self.points = Edges.of(events).at(self.risk.scored)
        self._exposures = Exposures(like.specs, self.risk, like.rhythm_clock)

    def exposures(self, rhythm: Array) -> list[TermExposure]:
        """Each term's exposure under a rhythm, or with None under none."""
        return self._plain if rhythm is None else self._exposures.under(rhythm)

    def joint_rates(self, rate: Rate, labels: Array) -> Array:
        """Each event's rate from every term's components, shape (events, all components).

        With labels it is the rate of the event with its label, over that label's prior probability.
        """
        rates = self._point_rates.by_term(rate.factors, labels)
        for term, spec in enumerate(rate.specs):
            if spec.labelled and spec.relation is None:
                rates[term] *= labels[self.risk.scored] / rate.label_probs
        return jnp.concatenate(rates, axis=1)

    def log_rhythm(self, rate: Rate) -> Array:
        """Σ log rhythm over the events."""
        if rate.rhythm is None:
            return 0.0
        return jnp.log(rate.rhythm_at(self.points.t, self.risk.events.timeline)).sum()

    @cached_property
    def _point_rates(self) -> PointRates:
        return PointRates(self._like, self.risk, self.points, None)

    @cached_property
    def _plain(self) -> list[TermExposure]:
        return self._exposures.under(None)


@lru_cache(maxsize=2)
def _window_of(events: EdgeEvents, specs: tuple[TermSpec, ...], rhythm: Clock | None) -> Window:
    """The window of some events, kept so that tracing a program again costs nothing."""
    return Window(events, Rate(specs, (), rhythm))


def _check(process: EdgeProcess) -> None:
    events, terms = process.events, process.terms
    if not isinstance(events, EdgeEvents):
        raise TypeError(f"EdgeProcess takes EdgeEvents first, not {type(events).__name__}.")
    if not terms or not all(isinstance(term, Term) for term in terms):
        raise TypeError("EdgeProcess takes a list of terms from cp.background and cp.excitation.")
    names = [term.spec.name for term in terms]
    if len(set(names)) < len(names):
        raise ValueError(f"Two terms share a name: {names}. Give each its own name=.")
    for term in terms:
        ends = zip(("sender weights", "receiver weights"), term.slots[1:3], strict=True)
        sizes = {what: np.shape(weights) for what, weights in ends if weights is not None}
        sizes |= {"groups": (len(term.spec.groups),)} if term.spec.groups else {}
        for what, shape in sizes.items():
            if shape[:1] != (events.num_nodes,):
                raise ValueError(
                    f"The {what} of term {term.spec.name!r} have shape {shape}, but there are "
                    f"{events.num_nodes} nodes. Put the nodes on the first axis."
                )
    rhythm = process.rhythm
    if rhythm and (rhythm.clock.kind != "periodic" or rhythm.values.size != rhythm.clock.size):
        raise ValueError("The rhythm must be one curve on a periodic clock, outside any plate.")
    labelled = [term.spec for term in terms if term.spec.labelled]
    if not labelled and process.labels is None:
        return
    components = {spec.components for spec in labelled}
    if (
        process.labels is None
        or sorted(spec.relation is None for spec in labelled) != [False, True]
        or components != set(np.shape(process.labels.probs))
        or np.shape(process.labels.values) != events.t.shape
    ):
        raise ValueError(
            "Labels need one labelled background, one labelled reply, and labels=Labels(z, probs), "
            "with the same number of components in all three and one z for each of events.t."
        )
    if not events.directed:
        raise ValueError(
            "Labelled replies need a directed network. Use np_hp or relational for this one."
        )

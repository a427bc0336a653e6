"""Finds how a Gamma site reaches a slot when the program indexes or multiplies it on the way."""

import jax
import numpy as np
import numpyro.distributions as dist

from contim_ppl.inference.program import Program

GAMMA_FAMILIES = (dist.Gamma, dist.Exponential)


class Probe:
    """Finds by experiment whether a slot is entries of a site times something free of that site."""

    def __init__(self, program: Program) -> None:
        self._shapes, self._rng = program.shapes, np.random.default_rng(0)
        self._slots = jax.jit(
            lambda values, free: [
                term.slots._replace(curve=None) for term in program.run(values, free).process.terms
            ]
        )
        self._positive = [
            name for name in self._shapes if type(program.outline.prior(name)) in GAMMA_FAMILIES
        ]
        self._free = free_shapes(program, [n for n in self._shapes if n not in self._positive])

    def index(self, name: str, term: int, slot: str) -> np.ndarray | None:
        """The site's entry behind each of the slot's, or None if the slot is no such product."""
        shape, rng = self._shapes[name].shape, self._rng
        size = int(np.prod(shape))

        def ratio(value: np.ndarray) -> np.ndarray:
            values = {n: rng.uniform(0.5, 2, self._shapes[n].shape) for n in self._positive}
            free = {n: rng.normal(0, 0.1, free_shape) for n, free_shape in self._free.items()}
            top, base = (
                np.asarray(getattr(self._slots(values | {name: own}, free)[term], slot))
                for own in (value.reshape(shape), np.ones(shape))
            )
            with np.errstate(all="ignore"):
                return np.where((base == 0) & (top == 0), np.nan, top / base)

        found = np.nan_to_num(ratio(np.arange(size) + 2.0), nan=1, posinf=1, neginf=1)
        index = np.rint(np.clip(found, 1, size + 1)).astype(int) - 2
        index = np.where(index < 0, size, index)
        for power in (-12, 0, 12):
            trial = np.exp(rng.normal(power, 1, size))
            result, expected = ratio(trial), np.append(trial, 1)[index]
            if not (
                np.isclose(result, expected, 1e-9, 0) | (np.isnan(result) & (index == size))
            ).all():
                return None
        return index


def free_shapes(program: Program, names: list[str]) -> dict[str, tuple[int, ...]]:
    """The unconstrained shapes of those of these sites that are continuous."""
    supports = {name: program.outline.sites[name]["fn"].support for name in names}
    shapes = {name: program.shapes[name].shape for name in names}
    return {
        name: tuple(dist.biject_to(support).inverse_shape(shapes[name]))
        for name, support in supports.items()
        if not support.is_discrete
    }

"""Writes random programs from a grammar, as text so that a failing one can be read."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import contim_ppl as cp

NODES = 5
_KINDS = {  # of expression, with their odds
    **{"site": 5, "constant": 1, "index": 5, "mask": 2, "threshold": 1, "product": 4},
    **{"covariate": 1, "jit": 1, "rearranged": 3, "nonlinear": 2, "indexed by a site": 0.7},
}


def walk(name, length):
    """A positive random walk, sampled inside `scan`."""

    def step(level, _):
        level = numpyro.sample(name, dist.LogNormal(jnp.log(level) / 2, 0.3))
        return level, level

    return scan(step, 1.0, None, length=length)[1]


def within(handler, name, prior):
    with handler:
        return numpyro.sample(name, prior)


class Writer:
    """One program. Every expression is positive, and has the shape that was asked for.

    Attributes:
        culprit: The site for which it must be refused, if any.
    """

    def __init__(self, seed):
        self.rng, self.lines, self.sites, self.culprit = np.random.default_rng(seed), [], {}, None
        self._count = 0
        terms = [self.term("cp.background(", "calendar(events, 4)")]
        if self.chance(0.5):
            terms.append(self.term("cp.excitation(cp.relations.REPLY, ", "log_lag(events, 4)"))
        extras = [
            lambda: f"numpyro.factor('penalty', -jnp.sqrt({self.positive((3,), 1)}).sum())",
            lambda: f"numpyro.sample('seen', dist.Normal({self.positive((), 1)}, 9.0), obs=1.0)",
            lambda: f"numpyro.deterministic('kept', {self.positive((3,), 1)})",
        ]
        for extra in extras:
            if self.chance(0.15):
                self.lines.append(extra())
        process = f"cp.EdgeProcess(events, [{', '.join(terms)}])"
        self.lines.append(f"numpyro.sample('events', {process}, obs=events)")
        self.text = "\n    ".join(["def model(events):", *self.lines])

    def model(self):
        names = {"jax": jax, "jnp": jnp, "np": np, "numpyro": numpyro, "dist": dist, "cp": cp}
        names |= {"handlers": handlers, "walk": walk, "within": within, "Reparam": LocScaleReparam}
        exec(self.text, names)
        return names["model"]

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def name(self):
        self._count += 1
        return f"s{self._count}"

    def array(self, values):
        return f"np.array({np.round(values, 2).tolist()})"

    def flags(self, shape):
        return f"np.array({np.asarray(self.rng.random(shape) < 0.5).tolist()})"

    def term(self, call, clock):
        columns, clock = self.pick((), (2,)), f"cp.clocks.{clock}"
        slots = {"scale": self.positive(self.pick((), columns), 1)}
        if self.chance(0.4):
            kernel = f"cp.kernels.RBF({self.pick(lambda: 1.0, lambda: self.site(()))()}, 0.3)"
            slots["curve"] = name = self.name()
            self.lines.append(f"{name} = cp.sample_curve({name!r}, {clock}, {kernel})")
        elif "lag" in clock:
            slots["curve"] = f"cp.exponential_curve({clock}, {self.positive((), 1)})"
        slots["sender"] = self.positive((NODES, *columns), 2)
        if self.chance(0.6):
            is_shared = self.chance(0.4)
            slots["receiver"] = slots["sender"] if is_shared else self.positive((NODES,), 2)
        if self.chance(0.2):
            slots["pair"] = f"cp.same_group(np.arange({NODES}) % 2, {self.positive((), 1)})"
        return call + ", ".join(f"{slot}={value}" for slot, value in slots.items()) + ")"

    def sample(self, prior, shape=()):
        name = self.name()
        self.lines.append(f"{name} = numpyro.sample({name!r}, {prior}.expand({shape}))")
        return name

    def site(self, shape):
        """A positive site: a new one, or one that is already in use."""
        if shape in self.sites and self.chance(0.3):
            return self.pick(*self.sites[shape])
        priors = [
            *[lambda: "dist.Gamma(3.0, 2.0)"] * 8,
            lambda: "dist.Exponential(0.7)",
            lambda: "dist.Gamma(400.0, 10.0)",
            lambda: "dist.LogNormal(3.0, 0.2)",
            lambda: "dist.Normal(40.0, 3.0)",
            lambda: f"dist.Uniform(0.0, {self.site(())})",
            lambda: f"dist.Gamma(2.0, {self.positive(self.pick((), shape), 1)})",
            lambda: f"dist.Gamma(*[{self.sample('dist.LogNormal(1.0, 0.3)')}] * 2)",
        ]
        prior, name = f"{self.pick(*priors)()}.expand({shape})", self.name()
        value = self.array(self.rng.uniform(0.5, 2, shape))
        ways = [f"numpyro.sample({name!r}, {prior})"]
        if self.chance(0.2):
            fixed = f"(data={{{name!r}: {value}}})"
            wrappers = ["scale(scale=0.5)", f"mask(mask={self.flags(shape)})", "scope(prefix='in')"]
            wrappers += [f"do{fixed}"]
            wrappers += [] if "Uniform" in prior else [f"condition{fixed}", f"substitute{fixed}"]
            if "dist.Normal" in prior[:11]:
                wrappers += [f"reparam(config={{{name!r}: Reparam(0)}})"] * 3
            ways = [f"within(handlers.{wrapper}, {name!r}, {prior})" for wrapper in wrappers]
            ways += [f"walk({name!r}, {shape[0]})"] * 4 if len(shape) == 1 else []
        elif self.chance(0.015) and not self.culprit:
            self.culprit = name
            ways = [f"numpyro.param({name!r}, {value})"]
            ways += [f"1.0 + numpyro.sample({name!r}, dist.Bernoulli(0.5).expand({shape}))"]
        self.lines.append(f"{name} = jnp.asarray({self.pick(*ways)})")
        self.sites.setdefault(shape, []).append(name)
        return name

    def positive(self, shape, depth):
        odds = np.array(list(_KINDS.values()))
        kind = self.rng.choice(list(_KINDS), p=odds / odds.sum()) if depth else "site"
        rest, table = shape[1:], (3, *shape[1:])

        def inner(own=shape):
            return self.positive(own, depth - 1)

        if kind == "site":
            return self.site(shape)
        if kind == "constant":
            return f"jnp.asarray({self.array(self.rng.uniform(0.5, 2, shape))})"
        if kind == "index" or (kind == "rearranged" and not shape):
            index = self.array(self.rng.integers(3, size=shape[:1]))
            ways = ["{0}[{1}]", "jnp.take({0}, {1}, axis=0)", "(jax.nn.one_hot({1}, 3) @ {0})"]
            return self.pick(*ways).format(inner(table), index)
        if kind == "indexed by a site":
            scores = self.sample("dist.Normal(np.array([30.0, 31.0, 29.0]))", (*shape[:1], 3))
            return f"{inner(table)}[{scores}.argmax(-1)]"
        if kind == "mask":
            ways = ["jnp.where({0}, {1}, {2})", "({0} * {1} + ~{0} * {2})"]
            return self.pick(*ways).format(self.flags(shape), inner(), inner())
        if kind == "threshold":
            ages, cut = (
                self.array(self.rng.uniform(30, 50, shape)),
                self.sample("dist.Normal(40.0, 5.0)"),
            )
            return f"jnp.where({ages} > {cut}, {inner()}, {self.pick(inner, lambda: 1.0)()})"
        if kind == "product":
            return (
                f"({inner()} {self.pick('*', '*', '*', '/')} {inner(self.pick(shape, rest, ()))})"
            )
        if kind == "covariate":
            slope = self.sample("dist.Normal(2.0, 0.5)")
            return f"({inner()} * jnp.exp({slope} * {self.array(self.rng.uniform(-1, 1, shape))}))"
        if kind == "jit":
            return (
                f"jax.jit(lambda x, y: {self.pick('2 * x * y', 'x * y * y')})({inner()}, {inner()})"
            )
        if kind == "rearranged":
            ways = [
                lambda: f"{inner()}[::-1]",
                lambda: f"jnp.roll({inner()}, 1, 0)",
                lambda: f"{inner()}.at[0].set(1.0)",
                lambda: f"{inner(shape[::-1])}.T",
                lambda: f"{inner((*shape, 2))}[..., 1]" if not rest else inner(),
                lambda: (
                    f"jnp.concatenate([{inner((shape[0] - 1, *rest))}, jnp.ones({(1, *rest)})])"
                ),
            ]
            return self.pick(*ways[: 6 if shape[0] > 1 else 5])()
        ways = [
            "({0} ** 2)",
            "({0} ** 0.5)",
            "({0} ** 1)",
            "({0} + 0.01)",
            "jnp.minimum({0}, 30.0)",
        ]
        ways += ["({0} / {0}.sum())", "({0} + 2 * {0})", "jnp.where({0} > 35.0, 1.0, {0})"]
        return self.pick(*ways).format(inner())

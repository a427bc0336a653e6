"""Cumulant matching as a NumPyro likelihood, for priors of your own."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.distributions import constraints
from numpyro.distributions.transforms import SoftplusTransform
from numpyro.infer import MCMC, NUTS, init_to_value
from numpyro.infer.reparam import Reparam

from contim_ppl.cumulants.fit import prepare, stable_estimate, warn_of_doubts
from contim_ppl.cumulants.matching import match
from contim_ppl.cumulants.moments import implied
from contim_ppl.cumulants.record import Record, check_size
from contim_ppl.data.messages import some, warn
from contim_ppl.data.streams import EventStreams
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arviz_compat import to_arviz
from contim_ppl.support.machine import check_memory

MAX_STREAMS = 30
_COPIES_OF_A_DRAW = 4  # on two scales, by chain and then stacked
_NEGLIGIBLE = 0.1  # of a standard error
_RAW = "excitation_raw"


class ObservedCumulants(NamedTuple):
    """What `CumulantLikelihood` needs to know of the events; a JAX pytree of arrays.

    Attributes:
        value: The d(d+1)/2 covariances and d² third cumulants, whitened and in units of their
            standard errors. Pass it as `obs=`.
        rate: Each stream's mean rate, [d].
        start: A point inside the support, near the `nphc` estimate, to start samplers from.
        sd: The rough uncertainty of each entry, [d, d], to scale samplers by.
        basis: The whitening matrix.
        root: What turns the cumulants of each pair of streams into units of standard error.
    """

    value: Any
    rate: Any
    start: Any
    sd: Any
    basis: Any
    root: Any


def observe_cumulants(streams: EventStreams, bandwidth: Any = None) -> ObservedCumulants:
    """Reduce up to 30 streams to their cumulants; `bandwidth` and warnings are as in `nphc`."""
    check_size(streams, MAX_STREAMS, "The cumulant likelihood")
    record = Record.of(streams)
    counts = record.counts()
    if not counts.all():
        raise ValueError(
            f"Streams {some(streams.streams[counts == 0])} have no events, so cumulants say "
            "nothing of them. Leave them out, or use nphc."
        )
    aligned = prepare(streams, record, bandwidth)
    found = match(aligned.binned)
    warn_of_doubts(streams, counts, aligned, found)
    moments, rate = found.moments, found.moments.rate
    inside = np.minimum(0.1 * found.cavity_sd, 5e-4 * rate[:, None] / (rate * len(rate)))
    value = _flat(moments.standardize(moments.value), len(rate))
    start = np.maximum(stable_estimate(found), inside)
    return ObservedCumulants(value, rate, start, found.cavity_sd, moments.basis, moments.root)


class CumulantLikelihood(dist.Distribution):
    """The large-sample normal distribution of the observed cumulants, given G.

    The density is zero where G is explosive. Errors of different pairs of streams are taken as
    independent, and the mean rates as known.

    Args:
        excitation: [..., d, d], non-negative; [i, j] is the effect of j on i.
        observed: From `observe_cumulants`.
    """

    arg_constraints: ClassVar = {"excitation": constraints.independent(constraints.nonnegative, 2)}
    support = constraints.real_vector
    reparametrized_params: ClassVar[list] = ["excitation"]
    pytree_data_fields = ("excitation", "observed")

    def __init__(
        self, excitation: Any, observed: ObservedCumulants, *, validate_args: bool | None = None
    ) -> None:
        d = len(observed.rate)
        if jnp.shape(excitation)[-2:] != (d, d):
            raise ValueError(f"excitation has shape {jnp.shape(excitation)}; it must be {d}×{d}.")
        self.excitation, self.observed = jnp.asarray(excitation), observed
        shapes = jnp.shape(excitation)[:-2], jnp.shape(observed.value)
        super().__init__(*shapes, validate_args=validate_args)

    @property
    def mean(self) -> jax.Array:
        return self._expected(self.excitation)

    @property
    def variance(self) -> jax.Array:
        return jnp.ones(self.shape())

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.mean + jax.random.normal(key, self.shape(sample_shape))

    def log_prob(self, value: Any) -> jax.Array:
        identity = jnp.eye(self.excitation.shape[-1])
        # A non-negative G is stable just when every family of descendants has a finite size.
        family = jnp.linalg.inv(identity - self.excitation).sum(axis=-2)
        is_stable = ((family > 0) & jnp.isfinite(family)).all(axis=-1)
        expected = self._expected(jnp.where(is_stable[..., None, None], self.excitation, 0))
        return jnp.where(is_stable, dist.Normal(expected).log_prob(value).sum(axis=-1), -jnp.inf)

    def _expected(self, excitation: jax.Array) -> jax.Array:
        observed = self.observed
        cumulants = implied(excitation, observed.rate, observed.basis, jnp)
        return _flat(jnp.einsum("jkp,...kp->...jp", observed.root, cumulants), len(observed.rate))


def cumulant_hawkes(observed: ObservedCumulants, prior: dist.Distribution | None = None) -> None:
    """A NumPyro program with the sites `excitation` [d, d] and `baseline` [d].

    Args:
        observed: From `observe_cumulants`.
        prior: Of each entry, or of the whole matrix. By default an entry is an edge with
            probability `density` and then has the mean `strength`; both are sampled too.
    """
    d = len(observed.rate)
    if prior is None:
        density = numpyro.sample("density", dist.Beta(1.0, 1.0))
        strength = numpyro.sample("strength", dist.LogNormal(-0.5 * np.log(4 * d), 1.0))
        # NUTS needs a density, so an absent edge is one far below its noise, not exactly zero.
        absent = dist.Exponential(1 / jnp.minimum(_NEGLIGIBLE * observed.sd, 0.02 / d))
        present = dist.Gamma(2.0, jnp.full((d, d), 2 / strength))
        is_edge = dist.Categorical(jnp.broadcast_to(jnp.stack([1 - density, density]), (d, d, 2)))
        prior = dist.MixtureGeneral(is_edge, [absent, present], support=constraints.positive)
    prior = prior.expand((d, d)[: 2 - prior.event_dim]).to_event(2 - prior.event_dim)
    excitation = numpyro.sample("excitation", prior)
    numpyro.deterministic("baseline", observed.rate - excitation @ observed.rate)
    numpyro.sample("cumulants", CumulantLikelihood(excitation, observed), obs=observed.value)


def sample_cumulants(
    streams: EventStreams,
    model: Callable[..., None] = cumulant_hawkes,
    *,
    bandwidth: Any = None,
    num_chains: int = 4,
    num_warmup: int = 500,
    num_samples: int = 500,
    seed: int = 0,
    progress_bar: bool = True,
    **options: Any,
) -> Any:
    """Run NUTS on a cumulant program, and return the draws as the installed ArviZ takes them.

    Args:
        streams: Up to 30 streams.
        model: A program `model(observed, **options)`. A site called `excitation` starts at the
            `nphc` estimate and has the dims (target, source); `baseline` has the dim stream.
        bandwidth: As in `nphc`.
        **options: Passed to the model, such as `prior=dist.HalfNormal(0.2)`.
    """
    check_counts(num_chains=num_chains, num_samples=num_samples)
    check_counts(0, num_warmup=num_warmup)
    observed = observe_cumulants(streams, bandwidth)
    needed = _COPIES_OF_A_DRAW * observed.start.nbytes * int(num_chains) * int(num_samples)
    check_memory(needed, f"num_samples={num_samples:,} with num_chains={num_chains}", "Lower them.")
    with jax.enable_x64(True):
        raw = SoftplusTransform().inv(observed.start / observed.sd)
        kernel = NUTS(
            numpyro.handlers.reparam(model, {"excitation": _Softplus(observed.sd)}),
            init_strategy=init_to_value(values={"excitation": observed.start, _RAW: raw}),
            dense_mass=streams.num_streams <= 5,  # more entries need a longer warm-up
        )
        sizes = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": num_chains}
        mcmc = MCMC(kernel, **sizes, chain_method="sequential", progress_bar=progress_bar)
        mcmc.run(jax.random.key(seed), observed, extra_fields=("energy",), **options)
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
        draws.pop(_RAW, None)
        stats = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
    if (share := stats["diverging"].mean()) > 0.01:
        warn(f"{share:.0%} of the draws diverged. Try a smoother or more informative prior.")
    return to_arviz(_tree(draws, stats, streams.streams))


class _Softplus(Reparam):
    """Sample a positive matrix on a scale that is logarithmic only within its noise of zero.

    The data fix sums of entries, and NUTS's usual logarithm would bend those straight ridges.
    """

    def __init__(self, sd: np.ndarray) -> None:
        self.sd = sd

    def __call__(self, name: str, fn: dist.Distribution, obs: Any) -> tuple[Any, Any]:
        support = getattr(fn.support, "base_constraint", fn.support)
        is_positive = support in (constraints.positive, constraints.nonnegative)
        if fn.shape() != self.sd.shape or not is_positive:
            return fn, obs
        flat = dist.ImproperUniform(constraints.real, fn.batch_shape, fn.event_shape)
        raw = numpyro.sample(_RAW, flat)
        value = self.sd * jax.nn.softplus(raw)
        stretch = jax.nn.log_sigmoid(raw).sum(axis=tuple(range(-fn.event_dim, 0)))
        numpyro.factor(f"{name}_prior", fn.log_prob(value) + stretch)
        return None, value


def _tree(draws: dict, stats: dict, names: np.ndarray) -> xr.DataTree:
    known = {"excitation": ["target", "source"], "baseline": ["stream"]}
    chains, length = stats["diverging"].shape
    index = {"chain": np.arange(chains), "draw": np.arange(length)}
    posterior = xr.Dataset(coords=index)
    for site, values in draws.items():
        name, dims = site.replace("/", "_"), known.get(site, [])
        if values.shape[2:] == (len(names),) * len(dims):
            posterior = posterior.assign_coords(dict.fromkeys(dims, names))
        else:
            dims = [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)]
        posterior[name] = [*index, *dims], values
    sample_stats = xr.Dataset({name: (list(index), v) for name, v in stats.items()}, index)
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": sample_stats})


def _flat(by_pair: Any, d: int) -> Any:
    """[..., 3, pairs] as a vector, without the third number of each pair {a, a}."""
    rows, columns = np.triu_indices(d)
    used = np.flatnonzero(np.concatenate([np.ones(2 * len(rows), bool), rows != columns]))
    return by_pair.reshape(*by_pair.shape[:-2], -1)[..., used]

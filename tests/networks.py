"""Small networks of every kind, and a program with every kind of term."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import contim_ppl as cp
from contim_ppl import partners, relations

KINDS = ["directed", "undirected", "bipartite", "presence", "stays"]
# Nodes 0 and 1 never meet. From 6.9 to 7.4 only node 3 is there, and so no pair is at risk.
STAYS = {
    0: [(None, 2.5), (4.1, 6.0), (8.6, 11.1)],
    1: [(2.5, 4.1), (7.4, 8.6), (11.3, None)],
    2: [(0.6, 6.9), (7.5, None)],
}


def tiny_network(kind="directed", size=16, nodes=4, seed=0):
    """Events on a lattice of 0.25 over 12 time units, so that some are tied."""
    rng = np.random.default_rng(seed)
    sender = rng.integers(nodes, size=size)
    receiver = (sender + rng.integers(1, nodes, size=size)) % nodes
    time = rng.integers(1, 48, size=size) / 4
    options = {"directed": kind != "undirected", "nodes": nodes}
    if kind == "bipartite":
        sender, receiver, options = sender % 2, receiver % 3 + 2, {"bipartite": True}
    if kind == "presence":
        options |= {"presence": {0: (2.1, None), 1: (None, 9.1)}, "gaps": [(5.1, 6.1)]}
        involves = [(sender == node) | (receiver == node) for node in (0, 1)]
        absent = (involves[0] & (time < 2.1)) | (involves[1] & (time > 9.1))
        keep = ~absent & ((time < 5.1) | (time > 6.1))
        sender, receiver, time = sender[keep], receiver[keep], time[keep]
    if kind == "stays":
        options |= {"presence": STAYS, "gaps": [(5.1, 5.6)]}
        sender, receiver, time = within_stays(rng, size, nodes)
    return cp.EdgeEvents(sender, receiver, time, start=0, end=12, **options)


def within_stays(rng, size, nodes):
    """Columns of events that `STAYS` and its gap allow, some at the very ends of stays."""
    rows = []
    while len(rows) < size:
        time = rng.integers(1, 48) / 4
        there = [
            node
            for node in range(nodes)
            if any((low or 0) <= time <= (high or 12) for low, high in STAYS.get(node, [(0, 12)]))
        ]
        if len(there) > 1 and not 5.1 < time < 5.6:
            rows.append((*rng.choice(there, 2, replace=False), time))
    return map(np.array, zip(*rows, strict=True))


def every_term(events):
    nodes, lags = events.num_nodes, cp.clocks.log_lag(events, 3, max_lag=5)
    groups, gamma = np.arange(nodes) % 2, dist.Gamma(3.0, 3.0)
    rules = [partners.recent(3), partners.shared(2), partners.active(4), partners.anyone()]

    def site(name, *shape):
        return numpyro.sample(name, gamma.expand(shape))

    def curve(name, rows, clock=lags):
        kernel = cp.kernels.RBF(np.ones(rows), 0.3)
        return cp.sample_curve(name, clock, kernel)

    def term(relation, rows, **slots):
        scale = 0.1 * site(f"{relation.name}_scale", rows)
        return cp.excitation(relation, scale, curve(f"{relation.name}_g", rows), **slots)

    pi, v, u = site("pi", nodes, 2), site("v", nodes, 2), site("u", nodes)
    terms = [
        cp.background(
            site("scale", 2),
            curve("f", 2, cp.clocks.calendar(events, 3)),
            sender=pi,
            receiver=pi,
            pair=cp.GroupEffect(groups, site("mixing", 2, 2)),
        ),
        term(relations.REPLY, 2, sender=v, receiver=v),
        term(relations.REPEAT, 1, receiver=u, pair=cp.same_group(groups, site("ratio"))),
        term(relations.SENDER_SENT, 4, sender=u, partners=rules),
        term(relations.SENDER_RECEIVED, 2, sender=v, receiver=v),
        term(relations.RECEIVER_SENT, 2, sender=u, pair=cp.GroupEffect(groups, site("m", 2, 2, 2))),
        term(relations.RECEIVER_RECEIVED, 4, partners=rules),
        term(relations.NETWORK, 1, sender=u),
    ]
    rhythm = cp.sample_curve("r", cp.clocks.periodic(events, 5, 3), cp.kernels.Periodic())
    numpyro.sample("events", cp.EdgeProcess(events, terms, rhythm=rhythm), obs=events)


def random_process(model, events, seed=0, **options):
    """The model's process with arbitrary values at its sites, and those values."""
    rng, values = np.random.default_rng(seed), {}

    def value(site):
        if site["type"] == "sample" and not site["is_observed"]:
            fn = site["fn"]
            if fn.support.is_discrete:
                values[site["name"]] = rng.integers(2, size=fn.shape())
            elif isinstance(fn, dist.Dirichlet):
                values[site["name"]] = rng.dirichlet(np.full(fn.shape(), 3))
            else:
                is_real = fn.event_dim or fn.support is dist.constraints.real
                values[site["name"]] = rng.uniform(-1.5 if is_real else 0.3, 1.5, fn.shape())
            return values[site["name"]]

    model = numpyro.handlers.substitute(model, substitute_fn=value)
    return numpyro.handlers.trace(model).get_trace(events, **options)["events"]["fn"], values

"""A slow likelihood, pair by pair and trigger by trigger, that shares no code with the library."""

import itertools

import numpy as np

FORMULAS = {
    "reply": lambda i, j, a, b: (a, b) == (j, i),
    "repeat": lambda i, j, a, b: (a, b) == (i, j),
    "sender_sent": lambda i, j, a, b: a == i,
    "sender_received": lambda i, j, a, b: b == i,
    "receiver_sent": lambda i, j, a, b: a == j,
    "receiver_received": lambda i, j, a, b: b == j,
    "network": lambda i, j, a, b: True,
    "influence": lambda i, j, a, b: True,
}


class Oracle:
    """One value of the parameters on some events. `labels` are each event's label weights."""

    def __init__(self, rate, events, labels=None):
        self.absences = list(zip(events.absent_node, events.t_away, events.t_back, strict=True))
        self.rate, self.events, self.labels = rate, events, labels
        self.rows = list(zip(events.source.tolist(), events.target.tolist(), events.t, strict=True))

    def can(self, node, side, t):
        if any(who == node and away < t < back for who, away, back in self.absences):
            return False
        return side[node] and self.events.t_join[node] <= t <= self.events.t_leave[node]

    def at_risk(self, i, j, t):
        events = self.events
        recorded = not any(low < t < high for low, high in events.t_gaps)
        present = self.can(i, events.can_send, t) and self.can(j, events.can_receive, t)
        return i != j and recorded and present

    def cell(self, clock, t):
        if clock.kind == "periodic":
            t = clock.cuts[0] + (self.events.timeline.wall_clock(t) - clock.cuts[0]) % clock.span
        return sum(cut < t for cut in clock.cuts[1:-1])

    def contacts(self, node, t, size):
        listed = []
        for a, b, when in self.rows:
            if when + self.rate.tick / 2 < t:
                listed += [b, a] if node is None else [b] if a == node else [a] if b == node else []
        return listed[-size:]

    def share(self, rule, node, picked, side, t):
        listed = []
        if rule.kind == "recent":
            listed = self.contacts(node, t, rule.size)
        elif rule.kind == "active":
            listed = self.contacts(None, t, rule.size)
        elif rule.kind == "shared":
            for between in self.contacts(node, t, rule.size):
                listed += self.contacts(between, t, rule.size)
        for pool in (listed, range(self.events.num_nodes)):
            if pool := [other for other in pool if other != node and self.can(other, side, t)]:
                return pool.count(picked) / len(pool)

    def one_way(self, term, i, j, t):
        spec, factors = self.rate.specs[term], self.rate.factors[term]
        value = np.array(factors.scale, float)
        for weights, node in ((factors.sender, i), (factors.receiver, j)):
            value = value * (1 if weights is None else weights[node])
        if spec.groups:
            value = value * factors.pair[spec.groups[i], spec.groups[j]]
        if spec.relation is None:
            return value * (factors.curve[:, self.cell(spec.clock, t)] if spec.clock else 1)
        total, cuts = np.zeros(spec.components), spec.clock.cuts
        for row, (a, b, when) in enumerate(self.rows):
            for ends in [(a, b)] if self.events.directed else [(a, b), (b, a)]:
                if 0 < t - when <= cuts[-1] and FORMULAS[spec.relation.name](i, j, *ends):
                    cell = self.cell(spec.clock, t - when)
                    kernel = (
                        factors.curve[:, cell] / (len(cuts) - 1) / (cuts[cell + 1] - cuts[cell])
                    )
                    if spec.labelled:
                        kernel = kernel * self.labels[row]
                    if spec.relation.by_sender:
                        kernel = kernel * (np.arange(spec.components) == a)
                    total += kernel
        if spec.partners and total.any():
            by_sender = spec.relation.target == ("sender",)
            pick = (i, j, self.events.can_receive) if by_sender else (j, i, self.events.can_send)
            total = total * [self.share(rule, *pick, t) for rule in spec.partners]
        return value * total

    def by_term(self, i, j, t):
        ways = [(i, j)] if self.events.directed else [(i, j), (j, i)]
        rhythm = self.rate.rhythm_clock
        level = self.rate.rhythm[self.cell(rhythm, t)] if rhythm else 1
        terms = range(len(self.rate.specs))
        return [level * np.mean([self.one_way(term, *w, t) for w in ways], 0) for term in terms]

    def intensity(self, i, j, t):
        return sum(map(np.sum, self.by_term(i, j, t))) if self.at_risk(i, j, t) else 0.0

    def pieces(self):
        """The parts of the window in which every rate is constant."""
        events = self.events
        cuts = [events.t_start, events.t_end, *events.t, *events.t_gaps.ravel()]
        cuts += [*events.t_join, *events.t_leave, *events.t_away, *events.t_back]
        for clock in filter(
            None, [spec.clock for spec in self.rate.specs] + [self.rate.rhythm_clock]
        ):
            if clock.kind == "periodic":
                shift = events.timeline.wall_clock(events.t_start) % clock.span
                starts = np.arange(events.t_start - shift, events.t_end + clock.span, clock.span)
            else:
                starts = events.t if clock.kind == "lag" else [0]
            cuts += [start + cut for start in starts for cut in clock.cuts]
        return list(itertools.pairwise(np.unique(np.clip(cuts, events.t_start, events.t_end))))

    def integral(self):
        events, pieces = self.events, self.pieces()
        pairs = itertools.permutations if events.directed else itertools.combinations
        return sum(
            (high - low) * self.intensity(i, j, (low + high) / 2)
            for i, j in pairs(range(events.num_nodes), 2)
            for low, high in pieces
        )

    def scored(self):
        rows = list(enumerate(self.rows))[self.events.num_history :]
        return [(number, row) for number, row in rows if self.at_risk(*row)]

    def log_likelihood(self):
        return sum(np.log(self.intensity(*row)) for _, row in self.scored()) - self.integral()

    def by_label(self, i, j, t):
        """The rate of an event with each label."""
        terms = zip(self.rate.specs, self.by_term(i, j, t), strict=True)
        return sum(
            rates if spec.labelled and not spec.relation else rates.sum() * self.rate.label_probs
            for spec, rates in terms
        )

    def log_joint(self):
        """Of the events and their one-hot labels, where there is no history."""
        logs = [np.log(self.by_label(*row) @ self.labels[n]) for n, row in self.scored()]
        return sum(logs) - self.integral()

    def filter_labels(self):
        self.labels = np.zeros((len(self.rows), len(self.rate.label_probs)))
        for number, row in enumerate(self.rows):
            rates = self.by_label(*row)
            self.labels[number] = rates / rates.sum()
        return self

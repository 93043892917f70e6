"""Chains and fields by brute force: every assignment, with its score."""

import itertools

import numpy as np
from scipy.special import logsumexp


class Enumerated:
    def __init__(self, unary, transition, length=None, start=0.0, end=0.0):
        steps, self.states = np.shape(unary)
        self.length = length = steps if length is None else length
        transition = np.broadcast_to(transition, (steps - 1, self.states, self.states))
        self.paths = np.array(list(itertools.product(range(self.states), repeat=length)), int)
        time = np.arange(length)
        self.scores = np.asarray(unary, float)[time, self.paths].sum(axis=1)
        self.scores += transition[time[:-1], self.paths[:, :-1], self.paths[:, 1:]].sum(axis=1, dtype=float)
        for scores, place in ((start, 0), (end, -1)) if length else ():
            self.scores += np.broadcast_to(scores, self.states)[self.paths[:, place]]
        self.log_z = logsumexp(self.scores)
        self.probs = np.exp(self.scores - self.log_z)
        self.indicators = self.paths[..., None] == np.arange(self.states)

    def marginals(self):
        return np.einsum("p,ptk->tk", self.probs, self.indicators)

    def pairs(self):
        return np.einsum("p,pti,ptj->tij", self.probs, self.indicators[:, :-1], self.indicators[:, 1:])

    def entropy(self):
        possible = self.probs > 0
        return -self.probs[possible] @ (self.scores[possible] - self.log_z)

    def errors(self, allowed):
        return (~allowed[np.arange(self.length), self.paths]).sum(axis=1)

    def log_prob(self, allowed):
        return logsumexp(np.where(self.errors(allowed) == 0, self.scores, -np.inf)) - self.log_z

    def margin_loss(self, allowed, cost, margin=1.0):
        errors = self.errors(allowed)
        costs = margin * (errors if cost == "hamming" else errors > 0)
        return np.max(self.scores + costs) - np.max(self.scores[errors == 0])

    def covariance(self):
        """Return that of each position's indicators and the counts of moves."""
        own = self.indicators.astype(float)
        moves = np.einsum("pti,ptj->pij", own[:, :-1], own[:, 1:])
        statistics = np.hstack([own.reshape(len(own), -1), moves.reshape(len(own), -1)])
        return np.cov(statistics.T, aweights=self.probs, ddof=0)


class EnumeratedField:
    def __init__(self, field, theta, evidence=None):
        self.sizes = field.cardinalities
        self.x = np.array(list(itertools.product(*map(range, self.sizes))))
        if evidence is not None:
            self.x = self.x[np.all((self.x == evidence) | (np.asarray(evidence) == -1), axis=1)]
        pairs = list(zip(theta, field.cliques, strict=True))
        self.scores = sum(np.asarray(table, float)[tuple(self.x[:, list(own)].T)] for table, own in pairs)
        self.log_z = logsumexp(self.scores)
        self.probs = np.exp(self.scores - self.log_z)

    def marginals(self):
        return [np.bincount(own, self.probs, size) for own, size in zip(self.x.T, self.sizes, strict=True)]


def random_tables(field, rng, zeros=0.0):
    """Return log tables, in which the assignment of all zeros is always possible."""
    tables = [rng.normal(size=[field.cardinalities[v] for v in clique]) for clique in field.cliques]
    tables = [np.where(rng.random(table.shape) < zeros, -np.inf, table) for table in tables]
    for table in tables:
        table.flat[0] = 0.3
    return tuple(tables)


def grid_edges(rows, columns):
    places = np.arange(rows * columns).reshape(rows, columns)
    ends = [(places[:, :-1], places[:, 1:]), (places[:-1], places[1:])]
    return np.vstack([np.stack([a.ravel(), b.ravel()], axis=1) for a, b in ends])

"""Read the text formats of the UAI inference competitions."""

import itertools
import math
import os
import re
from pathlib import Path
from typing import NoReturn

import numpy as np

from expfam_jax._src.graph.field import MarkovField, graph_of
from expfam_jax._src.graph.structure import scope_fault


class _Words:
    """A file's words, taken in order. An error names the line of the last one taken."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.text = path, Path(path).read_text(encoding="utf-8-sig", errors="replace")
        self.words, self.taken = self.text.split(), 0

    def fail(self, problem: str) -> NoReturn:
        last = next(itertools.islice(re.finditer(r"\S+", self.text), max(self.taken - 1, 0), None), None)
        line = 1 + self.text.count("\n", 0, last.start() if last else 0)
        raise ValueError(f"{self.path}, line {line}: {problem}.")

    def take(self, count: int, what: str) -> list[str]:
        if self.taken + count > len(self.words):
            self.taken = len(self.words)
            self.fail(f"the file ends without {'all of ' * (count > 1)}{what}. It may be truncated")
        self.taken += count
        return self.words[self.taken - count : self.taken]

    def integer(self, what: str, least: int = 0) -> int:
        (word,) = self.take(1, what)
        if not re.fullmatch(r"[0-9]{1,18}", word) or int(word) < least:
            self.fail(f"{what} is {word[:30]!r}, but must be a whole number from {least}")
        return int(word)

    def weights(self, count: int, what: str) -> list[float]:
        values: list[float] = []
        for word in self.take(count, what):
            try:
                value = float(word)
            except ValueError:
                value = math.nan
            if not 0 <= value < math.inf:
                self.taken -= count - len(values) - 1
                self.fail(
                    f"entry {len(values)} of {what} is {word[:30]!r}, but must be a finite number from 0"
                )
            values.append(value)
        return values

    def end(self, what: str) -> None:
        if self.taken < len(self.words):
            self.fail(f"{self.take(1, '')[0][:30]!r} follows {what}, where the file should end")


def read_uai(path: str | os.PathLike[str]) -> tuple[MarkovField, tuple[np.ndarray, ...]]:
    """Return the field in a MARKOV or BAYES file, and θ: the logs of its tables, as NumPy arrays.

    Raises:
        ValueError: for a malformed file, with the line and the fault.
    """
    words = _Words(path)
    if (kind := words.take(1, "the word MARKOV or BAYES")[0]).upper() not in ("MARKOV", "BAYES"):
        words.fail(f"the file starts with {kind[:30]!r}, but a UAI model starts with MARKOV or BAYES")
    count = words.integer("the number of variables", 1)
    sizes = [words.integer(f"the cardinality of variable {variable}", 1) for variable in range(count)]
    cliques = []
    for factor in range(words.integer("the number of factors", 1)):
        length = words.integer(f"the number of variables in factor {factor}")
        cliques.append(tuple(words.integer(f"a variable of factor {factor}") for _ in range(length)))
        if fault := scope_fault(cliques[-1], count):
            words.fail(f"the scope of factor {factor}, {cliques[-1]}, {fault}")
    tables = []
    for factor, clique in enumerate(cliques):
        shape = tuple(sizes[variable] for variable in clique)
        if (size := words.integer(f"the size of table {factor}")) != math.prod(shape):
            words.fail(
                f"table {factor} has {size} entries, but its variables {clique} need {math.prod(shape)}"
            )
        with np.errstate(divide="ignore"):
            tables.append(np.log(words.weights(size, f"table {factor}")).reshape(shape))
    words.end("the last table")
    return MarkovField(sizes, cliques), tuple(tables)


def read_evidence(path: str | os.PathLike[str], field: MarkovField) -> np.ndarray:
    """Return the `evidence` in a UAI file: a count, then that many pairs of a variable and its state."""
    words, graph = _Words(path), graph_of(field)
    evidence = np.full(graph.count, -1, np.int32)
    for pair in range(words.integer("the number of observed variables")):
        if (variable := words.integer(f"the variable of pair {pair}")) >= graph.count:
            words.fail(f"variable {variable} does not exist: they run from 0 to {graph.count - 1}")
        if (state := words.integer(f"the state of pair {pair}")) >= graph.cardinalities[variable]:
            words.fail(f"variable {variable} has no state {state}, but only {graph.cardinalities[variable]}")
        if evidence[variable] not in (-1, state):
            words.fail(f"variable {variable} is given two states, {evidence[variable]} and {state}")
        evidence[variable] = state
    words.end("the last pair")
    return evidence

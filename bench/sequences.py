"""CoNLL-2000 chunks, English parts of speech and the OCR letters, from ../shared/data."""

import csv
import gzip
import sys
from pathlib import Path

import numpy as np

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
WORD, TAG = 0, 1
# Each attribute joins one column's strings over a window of offsets.
WINDOWS = [(WORD, first, first) for first in range(-2, 3)] + [(WORD, -1, 0), (WORD, 0, 1)]
WINDOWS += [(TAG, first, last) for first in range(-2, 3) for last in range(first, min(first + 3, 3))]


def data_path(name):
    if not (DATA / name).exists():
        print(f"Skipped: {DATA / name} is absent.")
        sys.exit()
    return DATA / name


def _open(name):
    return gzip.open(data_path(name), "rt", encoding="utf-8")


def english(part):
    """Return the words of each sentence of "dev" or "test", and their universal tags."""
    with _open(f"ud_ewt_{part}.tsv.gz") as file:
        blocks = [
            [line.split("\t") for line in block.split("\n")] for block in file.read().strip().split("\n\n")
        ]
    return tuple([[token[column] for token in block] for block in blocks] for column in (WORD, TAG))


def conll(part, count=None):
    """Return the sentences of "train" or "test", with up to 19 attributes a token, and their labels."""
    with _open(f"conll2000_{part}.txt.gz") as file:
        blocks = file.read().strip().split("\n\n")[:count]
    columns = [list(zip(*map(str.split, block.splitlines()), strict=True)) for block in blocks]
    return [_attributes(own) for own in columns], [list(own[2]) for own in columns]


def _attributes(columns):
    length = len(columns[WORD])
    tokens = [
        [
            sys.intern(
                f"{'wp'[column]}[{first},{last}]={' '.join(columns[column][t + first : t + last + 1])}"
            )
            for column, first, last in WINDOWS
            if t + first >= 0 and t + last < length
        ]
        for t in range(length)
    ]
    tokens[0].append("begin")
    tokens[-1].append("end")
    return tokens


def _chunks(sentences):
    found = []
    for number, labels in enumerate(sentences):
        for t, label in enumerate(labels):
            if label[0] == "I" and t > 0 and labels[t - 1][2:] == label[2:]:
                found[-1][-1] = t
            elif label != "O":
                found.append([number, label[2:], t, t])
    return set(map(tuple, found))


def chunk_f1(truth, predicted):
    """Return F1 in per cent. A chunk is right if its type and both ends are."""
    truth, predicted = _chunks(truth), _chunks(predicted)
    return 200 * len(truth & predicted) / (len(truth) + len(predicted))


def ocr():
    """Return each word's 128 pixels and a 1 for each letter, its letters, its length and its fold."""
    with _open("ocr_letters.csv.gz") as file:
        rows = list(csv.DictReader(file))
    word, position, fold = (
        np.array([int(row[name]) for row in rows]) for name in ("word", "position", "fold")
    )
    word, position = np.unique(word, return_inverse=True)[1], position - position.min()
    pixels = np.unpackbits(np.frombuffer(bytes.fromhex("".join(row["pixels"] for row in rows)), np.uint8))
    X = np.zeros((word.max() + 1, position.max() + 1, 129))
    letters, folds = np.full(X.shape[:2], -1), np.zeros(len(X), int)
    X[word, position] = np.c_[pixels.reshape(-1, 128), np.ones(len(rows))]
    letters[word, position], folds[word] = [ord(row["letter"]) - ord("a") for row in rows], fold
    return X, letters, np.bincount(word), folds

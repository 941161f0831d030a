"""Sparse regression problems, each as a CSR design matrix and a response."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

Problem = tuple[sp.csr_matrix, np.ndarray]
DATA = Path(__file__).parent / "data"
FLIGHT_FACTORS = ("carrier", "route", "plane", "service", "origin_hour")


def one_hot(codes: np.ndarray) -> sp.csr_matrix:
    rows = len(codes)
    return sp.csr_matrix((np.ones(rows), codes.astype(np.int32), np.arange(rows + 1)))


def flights() -> Problem:
    """Arrival delay in hours against carrier, route, plane, service and airport-hour."""
    codes, delay = flight_factors()
    return sp.hstack([one_hot(own) for own in codes.values()], format="csr"), delay


def flight_factors(rows: slice = slice(None)) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The level of each factor, numbered from zero within `rows`, and the delay in hours."""
    stored = np.load(DATA / "flights.npz")
    codes = {name: np.unique(stored[name][rows], return_inverse=True)[1] for name in FLIGHT_FACTORS}
    return codes, stored["arr_delay"][rows] / 60


def sms_spam() -> Problem:
    stored = np.load(DATA / "sms_spam.npz")
    parts = stored["data"].astype(float), stored["indices"], stored["indptr"]
    return sp.csr_matrix(parts, shape=tuple(stored["shape"])), stored["spam"].astype(int)


def million(seed: int = 0) -> Problem:
    rng = np.random.default_rng(seed)
    size, stored = 1_000_000, 100_000
    where = rng.integers(size, size=(2, stored))
    matrix = sp.csr_matrix((np.ones(stored, dtype=int), tuple(where)), shape=(size, size))
    return matrix, rng.normal(size=size)


def clicks(rows: int = 1_000_000, columns: int = 100_000, seed: int = 0) -> Problem:
    """Twenty binary features a row, a few of them very common and most of them rare."""
    rng = np.random.default_rng(seed)
    frequency = 1 / np.arange(1, columns + 1)
    indices = rng.choice(columns, size=20 * rows, p=frequency / frequency.sum()).astype(np.int32)
    indptr = np.arange(0, 20 * rows + 1, 20)
    matrix = sp.csr_matrix((np.ones(20 * rows), indices, indptr), shape=(rows, columns))
    matrix.sum_duplicates()
    logit = matrix @ rng.normal(scale=0.3, size=columns)
    return matrix, (rng.logistic(size=rows) < logit).astype(int)

"""Each platform's way of taking each step, against NumPy."""

import jax
import numpy as np
import pytest

from probing_jax.backend import linalg, tpu_loops
from probing_jax.solvers.features import Dense


@pytest.fixture(params=["cpu", "gpu", "tpu"], autouse=True)
def platform(request, monkeypatch):
    monkeypatch.setattr(linalg, "platform", lambda: request.param)


def run(function, *arrays):
    """Through a new function, since JAX would remember the other platform's."""
    return jax.tree.map(np.asarray, jax.jit(lambda *given: function(*given))(*arrays))


def gram(size, rank, decades=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, rank)) * np.logspace(0, -decades, rank)
    return (x @ x.T).astype(np.float32)


@pytest.mark.parametrize("size", [1, 33])
@pytest.mark.slow
def test_eigenpairs_of_full_singular_and_diagonal_matrices(size):
    matrices = np.stack([gram(size, 50), 1e12 * gram(size, 5), np.eye(size), np.zeros((size, size))], dtype=np.float32)
    for matrix, values, vectors in zip(matrices, *run(jax.vmap(linalg.eigh), matrices), strict=True):
        tolerance = 1e-5 * np.linalg.norm(matrix)
        np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix.astype(float)), atol=tolerance)
        np.testing.assert_allclose(vectors * values @ vectors.T, matrix, atol=tolerance)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(size), atol=2e-5)


def test_orthonormal_rows_span_those_that_repeat_or_are_zero():
    rows = gram(40, 40)[:12]
    rows[3], rows[7] = rows[1], 0
    basis = run(linalg.orthonormal, rows)
    np.testing.assert_allclose(basis @ basis.T, np.diag(basis.any(1)), atol=1e-5)
    np.testing.assert_allclose(rows @ basis.T @ basis, rows, atol=1e-5)


@pytest.mark.slow
def test_inverses_and_solves():
    matrix, right = gram(30, 60, decades=1), gram(30, 3)[:, :4] * np.float32([1, 1e-20, 1e20, 0])

    def solves(matrix, right):
        shifted = linalg.shifted_solver(matrix)(0.5, right)
        return linalg.inverse_root(matrix), linalg.solve(matrix * matrix[0, :, None], right), shifted

    (root, solved, shifted), exact = run(solves, matrix, right), matrix.astype(float)
    np.testing.assert_allclose(root.T @ root @ matrix, np.eye(30), atol=1e-4)
    for ours, system in ((solved, exact * exact[0, :, None]), (shifted, exact + 0.5 * np.eye(30))):
        expected = np.linalg.solve(system, right)
        assert (np.abs(ours - expected) <= 1e-3 * np.abs(expected).max(0)).all()


@pytest.mark.parametrize(("size", "count", "dtype"), [(1, 1, np.float32), (64, 64, np.uint32), (301, 40, np.float32)])
def test_the_top_is_that_of_a_stable_sort(size, count, dtype):
    values = np.random.default_rng(size).integers(20, size=(5, size))
    ours = run(jax.vmap(lambda each: linalg.top(each, count)), values.astype(dtype))
    np.testing.assert_array_equal(ours, np.argsort(-values, kind="stable")[:, :count])


def test_a_total_in_blocks_counts_each_row_once(monkeypatch):
    monkeypatch.setattr(linalg, "_CACHE", 0)
    monkeypatch.setattr(linalg, "_BLOCK", 100)
    x, weights = gram(41, 9)[:, :9], gram(41, 2)[:, :2]
    ours = run(lambda x, weights: linalg.total_in_cache(Dense(x), lambda x, w: w.T @ x, weights), x, weights)
    np.testing.assert_allclose(ours, weights.T @ x, atol=1e-4)


def test_a_system_without_a_solution_is_not_passed_off_as_solved():
    assert np.isnan(
        tpu_loops.shifted_solve(np.diag(np.float32([1, 0])), np.float32(0), np.ones((2, 1), np.float32))
    ).all()

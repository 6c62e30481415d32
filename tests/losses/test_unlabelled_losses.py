"""Losses that need no labels, against their formulas."""

import functools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxml import losses

A, B = np.random.default_rng(0).normal(size=(2, 6, 3))


def picking(a, b):
    cosines = (a / np.linalg.norm(a, axis=1)[:, None]) @ (b / np.linalg.norm(b, axis=1)[:, None]).T
    return -special.log_softmax(cosines / 0.5, axis=1).diagonal()


def optax_nt_xent(a, b):
    with jax.numpy_rank_promotion("allow"):
        return jax.jit(optax.ntxent)(np.r_[a, b], np.tile(np.arange(len(a)), 2), 0.5)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (functools.partial(losses.info_nce, symmetric=False), picking),
        (losses.info_nce, lambda a, b: (picking(a, b) + picking(b, a)) / 2),
        (losses.nt_xent, optax_nt_xent),
    ],
    ids=["one way", "symmetric", "nt_xent"],
)
def test_contrastive_losses_ignore_padding_and_lengths(loss, reference):
    mask = np.arange(6) < 4

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def total(a):
        values = loss(a, B, 0.5, mask=mask)
        return values.sum(), values

    expected = reference(A[:4], B[:4])
    (_, found), slope = total(np.where(mask[:, None], A * 1e25, np.nan))
    assert_allclose(found[:4] if np.ndim(expected) else found[:4].mean(), expected, 1e-5)
    assert_array_equal(found[4:], 0)
    assert_array_equal(slope[4:], 0)
    change = (total(A + 1e-2 * B)[0][0] - total(A - 1e-2 * B)[0][0]) / 2e-2
    assert_allclose(np.sum(total(A)[1] * B), change, 1e-2)
    assert np.isfinite(total(0 * A)[1]).all()


def test_entropy_and_pseudo_labels():
    @jax.jit
    def evaluate(z):
        slope = jax.grad(lambda z: losses.pseudo_label(z, 0.8).sum())(z)
        binary = jax.vmap(jax.value_and_grad(losses.entropy))(z[:, 0])
        return losses.entropy(z), losses.pseudo_label(z, 0.8), slope, *binary

    z = 3 * A
    p, q = special.softmax(z, axis=1), special.expit(z[:, 0])
    sure = p.max(axis=1) >= 0.8
    assert 0 < sure.sum() < 6
    expected = (
        stats.entropy(p, axis=1),
        -np.log(p.max(axis=1)) * sure,
        (p - np.eye(3)[p.argmax(axis=1)]) * sure[:, None],
        stats.bernoulli(q).entropy(),
        -z[:, 0] * q * (1 - q),
    )
    for found, value in zip(evaluate(z), expected, strict=True):
        assert_allclose(found, value, atol=1e-6)


def test_reconstruction_counts_hidden_entries_only():
    hidden = A > 0.3
    expected = [
        np.mean((a - b)[h] ** 2) if h.any() else 0 for a, b, h in zip(A, B, hidden, strict=True)
    ]
    found = losses.masked_reconstruction(A, np.where(hidden, B, np.nan), hidden)
    assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.nt_xent(A, B[:3]), "second has shape"),
        (lambda: losses.nt_xent(A[0], B[0]), "takes a whole batch"),
        (lambda: losses.info_nce(A, B, 0.0), "temperature must be positive"),
        (lambda: losses.info_nce(A, B * np.nan), "second must be finite"),
        (lambda: losses.pseudo_label(A, 2), "threshold must be between"),
        (lambda: losses.masked_reconstruction(A, B, A), "hidden must be true or false"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

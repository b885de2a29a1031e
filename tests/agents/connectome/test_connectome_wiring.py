import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from sparsefly.agents.connectome import Connectome, synthetic_mushroom_body
from sparsefly.agents.connectome.controls import random_like, shuffle_edges

CELLS = Connectome(
    np.array([10, 20, 30, 40]),
    np.ones((4, 4)),
    annotations={
        "type": np.array(["Dm1", "DM1", "PEN_a(PEN1)", ""]),
        "class": np.array(["optic", "PN", "CX", "CX"]),
        "side": np.array(["left", "right", "left", "right"]),
    },
)


@pytest.mark.parametrize(
    ("choice", "found"),
    [
        (30, [2]),
        (["40", 10], [0, 3]),
        ("Dm1", [0]),
        ("dm1", [0, 1]),
        ("PEN_a(*", [2]),
        ("CX", [2, 3]),
        ("CX & side=right", [3]),
    ],
)
def test_find(choice, found):
    assert CELLS.find(choice).tolist() == found


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (50, "no neuron has the id 50"),
        (10.0, "whole-number id"),
        ("D.1", "no neuron matches"),
        ("", "no neuron matches"),
        ("wing=left", "class, side, type"),
        ("PN&side=left", "all parts"),
    ],
)
def test_a_choice_that_matches_nothing_is_refused(choice, message):
    with pytest.raises(ValueError, match=message):
        CELLS.find(choice)


@pytest.mark.parametrize(
    ("ids", "counts"), [([1, 1], np.eye(2)), ([1, 2], np.eye(3)), ([1, 2], -np.eye(2))]
)
def test_a_connectome_checks_its_parts(ids, counts):
    with pytest.raises(ValueError, match=r"ids|counts"):
        Connectome(ids, counts)


@given(st.integers(0, 999), st.integers(1, 12), st.floats(0, 1), st.booleans())
def test_controls_keep_what_they_should(seed, size, density, same_neurons):
    rng = np.random.default_rng(seed)
    shape = (size, size if same_neurons else size + 3)
    before = rng.integers(1, 9, shape) * (rng.random(shape) < density)
    shuffled, drawn = (
        control(sparse.csr_array(before), rng, same_neurons=same_neurons).toarray()
        for control in (shuffle_edges, random_like)
    )
    assert np.array_equal(np.sort(shuffled), np.sort(before))  # each sender's own counts
    assert np.array_equal((shuffled > 0).sum(0), (before > 0).sum(0))
    assert np.array_equal(np.sort(drawn, None), np.sort(before, None))
    if same_neurons:
        assert (
            shuffled.diagonal().tolist() == drawn.diagonal().tolist() == before.diagonal().tolist()
        )


def test_controls_are_seeded_and_forget_the_wiring():
    ring = sum(np.roll(np.eye(100), shift, 1) for shift in range(1, 6))
    original = Connectome(np.arange(100), ring)
    for control in (original.shuffled, original.randomised):
        first, again, other = (control(seed=seed).counts.toarray() for seed in (1, 1, 2))
        assert np.array_equal(first, again)
        assert not np.array_equal(first, other)
        assert (first * ring).sum() < 0.1 * ring.sum()  # chance is 5%
    assert np.array_equal(original.counts.toarray(), ring)


def test_the_synthetic_wiring_has_the_shape_of_a_mushroom_body():
    body = synthetic_mushroom_body()
    wired = body.counts.toarray() > 0
    claws = wired[np.ix_(body.find("P"), body.find("K"))].sum(0)
    assert (len(claws), claws.min(), claws.max()) == (100, 2, 7)
    assert not wired[:, body.find("P")].any()
    assert body.signs[body.find("APL")].tolist() == [-1]

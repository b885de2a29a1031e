import json
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsefly.agents import PPO, TRPO, count_weights, make_actor, make_critic, remove_units
from sparsefly.agents.connectome import (
    Connectome,
    layers,
    lesion,
    lesioned_ids,
    make_connectome_actor,
    random_lesion,
    record_activity,
    synthetic_mushroom_body,
)
from sparsefly.agents.connectome.actor import damp_loops, initial_weights
from sparsefly.agents.networks.blueprint import describe_actor, rebuild_actor
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env

FORMS = ["layered", "recurrent"]
KINDS = list(product(FORMS, ["free", "dale", "gains"]))

# The types are out of order, and no block is symmetric.
TYPES = np.array(list("KPOKPKO"))
COUNTS = np.array(
    [
        [0, 0, 3, 1, 0, 0, 0],
        [2, 0, 0, 5, 0, 0, 0],
        [0, 0, 0, 0, 0, 1, 2],
        [4, 0, 1, 0, 0, 0, 6],
        [1, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 7],
        [0, 0, 0, 0, 0, 0, 0],
    ]
)
SIGNS = np.array([1, 1, 1, -1, -1, 1, 1])
TINY = Connectome(
    720575940596125860 + np.arange(7),
    COUNTS,
    annotations={"type": TYPES, "transmitter": np.where(SIGNS > 0, "ACH", "GABA")},
)
P, K, OUT = (np.flatnonzero(np.equal(TYPES, name)) for name in "PKO")


@pytest.fixture(scope="module")
def env():
    return make_env("CartPole-v1", num_envs=4, seed=0)


def stirred(actor):
    actor.double()
    with torch.no_grad():
        for parameter in actor.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return actor


def wiring_of(actor):
    """The weights [pre, post] and biases with which the neurons of TINY act on one another."""
    chain = actor.network.layers
    blocks = [(chain[3], P, K), (chain[5], K, OUT)] if len(chain) > 5 else []
    matrix, bias = np.zeros((7, 7)), np.zeros(7)
    for layer, pre, post in blocks or [(chain[2].synapses, range(7), range(7))]:
        with torch.no_grad():
            response = layer(torch.eye(len(pre), dtype=layer.bias.dtype)) - layer.bias
        matrix[np.ix_(pre, post)], bias[post] = response.numpy(), layer.bias.detach().numpy()
    return matrix, bias


def by_hand(actor, form, observations, starts, silent=(), steps=3, leak=1.0):
    """Rates [time, env, neuron] and logits."""
    matrix, bias = wiring_of(actor)
    _, encoder, *_, head = actor.network.layers
    alive = ~np.isin(np.arange(7), silent)
    h, rates = np.zeros((observations.shape[1], 7)), []
    for drive, start in zip(encoder(observations).detach().numpy(), starts.numpy(), strict=True):
        h = np.where(start[:, None] | (form == "layered"), 0, h)
        for _ in range(steps):
            total = h @ matrix + bias
            total[:, P] += drive
            h = (1 - leak) * h + leak * np.tanh(total) * alive
        rates.append(h)
    rates = torch.tensor(np.stack(rates))
    return rates, head(rates[..., OUT])


@pytest.fixture(params=["dense", "sparse"])
def product_kind(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(layers, "_LARGEST_DENSE", 0)


@pytest.mark.usefixtures("product_kind")
@pytest.mark.parametrize(("form", "weights"), KINDS)
def test_outputs_and_derivatives(env, form, weights):
    timing = {"steps": 2, "leak": 0.6} if form == "recurrent" else {}
    options = {"form": form, "weights": weights, "normalize": False, **timing}
    actor = stirred(make_connectome_actor(env, TINY, **options))
    network, x = actor.network, torch.randn(5, 3, 4, dtype=torch.float64)
    starts = torch.rand(5, 3) < 0.3
    keep = (~starts).double()
    outputs = network(x, None, keep)[0]
    torch.testing.assert_close(outputs, by_hand(actor, form, x, starts, **timing)[1])

    tangents = {p: torch.randn_like(p) for p in network.parameters()}

    def moved(by):
        weights = {name: p + by * tangents[p] for name, p in network.named_parameters()}
        return torch.func.functional_call(network, weights, (x, None, keep))[0]

    slope, u = (moved(1e-6) - moved(-1e-6)) / 2e-6, torch.randn_like(outputs)
    gradients = torch.autograd.grad(outputs, list(tangents), u)
    pulled = sum((g * t).sum() for g, t in zip(gradients, tangents.values(), strict=True))
    torch.testing.assert_close(pulled, (u * slope).sum(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("agent", [PPO, TRPO])
@pytest.mark.parametrize(("form", "weights"), KINDS)
def test_learning_keeps_the_constraints(env, form, weights, agent):
    actor = make_connectome_actor(env, TINY, form=form, weights=weights)
    before, _ = wiring_of(actor)
    learner = agent(actor, make_critic(env, hidden=(4,)), learning_rate=0.3)
    batches = iter(make_collector(env, actor, frames_per_batch=24))
    for _ in range(2):
        learner.update(next(batches))
    after, _ = wiring_of(actor)

    expected = COUNTS.copy()
    if form == "layered":
        expected[np.ix_(K, K)] = expected[OUT] = 0
    assert np.array_equal(after != 0, expected != 0)
    assert not np.allclose(before, after)
    if weights != "free":
        assert np.array_equal(np.sign(after), np.sign(expected) * SIGNS[:, None])
    if weights == "gains":  # log(after / before) is a sender's term plus a receiver's
        pre, post = after.nonzero()
        design = np.hstack([np.eye(7)[pre], np.eye(7)[post]])
        change = np.log(after[pre, post] / before[pre, post])
        assert np.allclose(design @ np.linalg.lstsq(design, change)[0], change, atol=1e-3)
        assert before[0, 2] / before[3, 2] == pytest.approx(-3)


@pytest.mark.parametrize("kind", ["sync", pytest.param("multi_sync", marks=pytest.mark.slow)])
def test_torchrl_collectors_follow_the_updates(kind):
    env = make_env("hover", num_envs=4, seed=0)
    actor = make_connectome_actor(env, TINY, form="recurrent", weights="gains", normalize=False)
    agent = PPO(actor, make_critic(env), epochs=1, learning_rate=0.1, minibatch_size=32)
    collector = make_collector(env, actor, frames_per_batch=32, kind=kind)
    try:
        for _, batch in zip(range(3), collector, strict=False):
            recorded = record_activity(actor, batch).rates
            torch.testing.assert_close(recorded, batch["next", "recurrent_state_h"])
            agent.update(batch)
    finally:
        collector.close()


@pytest.mark.parametrize(("form", "weights"), KINDS)
def test_a_stored_actor_can_be_lesioned_and_recorded(env, form, weights):
    def reloaded(actor):
        return rebuild_actor(json.loads(json.dumps(describe_actor(actor))), actor.state_dict())

    original = stirred(
        make_connectome_actor(env, TINY, form=form, weights=weights, normalize=False)
    )
    policy = reloaded(original)
    hurt = reloaded(lesion(lesion(policy, int(TINY.ids[1])), "K&transmitter=GABA"))
    assert lesioned_ids(hurt).tolist() == TINY.ids[[1, 3]].tolist()

    rollout = env.rollout(30, break_when_any_done=False)
    x, starts = rollout["observation"].transpose(0, 1).double(), rollout["next", "done"][..., 0].T
    assert starts[:-1].any()
    for actor, silent in ((policy, []), (hurt, [1, 3])):
        rates, logits = by_hand(original, form, x, starts.roll(1, 0), silent)
        torch.testing.assert_close(actor.network(x, None, ~starts.roll(1, 0))[0], logits)
        activity = record_activity(actor, rollout)
        order = activity.ids - TINY.ids[0]
        torch.testing.assert_close(activity.rates, rates.transpose(0, 1)[..., order])
        assert activity.types.tolist() == TYPES[order].tolist()
    assert record_activity(policy, rollout[0], neurons="O").rates.shape == (30, 2)


@pytest.mark.parametrize("form", FORMS)
def test_random_lesions_match_in_size(env, form):
    actor = make_connectome_actor(env, form=form)
    first, again, other = (lesioned_ids(random_lesion(actor, "O", seed=s)) for s in (0, 0, 1))
    assert len(first) == len(other) == 30
    assert first.tolist() == again.tolist() != other.tolist()
    assert set(lesioned_ids(random_lesion(actor, "O", among="K"))) < set(range(50, 150))
    assert len(lesioned_ids(random_lesion(lesion(actor, "K"), "O"))) == 130
    with pytest.raises(ValueError, match="100 neurons cannot be drawn from the 30"):
        random_lesion(actor, "K", among="O")


def test_experiments_need_the_neurons_that_the_actor_was_made_with(env):
    with pytest.raises(ValueError, match="not made by make_connectome_actor"):
        lesion(make_actor(env), "K")
    actor = make_connectome_actor(env, TINY)
    remove_units(actor.network, "layers.3", [0], example_inputs=torch.zeros(1, 2, 4))
    with pytest.raises(ValueError, match="units have been removed"):
        lesion(actor, "K")


@pytest.mark.parametrize("form", FORMS)
def test_controls_differ_in_wiring_alone(env, form):
    def build(control, seed=0):
        torch.manual_seed(seed)
        actor = make_connectome_actor(env, form=form, weights="dale", control=control)
        edges = [m.edges for m in actor.modules() if isinstance(m, layers.Synapses)]
        return actor, torch.cat(edges, 1)

    (real, edges), (shuffled, swapped), (drawn, placed) = map(build, ["none", "shuffle", "random"])
    for control in (shuffled, drawn):
        assert count_weights(control) == count_weights(real)
        for end in (1, -1):
            assert control.network.layers[end].weight.equal(real.network.layers[end].weight)
    assert swapped.sort().values.equal(edges.sort().values)
    assert not placed.sort().values.equal(edges.sort().values)
    assert not swapped.equal(edges)
    assert swapped.equal(build("shuffle")[1])
    assert not swapped.equal(build("shuffle", seed=1)[1])


def test_the_default_wiring_says_that_it_is_synthetic(env, caplog):
    assert "synthetic" in repr(make_connectome_actor(env).network)
    assert "synthetic" in caplog.text


def test_an_actor_from_files(env, tmp_path):
    np.savetxt(tmp_path / "matrix", COUNTS, "%d")
    (tmp_path / "labels").write_text("\n".join(TYPES))
    options = {"annotations": str(tmp_path / "labels"), "weights": "dale", "min_count": 2}
    with pytest.raises(ValueError, match="no transmitter is known"):
        make_connectome_actor(env, str(tmp_path / "matrix"), **options)
    actor = make_connectome_actor(env, str(tmp_path / "matrix"), inhibitory=[3], **options)
    assert np.sign(wiring_of(actor)[0][np.ix_(K, OUT)]).tolist() == [[1, 0], [0, -1], [0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["O", "P"]}, "no output neuron can be reached"),
        ({"form": "recurrent", "inputs": "K", "outputs": "P"}, "no output neuron can be reached"),
        ({"layers": ["P", "K", "K"]}, "in two layers"),
        ({"layers": "PKO"}, "at least two groups"),
        ({"layers": ["P", "KC"]}, "no neuron matches 'KC'"),
        ({"layers": ["P", []]}, "at least one neuron"),
        ({"inputs": "P"}, "need form='recurrent'"),
        ({"inhibitory": "K"}, "free weights have no sign"),
        ({"control": "shuffled"}, "none, shuffle, random"),
        ({"control_seed": -1}, "control_seed"),
        ({"regions": "EB"}, "path of a file"),
        ({"steps": 0}, "steps"),
        ({"leak": 2}, "leak"),
    ],
)
def test_bad_options(env, options, message):
    with pytest.raises(ValueError, match=message):
        make_connectome_actor(env, TINY, **options)


def test_outputs_that_are_cut_off_are_reported(env):
    with pytest.warns(UserWarning, match=f"2 of 4 output neurons.*{TINY.ids[1]}"):
        make_connectome_actor(env, TINY, form="recurrent", inputs="K", outputs=["P", "O"])


@given(st.integers(0, 999), st.booleans())
def test_loops_start_stable_and_feed_forward_paths_keep_their_strength(seed, signed):
    torch.manual_seed(seed)
    body = synthetic_mushroom_body(seed=seed).select(["P", "K", "APL"]).randomised(seed=seed)
    counts = body.counts.tolil()
    counts[:, :10] = 0
    weights = initial_weights(counts.tocsr(), np.ones(len(body)) if signed else None)
    damped = damp_loops(weights).toarray()
    assert abs(np.linalg.eigvals(damped)).max() < 1
    assert np.array_equal(damped[:, :10], weights.toarray()[:, :10])

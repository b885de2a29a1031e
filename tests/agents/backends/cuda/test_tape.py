"""Small functions through the backend, each beside the same function called plainly."""

import gc
import random
import weakref
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from graph_cases import build
from torch import distributions as D
from torch import nn

from sparsefly.agents import TRPO, Fisher
from sparsefly.agents.backends.cuda import products, replay
from sparsefly.agents.backends.cuda.graphs import Graphs
from sparsefly.agents.backends.cuda.recording import Recorder
from sparsefly.agents.backends.cuda.rehearsal import Rehearsal
from sparsefly.agents.backends.cuda.snapshot import Snapshot
from sparsefly.collectors import make_collector
from sparsefly.envs import FlyEnv

on_either = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def outcome(make, device, graphs, calls):
    """`make(device)` gives a function and its argument."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    device, notes, results = torch.empty(0, device=device).device, [], []
    function, given = make(device)
    with Rehearsal() if graphs and device.type == "cpu" else nullcontext():
        for _ in range(calls):
            serve = graphs and partial(graphs.serve, "it", function, (given,), device, notes.append)
            results.append(serve() if serve else function(given))
    return results, [note for note in notes if note]


def served(make, device="cpu", calls=7):
    """The count of replays and the notes, once the results have been seen to be the plain ones."""
    found, notes = outcome(make, device, graphs := Graphs(), calls)
    torch.testing.assert_close(found, outcome(make, device, None, calls)[0])
    return graphs.stages["it"].replays, notes


def rebinding(device):
    def step(own):
        own.past = [*own.past[1:], own.past[0] + own.past[1]]
        own.total.add_(own.past[-1])
        return own.past[0], own.total[1:] * 1

    ones = torch.ones(3, device=device)
    return step, SimpleNamespace(past=[ones, 2 * ones], total=0 * ones)


def drawing(device):
    def draw(own):
        noise = torch.rand(4, generator=own, device=device)
        choice = D.Categorical(logits=noise, validate_args=False).sample()
        normal = D.Normal(noise, noise + 1, validate_args=False).sample()
        kl = D.kl_divergence(
            *(D.Categorical(logits=x, validate_args=False) for x in (noise, normal))
        )
        return noise, choice, normal, kl, torch.randperm(9, device=device)

    return draw, torch.Generator(device).manual_seed(1)


def constants(device):
    def fill(x):
        y = x * torch.tensor([1.0, 2.0, 3.0], device=device)
        y[0], y[:, 1] = 5.0, torch.where(y[:, 0] > 0, 1.0, 2.0)
        y[y[:, 2] > 4] = -1.0
        return y[:, [2, 0]] * torch.tensor(2.0).sqrt()

    return fill, torch.randn(2, 3, device=device)


def training_an_lstm(device):
    def step(own):
        own.optimizer.zero_grad()
        own.norm(own.core(torch.randn(3, 4, 2, device=device))[0][-1]).sin().sum().backward()
        own.optimizer.step()
        return own.core.bias_hh_l0.grad, own.norm.running_mean.clone()

    core, norm = nn.LSTM(2, 3, device=device), nn.BatchNorm1d(3, device=device)
    optimizer = torch.optim.SGD([*core.parameters(), *norm.parameters()], 0.1, momentum=0.9)
    return step, SimpleNamespace(core=core, norm=norm, optimizer=optimizer)


@on_either
@pytest.mark.parametrize("make", [rebinding, drawing, constants, training_an_lstm])
def test_replays_go_on_as_plain_calls_do(make, device):
    replays, notes = served(make, device)
    assert (replays >= 3, notes) == (True, [])


def out_of_sight(value):
    """A box that the snapshot does not look into."""
    return cache(lambda: [value])


def baked_in_rate(device):
    def descend(weight):
        rate()[0] *= 0.999
        return weight.sub_(weight, alpha=rate()[0]).clone()

    rate = out_of_sight(0.1)
    return descend, torch.ones(2, device=device)


def rebound_state(device):
    def step(x):
        state()[0] = state()[0] + x
        return state()[0]

    state = out_of_sight(torch.zeros(2, device=device))
    return step, torch.ones(2, device=device)


def rebound_variable(device):
    def step():
        nonlocal state
        state = state + 1
        return state

    state = torch.zeros(2, device=device)
    return (lambda function: function()), step


def repeated_noise(device):
    generator = out_of_sight(np.random.default_rng(0))
    return of_ones(lambda x: x + torch.from_numpy(generator()[0].normal(size=2)).to(x))(device)


def written_unseen(device):
    total = out_of_sight(torch.zeros(2, device=device))
    return of_ones(lambda x: total()[0].add_(x).clone())(device)


def counting(device):
    def step(own):
        own.calls += 1
        return own.x * (own.calls > 9)

    return step, SimpleNamespace(calls=0, x=torch.ones(2, device=device))


def of_ones(function):
    return lambda device: (function, torch.ones(2, device=device))


REFUSED = {
    "a baked-in learning rate": (baked_in_rate, "aten.sub_.Tensor (test_tape.py:*) takes other"),
    "a rebound state": (rebound_state, "aten.add.Tensor (*) reads a tensor that is replaced"),
    "a rebound variable": (rebound_variable, "it changes *state, which a replay could not"),
    "repeated noise": (repeated_noise, "* takes other numbers from Python each call"),
    "a rare branch": (of_ones(lambda x: x * (random.random() < 0.3)), "it draws from Python's"),
    "a hidden write": (written_unseen, "aten.add_.Tensor (*) writes to a tensor that is kept"),
    "a counter": (counting, "SimpleNamespace.calls changes from call to call"),
    "a mask": (of_ones(lambda x: x[x > 0]), "aten.index.Tensor (*) reads the device"),
    "a list": (of_ones(lambda x: x * x.tolist()[0]), "* (test_tape.py:*) *"),
    "a branch": (of_ones(lambda x: x * 2 if x.sum() > 0 else x), "aten._local_scalar_dense"),
}


@on_either
@pytest.mark.parametrize("case", REFUSED)
def test_what_a_replay_would_get_wrong_is_named_and_runs_plainly(case, device):
    make, cause = REFUSED[case]
    replays, notes = served(make, device, calls=12)
    assert (replays, len(notes)) == (0, 1)
    assert fnmatch(notes[0], cause + "*"), notes


def test_a_graph_whose_noise_repeats_fails_its_self_check(monkeypatch):
    def captured(play, device, generators):
        frozen = play()
        return lambda: frozen

    monkeypatch.setattr(replay, "captured", captured)
    replays, notes = served(drawing)
    assert (replays, notes) == (0, ["its graph failed its self-check, in a result"])


def test_what_is_recorded_and_captured_has_a_fixed_order(monkeypatch):
    def note():
        seen.append((torch.autograd.is_multithreading_enabled(), cudnn.deterministic))

    def captured(play, device, generators):
        note()
        return play

    seen, cudnn, graphs, x = [], torch.backends.cudnn, Graphs(), torch.ones(2)
    monkeypatch.setattr(replay, "captured", captured)
    for _ in range(4):
        graphs.serve("it", lambda x: note() or x * 2, (x,), x.device, lambda _: None)
    note()
    assert seen == [(True, False), *[(False, True)] * 3, (True, False)]


@torch.library.custom_op("sparsefly_tests::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    """Neither its tags nor the sync debug mode show that it waits."""
    if x.is_cuda:
        torch.cuda.synchronize()
    elif spoiling:
        raise RuntimeError("operation not permitted when stream is capturing")
    return x + 1


spoiling = []


@on_either
def test_a_spoilt_capture_names_its_operator_and_leaves_later_ones_unharmed(device, monkeypatch):
    def captured(play, device, generators):
        spoiling.append(True)
        try:
            play()
        finally:
            spoiling.clear()
            raise RuntimeError("operation failed due to a previous error during capture")

    with monkeypatch.context() as patched:
        if device == "cpu":
            patched.setattr(replay, "captured", captured)
        replays, notes = served(of_ones(lambda x: wait(torch.rand_like(x) @ x.diag())), device)
    assert (replays, len(notes)) == (0, 1)
    assert fnmatch(notes[0], "sparsefly_tests.wait.default (test_tape.py:*) can't be captured*")
    assert served(drawing, device) == (4, [])


@on_either
def test_graphs_that_share_a_pool_replay_in_any_order_and_outlive_each_other(device):
    def product(x):
        return (x @ x.T).tanh() @ x

    inputs = [torch.randn(rows, 2048, device=device) / 50 for rows in (8, 24, 16)]
    graphs = Graphs()

    def run(*order):
        with Rehearsal() if device == "cpu" else nullcontext():
            found = [
                graphs.serve(str(n), product, (inputs[n],), inputs[n].device, lambda _: None)
                for n in order
            ]
        torch.testing.assert_close(found, [product(inputs[n]) for n in order])

    run(0, 0, 0, 1, 1, 1, 1, 0)
    del graphs.stages["0"]  # torch frees cuBLAS's workspace with it
    gc.collect()
    torch.cuda.empty_cache()
    run(1, 2, 2, 2, 2, 1, 2)
    assert [stage.replays for stage in graphs.stages.values()] == [3, 2]


def test_no_collection_can_free_a_graph_while_a_fisher_product_is_captured(monkeypatch):
    monkeypatch.setattr(replay, "torch", mock.MagicMock())
    monkeypatch.setattr(replay, "_latest", {})
    seen = []
    replay.recorded(lambda _: seen.append(gc.isenabled()), torch.ones(2))
    assert (seen, gc.isenabled()) == ([False], True)


def test_a_setting_that_keeps_changing_is_recorded_ever_more_rarely():
    graphs, own = Graphs(), SimpleNamespace(x=torch.ones(2), gain=0)
    for call in range(100):
        own.gain = call // 5
        found = graphs.serve("it", lambda o: o.x * o.gain, (own,), own.x.device, lambda _: None)
        assert found.tolist() == [own.gain] * 2
    assert graphs.stages["it"].captures <= 5


@on_either
def test_each_fisher_operator_of_a_users_lstm_replays_its_own_products(device, monkeypatch):
    def operator(x):
        return Fisher(core, lambda: D.Normal(core(x)[0], x.new_ones(()), validate_args=False), 0.1)

    monkeypatch.setattr(products, "_PATIENCE", 1)
    core, inputs = nn.LSTM(2, 3, device=device), torch.randn(2, 3, 4, 2, device=device)
    vectors = torch.randn(5, sum(p.numel() for p in core.parameters()), device=device)
    wanted = [[operator(x) @ vector for x in inputs] for vector in vectors]
    with Rehearsal() if device == "cpu" else nullcontext():
        pair = list(map(operator, inputs))
        torch.testing.assert_close([[each @ vector for each in pair] for vector in vectors], wanted)
    assert [products._graphs[each].stages["product"].replays for each in pair] == [2, 2]
    graphs = weakref.ref(products._graphs[pair[1]])
    del pair
    gc.collect()
    assert graphs() is None


def test_a_graph_holds_few_of_its_temporaries_at_once():
    def chain(x):
        for _ in range(50):
            x = x.sin()
        return x

    with Recorder([(x := torch.ones(1000)).untyped_storage()], x.device) as recorder:
        wanted = recorder.view_of(chain(x)).buffer
    with torch.profiler.profile(profile_memory=True) as profile:
        recorder.tape.play({0: x}, {wanted})
    changes = [
        e.self_cpu_memory_usage for e in sorted(profile.events(), key=lambda e: e.time_range.start)
    ]
    assert x.nbytes <= max(np.cumsum(changes)) <= 3 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("task", ["plume", "plume_memory", "homing", "hover", "fixation"])
def test_no_tensor_of_the_hosts_enters_an_iteration(task):
    """The meta device stands for a GPU here, since a rehearsal has only one device."""
    example = build(task=task, algorithm=TRPO, memory="lstm")
    agent = TRPO(example.agent.actor.to("meta"), example.agent.critic.to("meta"), cg_steps=1)
    agent.optimizer = torch.optim.SGD(agent.critic.parameters())  # Adam would count on the host
    env = FlyEnv(example.env.task, num_envs=2, device="meta")
    collector = make_collector(env, agent.actor, frames_per_batch=4)

    def iteration():
        rollout = agent.read(collector.collect())
        agent._try(rollout, agent._propose(rollout, 0.01)[0], 1.0)

    iteration()
    meta = torch.device("meta")
    with Recorder(Snapshot((agent, collector), meta).storages, meta) as recorder:
        iteration()
    assert recorder.obstacle is None


def test_constants_of_the_host_are_uploaded_and_its_other_tensors_refused():
    x, kept = torch.ones(2, device="meta"), torch.tensor(3.0)

    def recorded(function):
        with Recorder([x.untyped_storage()], x.device) as recorder:
            function()
        return recorder

    made = recorded(lambda: x * torch.tensor(2.0).sqrt() + float(torch.tensor(1.0)))
    assert (made.obstacle, [c.tensor.device for c in made.tape.constants()]) == (None, [x.device])
    assert recorded(lambda: x * kept).obstacle.endswith("involves a tensor on cpu")
    assert recorded(lambda: x * torch.rand(())).obstacle.endswith("draws on cpu")


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_follows_cudas_rules_and_restores_torch_after_a_failure(monkeypatch, fails):
    """Against a stand-in for `torch.cuda`, which shows only the order of the calls."""
    log, cuda = [], mock.MagicMock()

    @contextmanager
    def entered(name, *_, **__):
        log.append(name)
        try:
            yield
        finally:
            log.append(f"left {name}")

    def play():
        log.append(("play", gc.isenabled()))
        if fails and "capture" in log:
            raise RuntimeError("not permitted")

    cuda.stream, cuda.graph = partial(entered, "side stream"), partial(entered, "capture")
    cuda.get_sync_debug_mode.return_value, cuda.set_sync_debug_mode = 0, log.append
    cuda.CUDAGraph.return_value.register_generator_state = log.append
    monkeypatch.setattr(replay, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(replay, "_shared", cache(replay._shared.__wrapped__))
    with pytest.raises(RuntimeError, match="not permitted") if fails else nullcontext():
        replay.captured(play, torch.device("cuda:0"), ["the env's generator"])
    warm_up, capture = ["error", ("play", True), 0], ["capture", ("play", False), "left capture"]
    assert log == [*warm_up, "the env's generator", "side stream", *capture, "left side stream"]
    assert gc.isenabled()
    assert len(replay._shared(torch.device("cuda:0"))[1]) == (not fails)

"""Users' own modules get the kernels where they can, and always give what `eager` gives."""

import math
from functools import partial

import pytest
import torch
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torchrl.data import Binary, Unbounded
from torchrl.modules import (
    MLP,
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from toys import Toy

from sparsefly.agents import PPO, TRPO, Normalizer, apply_masks
from sparsefly.agents.backends.cpu import epochs, outputs, stepping
from sparsefly.training import Trainer

SEEN = []
GAIN = 0.5


class Rich(Toy):
    """Also gives a nested entry and a mask, and takes one-hot actions."""

    def __init__(self, discrete):
        super().__init__(64, discrete)
        self.observation_spec["more", "age"] = Unbounded((64, 1))
        self.observation_spec["valid"] = Binary(3, (64, 3), dtype=torch.bool)

    def _entries(self, is_init):
        valid = torch.arange(3) != self.age[:, None] % 4
        return super()._entries(is_init) | {("more", "age"): self.age[:, None] / 3, "valid": valid}

    def raw_step(self, action):
        return super().raw_step(action.argmax(1) if self.discrete and action.ndim > 1 else action)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_std = nn.Parameter(torch.tensor([[-0.3, 0.2]]))
        self.body = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(0.1))
        self.mean = nn.Linear(6, 2)

    def forward(self, x):
        mean = self.mean(self.body(x))
        return mean, self.log_std.exp().expand_as(mean)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 6), nn.Linear(6, 5)])
        self.spread, self.mean, self.limits = nn.Linear(5, 2), nn.Linear(5, 2), (-0.2, 0.1)

    def features(self, x):
        for layer in self.layers:
            x = F.relu(layer(x))
        return x

    def forward(self, x):
        h = self.features(x.float())
        log_std = torch.clamp(self.spread(h) / 2, *self.limits) - math.log(2)
        return GAIN * torch.tanh(self.mean(h)), log_std.exp()


def chain(size, *after, inputs=3):
    hidden = [nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 5), nn.ReLU(inplace=True)]
    return nn.Sequential(Normalizer(inputs), *hidden, nn.Linear(5, size), *after)


def masked(module):
    apply_masks(module, {"1.weight": torch.rand(6, 3) < 0.6})
    return module


def gaussian(module, kind=IndependentNormal, reads=("observation",), **options):
    if not isinstance(module, TensorDictSequential):
        module = TensorDictModule(module, list(reads), ["loc", "scale"])
    options = {"distribution_kwargs": options, "return_log_prob": True}
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=kind, **options)


def choice(kind, **more):
    module = TensorDictModule(chain(3), ["observation"], ["scores"])
    return ProbabilisticActor(module, {"logits": "scores", **more}, distribution_class=kind)


def in_two_parts():
    body = TensorDictModule(MLP(4, 6, num_cells=[5]), ["observation", ("more", "age")], ["h"])
    head = nn.Sequential(nn.Tanh(), nn.Linear(6, 4), NormalParamExtractor())
    return gaussian(TensorDictSequential(body, TensorDictModule(head, ["h"], ["loc", "scale"])))


def extracted(mapping):
    return gaussian(chain(4, NormalParamExtractor(mapping, scale_lb=0.3)))


BOUNDS = {"low": torch.tensor([-3.0, 0.0]), "high": torch.tensor([1.0, 0.5])}
STYLES = {
    "squashed": lambda: gaussian(masked(chain(4, NormalParamExtractor())), TanhNormal, **BOUNDS),
    "own class": lambda: gaussian(Own(), D.Normal),
    "two heads": lambda: gaussian(TwoHeads(), TanhNormal),
    "masked choice": lambda: choice(MaskedCategorical, mask="valid"),
    "in two parts": in_two_parts,
    "added scale": lambda: gaussian(chain(2, AddStateIndependentNormalScale(2))),
    "fixed scale": lambda: gaussian(chain(2, AddStateIndependentNormalScale(2, make_param=False))),
    "choice": lambda: choice(D.Categorical),
    "one-hot choice": lambda: choice(OneHotCategorical),
    "torch's one-hot choice": lambda: choice(D.OneHotCategorical),
    **{name: partial(extracted, name) for name in ("exp", "softplus", "relu", "expln", "none")},
}


def train(make_actor, backend, discrete=False, algorithm=None):
    """Two iterations. Returns the trainer, and all that it collected, learnt and reported."""
    torch.manual_seed(0)
    actor, critic = make_actor(), ValueOperator(chain(1))
    options = {"epochs": 2, "learning_rate": 0.01, "entropy_weight": 0.1, "minibatch_size": 256}
    agent = (algorithm or partial(PPO, **options))(actor, critic)
    trainer = Trainer(agent, Rich(discrete), frames_per_batch=512, backend=backend)
    figures = [stats.metrics for stats in trainer.iterate(1024)]
    figures = [{k: v for k, v in each.items() if k.startswith("agent/")} for each in figures]
    return trainer, [actor.state_dict(), critic.state_dict(), agent.latest.to_dict(), figures]


@pytest.fixture
def served(monkeypatch):
    """The kinds of fast form that have run."""
    kinds = set()
    forms = stepping.ArrayStepper, epochs.PPOEpochs, epochs.CriticEpochs, outputs.ChainValues
    for kind, name in zip(forms, ("__call__", "run", "run", "run"), strict=True):
        note = partial(lambda run, self, *a: kinds.add(type(self).__name__) or run(self, *a))
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, note=note, method=method: note(method, *a))
    return kinds


def some_quick(names, count):
    return [pytest.param(x, marks=[pytest.mark.slow] * (n >= count)) for n, x in enumerate(names)]


@pytest.mark.parametrize("style", some_quick(STYLES, 4))
def test_the_kernels_give_what_torch_gives(style, served):
    trainer, found = train(STYLES[style], "auto", "choice" in style)
    assert trainer.backend_notes == []
    assert served == {"ArrayStepper", "PPOLearning"}
    _, wanted = train(STYLES[style], "eager", "choice" in style)
    torch.testing.assert_close(found, wanted, atol=3e-4, rtol=1e-3)


@pytest.mark.slow
def test_trpo_fits_a_users_critic_with_them(served):
    algorithm = partial(TRPO, damping=1.0, cg_steps=3)
    found, wanted = (train(STYLES["own class"], b, False, algorithm)[1] for b in ("auto", "eager"))
    assert served == {"ArrayStepper", "CriticEpochs", "ChainValues"}
    torch.testing.assert_close(found[:3], wanted[:3], atol=3e-4, rtol=1e-3)


class Counts(Own):
    calls = 0

    def forward(self, x):
        self.calls += 1
        mean = self.mean(self.body(x))
        return mean + 0.1 * (self.calls > 20), self.log_std.exp().expand_as(mean)


class Logs(Own):
    def forward(self, x):
        SEEN.append(len(x))
        mean = self.mean(self.body(x))
        return mean, self.log_std.exp().expand_as(mean)


class Branches(Own):
    def forward(self, x):
        mean = self.mean(self.body(x))
        return 2 * mean if x.shape[0] == 256 else mean, self.log_std.exp().expand_as(mean)


class Swallows(Own):
    def forward(self, x):
        mean = self.mean(self.body(x))
        try:
            mean = mean.clone()
        except Exception:
            mean = mean * 1.0001
        return mean, self.log_std.exp().expand_as(mean)


class Draws(Own):
    def forward(self, x):
        torch.rand(1)
        mean = self.mean(self.body(x))
        return mean, self.log_std.exp().expand_as(mean)


def changed(change):
    actor = gaussian(module := Own())
    change(module)
    return actor


OTHERS = {
    "sets calls": lambda: gaussian(Counts()),
    "uses SEEN": lambda: gaussian(Logs()),
    "branches on a tensor": lambda: gaussian(Branches()),
    "a try": lambda: gaussian(Swallows()),
    "uses rand": lambda: gaussian(Draws()),
    "body.1 has a hook": lambda: changed(
        lambda m: m.body[1].register_forward_hook(lambda _, x, y: SEEN.append(len(y)))
    ),
    "body.1 is a GELU": lambda: changed(lambda m: m.body.__setitem__(1, nn.GELU())),
    "mean has no bias": lambda: changed(lambda m: setattr(m.mean, "bias", None)),
    "its tanh_loc": lambda: gaussian(Own(), TanhNormal, tanh_loc=True),
    "is a Laplace": lambda: gaussian(Own(), D.Laplace),
}


@pytest.mark.parametrize("reason", some_quick(OTHERS, 2))
def test_anything_else_runs_as_it_is_written_and_the_run_says_why(reason):
    results = []
    for backend in ("eager", "auto"):
        SEEN.clear()
        trainer, found = train(OTHERS[reason], backend)
        results.append([found, list(SEEN)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert [reason in note for note in trainer.backend_notes] == [True, True]


def test_a_setting_that_changes_in_mid_run_is_followed(monkeypatch):
    torch.manual_seed(0)
    agent = PPO(gaussian(module := TwoHeads()), chain(1), epochs=1)
    iterations = Trainer(agent, Toy(), frames_per_batch=60).iterate(1e6)
    next(iterations)
    module.limits = (-9.0, -8.0)
    monkeypatch.setitem(globals(), "GAIN", 0.0)
    next(iterations)
    assert 0 < agent.latest["action"].abs().max() < 1e-3

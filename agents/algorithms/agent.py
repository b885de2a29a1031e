"""What all agents share. An agent learns from batches, and knows nothing of the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Adam, Optimizer

from ..checks import Share, checked
from ..delay import DelayedOptimizer
from ..delay.common import parameters_of
from ..networks import adapter, modes
from ..networks.blueprint import check_outline, outline
from ..networks.modules import LOG_PROB_KEY, VALUE_KEY
from ..networks.normalizer import Moments
from ..networks.recurrent import State
from ..networks.specs import MASK_KEY
from ..surgery import resize_to
from ..surgery.format_1 import read_as_format_1
from ..walk import parameter_set
from .advantages import generalized_advantages, standardised
from .rollout import from_format_1, minibatches, policy_weight, read_rollout, weighted_mean

Metrics = Mapping[str, float | str | Tensor]

_STATE_FORMAT = 2
_OF_THE_LOSS = ("actor", "critic", "clip", "entropy_weight", "value_weight")


class Agent(ABC):
    """An actor, a critic and the rule that improves them. A subclass writes `update`.

    The actor is a TorchRL probabilistic module. The critic writes `state_value`, or is a plain
    module from the actor's observation to values. It predicts returns divided by `return_scale`.
    Both are kept in evaluation mode, and their running statistics move only between updates.

    An optimiser that is set as an attribute joins `optimizers`, so that checkpoints hold it and
    pruning keeps it in step. Checkpoints also hold modules that are set as attributes.
    """

    steps_per_update: int | None = None
    """Set by an agent that must update after this many env steps, whatever the batch size."""
    _has_seen_rewards = False

    @checked
    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        gamma: Share = 0.99,
        normalize_returns: bool = True,
    ) -> None:
        if not (isinstance(actor, TensorDictModuleBase) and hasattr(actor, "get_dist")):
            raise TypeError(
                f"the actor must come from make_actor or be a TorchRL ProbabilisticActor, and a "
                f"{type(actor).__name__} gives no distribution"
            )
        if not isinstance(critic, TensorDictModuleBase):
            read = [key for key in adapter.senses(actor) if key != MASK_KEY]
            critic = TensorDictModule(
                critic, read if len(read) == 1 else ["observation"], VALUE_KEY
            )
        if VALUE_KEY not in critic.out_keys:
            raise ValueError(f"the critic must write {VALUE_KEY!r}, not {critic.out_keys}")
        both = set(adapter.state_keys(actor)) & set(adapter.state_keys(critic))
        if both and not set(actor.parameters()) & set(critic.parameters()):
            raise ValueError(
                f"the actor and the critic both keep a memory under {sorted(map(str, both))}: "
                "give the critic's recurrent module keys of its own"
            )
        self.actor: Any = actor
        self.critic: Any = critic
        self.gamma, self.normalize_returns = gamma, normalize_returns
        self.optimizers: list[Optimizer] = []
        self.latest: TensorDictBase | None = None
        """The rollout of the last update, on which schedules measure gradients and changes."""
        self.lagging: list[TensorDictBase] = []
        """Rollouts that have not been learnt from yet."""
        self._returns = Moments().to(self.device)
        self._critic_state: State = {}
        modes.note_dropout(actor, "actor")
        modes.note_dropout(critic, "critic")
        self.hold_still()

    @abstractmethod
    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Metrics:
        """Learn from a collector's batch, and return figures to log. `progress` is from 0 to 1."""

    @property
    def device(self) -> torch.device:
        return next(self.actor.parameters()).device

    @property
    def return_scale(self) -> Tensor:
        """The root mean square of the returns so far, or 1 if they are not normalised."""
        return (self._returns.variance + self._returns.mean.square()).sqrt().clamp(min=1e-6)

    def parameters(self) -> list[Tensor]:
        """Those of the actor and the critic, once each."""
        return list(dict.fromkeys([*self.actor.parameters(), *self.critic.parameters()]))

    def hold_still(self) -> None:
        """Put both networks in evaluation mode, as they must be to act and to learn."""
        modes.hold_still(self.actor)
        modes.hold_still(self.critic)

    @torch.no_grad()
    def ratio_error(self, batch: TensorDictBase) -> float:
        """The mean |log ratio|, which is 0 on a batch that the actor has just collected."""
        rollout = read_rollout(batch.to(self.device), self.actor)
        log_ratio = adapter.log_prob(self.actor, rollout) - rollout[LOG_PROB_KEY]
        return float(weighted_mean(log_ratio.abs(), policy_weight(rollout)))

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch as a rollout, [env, time], which also becomes `latest`."""
        held = {p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        strays = held - parameter_set(self.actor, self.critic)
        if strays and {p for p in self._trained() if p.requires_grad} - held:
            raise RuntimeError(
                "the optimiser holds a parameter that the networks no longer have. When you change "
                "their layers, pass optimizers=agent.optimizers, or use Trainer.remove_units"
            )
        self.hold_still()
        device = self.device
        self.latest = read_rollout(
            batch if batch.device == device else batch.to(device), self.actor
        )
        return self.latest

    def distribution(self, steps: TensorDictBase) -> Distribution:
        """The actor's present distribution over a rollout or a minibatch."""
        return adapter.distribution(self.actor, steps)

    def value(self, steps: TensorDictBase) -> Tensor:
        """The critic's present outputs, shaped like `value_target`."""
        return adapter.value(self.critic, steps)

    def minibatches(self, rollout: TensorDictBase, size: int | None) -> Iterator[TensorDictBase]:
        """One shuffled pass. They hold whole sequences if a network has a memory."""
        return minibatches(rollout, size, any(map(adapter.is_recurrent, (self.actor, self.critic))))

    @torch.no_grad()
    def estimate_advantages(
        self, rollout: TensorDictBase, gae_lambda: float, ratio: Tensor | None = None
    ) -> None:
        """Add the standardised `advantage`, and the critic's `state_value` and `value_target`.

        `ratio` is the present policy's probability over the collecting one's. Truncated at 1, it
        cuts the traces as in V-trace (Espeholt et al. 2018).
        """
        is_new = "value_target" not in rollout
        value, next_value, last_state = adapter.bootstrap(self.critic, rollout, self._critic_state)
        reward, terminated, done = (rollout["next", k] for k in ("reward", "terminated", "done"))
        if self.normalize_returns and not (self._has_seen_rewards or self.steps_per_update):
            self._guess_scale(reward, done, gae_lambda)
        scale = self.return_scale.to(value.dtype)
        trust = 1.0 if ratio is None else ratio.clamp(max=1.0).unsqueeze(-1)
        trace = gae_lambda * (trust.roll(-1, 1) if isinstance(trust, Tensor) else trust)
        advantage = generalized_advantages(
            reward, value * scale, next_value * scale, terminated, done, self.gamma, trace
        )
        returns = value * scale + trust * advantage
        if is_new:
            # Cleared here, as the next batch need not say which episodes are new.
            self._critic_state = {
                key: adapter.cleared(state.nan_to_num(0.0), done[:, -1])
                for key, state in last_state.items()
            }
            if self.normalize_returns:
                self._returns.update(returns)
        rollout[VALUE_KEY] = value
        rollout["value_target"] = returns / self.return_scale.to(value.dtype)
        rollout["advantage"] = standardised(advantage, policy_weight(rollout).unsqueeze(-1))

    def _guess_scale(self, reward: Tensor, done: Tensor, gae_lambda: float) -> None:
        """An untrained critic's errors are about `return_scale`, and must not drown the rewards.

        It takes a batch that is long enough to show what they add up to.
        """
        zeros, moments = torch.zeros_like(reward), self._returns
        returns = generalized_advantages(reward, zeros, zeros, done, done, self.gamma, gae_lambda)
        guess = moments.variance.fmin(returns.double().square().mean())
        moments.variance.copy_(torch.where(moments.count == 0, guess, moments.variance))
        self._has_seen_rewards = True

    def update_normalizers(self, rollout: TensorDictBase, *modules: nn.Module) -> None:
        """Of both networks by default. Call it last, or ratios would not start at 1."""
        modes.update_statistics(modules or (self.actor, self.critic), rollout)

    def keep_units(self, kept: Mapping[str, Tensor]) -> None:
        """Cut stored recurrent states down to the units that stay, given by state key."""
        rollouts = self.lagging if self.latest is None else [self.latest, *self.lagging]
        for stored in (self._critic_state, *rollouts):
            for key in filter(stored.__contains__, kept):
                stored[key] = stored[key].index_select(-1, kept[key])

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _STATE_FORMAT,
            "actor": self.actor.state_dict(),
            "critic": self.critic.state_dict(),
            "outlines": {"actor": outline(self.actor), "critic": outline(self.critic)},
            "others": {name: tensor.detach() for name, tensor in self._other_tensors().items()},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "returns": self._returns.state_dict(),
            "critic_state": dict(self._critic_state),
            "lagging": [rollout.to_dict() for rollout in self.lagging],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Layers shrink and gain masks as needed to take the saved weights."""
        if (version := state.get("format", 1)) > _STATE_FORMAT:
            raise ValueError(
                f"the agent's state has format {version}: upgrade sparsefly to load it"
            )
        for role, saved in state.get("outlines", {}).items():
            check_outline(getattr(self, role), saved, role)
        for module, weights in ((self.actor, state["actor"]), (self.critic, state["critic"])):
            if version == 1:
                read_as_format_1(module, weights, self.optimizers)
            resize_to(module, weights, optimizers=self.optimizers)
            module.load_state_dict(weights)
        others = self._other_tensors()
        for name, saved in state.get("others", {}).items():
            if name not in others:
                raise ValueError(f"the state holds {name}: set that on the agent before loading")
            others[name].data.copy_(saved)
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._returns.load_state_dict(state["returns"])
        self._critic_state = {k: v.to(self.device) for k, v in state["critic_state"].items()}
        lagging = [from_format_1(steps) for steps in state.get("waiting", ())]
        lagging += [TensorDict(s, s["is_init"].shape[:2]) for s in state.get("lagging", ())]
        self.lagging = [rollout.to(self.device) for rollout in lagging]

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(value, Optimizer) and value not in self.optimizers:
            place = self.optimizers.index(old) if old in self.optimizers else len(self.optimizers)
            self.optimizers[place : place + 1] = [value]
        if name in _OF_THE_LOSS and hasattr(loss := vars(self).get("loss"), name):
            setattr(loss, name, value)
        super().__setattr__(name, value)

    def _other_tensors(self) -> dict[str, Tensor]:
        """Those of any modules that the agent holds beside its own three."""
        modules = nn.ModuleList([self.actor, self.critic, self._returns])
        known = {tensor.data_ptr() for tensor in chain(modules.parameters(), modules.buffers())}
        return {
            path: tensor
            for name, module in vars(self).items()
            if isinstance(module, nn.Module)
            for path, tensor in chain(module.named_parameters(name), module.named_buffers(name))
            if not (tensor.data_ptr() in known or tensor.is_meta)
        }

    def _trained(self) -> Iterable[Tensor]:
        """The parameters that the optimisers are meant to hold."""
        return self.parameters()

    def _adam(
        self, parameters: Iterable[Tensor], rate: float, delay: int = 0, **options: Any
    ) -> Optimizer:
        group = {"params": [p for p in parameters if p.requires_grad], "initial_lr": rate}
        fused = self.device.type in ("cpu", "cuda")
        adam = Adam([group | {"decayed": [rate, 1.0]}], rate, fused=fused, **options)
        return DelayedOptimizer(adam, delay) if delay else adam

    def decay_rates(self, progress: float) -> None:
        """Lower each learning rate linearly, from wherever a user or a scheduler last put it."""
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            rate, share = group.get("decayed", (group["lr"], 1.0))
            if group["lr"] != rate or "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"]) / (share or 1.0)
            share = max(1.0 - progress, 0.0)
            group["lr"] = group["initial_lr"] * share
            group["decayed"] = [group["lr"], share]

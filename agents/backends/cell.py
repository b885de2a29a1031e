"""One layer of a built-in cell over a sequence: its values, tangents (J v) and gradients (Jᵀ u).

All weights and biases are joined in one matrix M. With s the state, whose first part is h, k the
constants and ⊙ elementwise,

    z = [h₋, 1, x] M                          s = update(z, k, s₋)
    dz = [h₋, 1, x] dM + [dh₋, 0, dx] M       ds = ∂s/∂z ⊙ dz + ∂s/∂k ⊙ dk + ∂s/∂s₋ ⊙ ds₋

and the gradients are the same recurrence run backwards. The slopes come from `rule`. `keep` is 0
where an episode starts, and clears what is carried over. Sequences are [time, env, feature], and
states [part, time, env, unit]. No fused RNN operator is ever differentiated.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..networks.cells import UnitwiseCell
from .cpu.cell_loops import CompiledLoops, padded
from .cpu.launch import compiled_for
from .rule import Rule, evaluate, rule_of, slope


class FixedCell:
    """One layer at fixed weights, in the order of `kind.roles()`. `run`, then `jvp` or `vjp`."""

    def __init__(self, kind: type[UnitwiseCell], weights: Sequence[Tensor]) -> None:
        self.roles, self._rule = kind.roles(), rule_of(kind)
        rows, self._inputs = weights[0].shape
        self.units = rows // kind.gates
        self._fed, width = self.units * bool(kind.feedback), len(self._rule.gates) * self.units
        fed, height = self._fed, self._fed + 1 + self._inputs
        apart = [(fed, height, 0, rows), (0, fed + 1, rows, width)]
        blocks = apart if kind.feedback == "apart" else [(0, height, 0, rows)]
        of_x, of_h = slice(0, rows), slice(width - rows, width)
        self._shape, self.places = (height, padded(width)), {
            "weight_ih": (slice(fed + 1, None), of_x),
            "weight_hh": (slice(fed), of_h),
            "bias_ih": (fed, of_x),
            "bias_hh": (fed, of_h),
        }  # fmt: skip
        matrix, own = self._joined(weights)
        self._none = matrix.new_empty(0, self.units)
        self._kind = kind
        constants = self.constants(own)
        loops = CompiledLoops if compiled_for(matrix) else TorchLoops
        self.loops: Any = loops(self._rule, blocks, fed, matrix, constants)

    def constants(self, own: Sequence[Tensor]) -> Tensor:
        """From the units' own parameters, at which `own_gradients` then holds."""
        self._own = dict(zip(self._rule.parameters, own, strict=True))
        vars(self).pop("_slopes", None)
        return torch.stack(list(self._kind.constants(*own))) if own else self._none

    def own_gradients(self, d_constants: Tensor) -> Sequence[Tensor]:
        return (self._slopes * d_constants[:, None]).sum(0).unbind() if self._own else ()

    def run(
        self, x: Tensor, keep: Tensor, state: Sequence[Tensor], is_traced: bool = True
    ) -> Tensor:
        """The state after every step. Derivatives need `is_traced`, and the result unchanged."""
        self._sizes = parts, steps, envs, units = len(self._rule.state), *keep.shape, self.units
        shapes = [tuple(each.shape) for each in state]
        if x.shape != (steps, envs, self._inputs) or shapes != [(envs, units)] * parts:
            raise ValueError(
                f"a memory of {self._inputs} inputs and {units} units can't take inputs of "
                f"shape {tuple(x.shape)} with a state of shape {', '.join(map(str, shapes))}"
            )
        states = x.new_empty(parts, steps + 1, envs, units)
        for index, each in enumerate(state):
            states[index, 0] = each
        self.loops.run(x, keep, states, is_traced)
        return states[:, 1:]

    def jvp(
        self, dx: Tensor | None, d_state: Sequence[Tensor], d_weights: Sequence[Tensor], parts: int
    ) -> Tensor:
        """The tangents of the state's first `parts`. An empty `d_state` stands for zero."""
        d_matrix, d_own = self._joined(d_weights)
        d_constants = (self._slopes * torch.stack(d_own)).sum(1) if d_own else self._none
        first = torch.stack(list(d_state)) if d_state else self._zero_state()
        out = first.new_empty(parts, *self._sizes[1:])
        self.loops.jvp(dx, first, d_matrix, d_constants, out)
        return out

    def vjp(self, d_states: Tensor, to_inputs: bool) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        """From the gradients of the state's first parts, to x, the first state and the weights."""
        dx = d_states.new_empty(*self._sizes[1:3], self._inputs) if to_inputs else None
        d_matrix, d_constants = self.loops.vjp(d_states, d_state := self._zero_state(), dx)
        found = [d_matrix[self.places[role]].t() for role in self.roles if role in self.places]
        found = [each.clone(memory_format=torch.contiguous_format) for each in found]
        return dx, d_state, [*found, *self.own_gradients(d_constants)]

    def _zero_state(self) -> Tensor:
        return self._none.new_zeros(self._sizes[0], *self._sizes[2:])

    def _joined(self, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """M, and the units' own parameters."""
        matrix, own = weights[0].new_zeros(self._shape), []
        for role, weight in zip(self.roles, weights, strict=True):
            if role in self.places:
                matrix[self.places[role]].add_(weight.t())
            else:
                own.append(weight)
        return matrix, own

    @cached_property
    def _slopes(self) -> Tensor:
        """[constant, parameter, unit]."""
        terms = [slope(y, x) for y in self._rule.constant_values for x in self._own]
        return _stacked(terms, self._own, 0).unflatten(0, (-1, len(self._own)))


def _stacked(terms: Sequence[Any], known: dict[Any, Tensor], axis: int) -> Tensor:
    """The values of terms and numbers, each shaped like the first that is known."""
    like = next(iter(known.values()))
    found = [v if torch.is_tensor(v) else like.new_full((), v) for v in evaluate(terms, known)]
    return torch.stack([each.expand_as(like) for each in found], axis)


class TorchLoops:
    """For any device and type. The slopes of all steps are found at once, to launch few kernels."""

    def __init__(
        self, rule: Rule, blocks: Any, fed: int, matrix: Tensor, constants: Tensor
    ) -> None:
        self._fed = fed
        self._rule, self._matrix, self._constants = rule, matrix[:, : blocks[-1][3]], constants

    def run(self, x: Tensor, keep: Tensor, states: Tensor, is_traced: bool) -> None:
        """Write `states[:, 1:]`."""
        rule, self._keep, self._units = self._rule, keep.unsqueeze(-1), states.shape[-1]
        fed = self._fed
        z = x @ self._matrix[fed + 1 :] + self._matrix[fed]
        for t, carry in enumerate(self._keep):
            before = states[:, t] * carry
            z[t].addmm_(before[0, :, :fed], self._matrix[:fed])
            states[:, t + 1] = torch.stack(evaluate(rule.following, self._known(z[t], before)))
        if is_traced:
            before = states[:, :-1] * self._keep
            self._joined = torch.cat([before[0, ..., :fed], torch.ones_like(self._keep), x], -1)
            slopes = _stacked([s for row in rule.slopes() for s in row], self._known(z, before), 2)
            self._slopes = slopes.unflatten(2, (len(states), -1))  # [time, env, part, input, unit]

    def _known(self, z: Tensor, state: Tensor) -> dict[Any, Tensor]:
        values = *z.split(self._units, -1), *self._constants, *state
        return dict(zip(self._rule.inputs, values, strict=True))

    def jvp(
        self, dx: Tensor | None, d_state: Tensor, d_matrix: Tensor, d_constants: Tensor, out: Tensor
    ) -> None:
        fed, d = self._fed, d_state.transpose(0, 1)
        dz = self._joined @ d_matrix[:, : self._matrix.shape[1]]
        dz = dz if dx is None else dz.add_(dx @ self._matrix[fed + 1 :])
        d_constants = d_constants.expand(len(d), -1, -1)
        for t, carry in enumerate(self._keep.unsqueeze(-1)):
            d = d * carry
            gates = dz[t].addmm_(d[:, 0, :fed], self._matrix[:fed]).unflatten(1, (-1, self._units))
            d = (self._slopes[t] * torch.cat([gates, d_constants, d], 1)[:, None]).sum(2)
            out[:, t] = d.transpose(0, 1)[: len(out)]

    def vjp(self, d_states: Tensor, d_state: Tensor, dx: Tensor | None) -> tuple[Tensor, Tensor]:
        """Write `d_state`, which starts at zero, and `dx`. Return the gradients of M and k."""
        fed, gates, parts = self._fed, len(self._rule.gates), len(d_state)
        d, found = d_state.transpose(0, 1), torch.empty_like(self._slopes[:, :, 0]).contiguous()
        dz = found[:, :, :gates].flatten(2)
        for t in reversed(range(len(found))):
            d[:, : len(d_states)].add_(d_states[:, t].transpose(0, 1))
            torch.sum(self._slopes[t] * d[:, :, None], 1, out=found[t])
            found[t, :, -parts, :fed].addmm_(dz[t], self._matrix[:fed].T)
            torch.mul(found[t, :, -parts:], self._keep[t].unsqueeze(-1), out=d)
        if dx is not None:
            dx.copy_(dz @ self._matrix[fed + 1 :].T)
        d_matrix = self._joined.flatten(0, 1).T @ dz.flatten(0, 1)
        return d_matrix, found[:, :, gates:-parts].sum((0, 1))

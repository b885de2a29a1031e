"""A run's checkpoints: the latest few, named by their frames, and the best."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...agents.storage import encode_state, read_state
from ..trainer import Trainer
from .folder import CHECKPOINTS, POLICY, remove_partial_files, write_atomically
from .initial import InitialWeights
from .policy_file import policy_state

_BEST = "best.safetensors"
_log = logging.getLogger("sparsefly")


class Checkpoints:
    """Scores are returns in evaluation if `is_evaluated`, and otherwise in training."""

    def __init__(self, run_folder: Path, keep: int, is_evaluated: bool = False) -> None:
        self._run_folder, self._folder, self._keep = run_folder, run_folder / CHECKPOINTS, keep
        self._best_score, self._is_evaluated = -math.inf, is_evaluated
        self._unusable: list[Path] = []
        self.initial = InitialWeights(run_folder)

    def save(self, trainer: Trainer, score: float | None, row: dict[str, Any] | None) -> None:
        """Write a checkpoint and the policy file. Older ones go only once the new one is safe.

        It holds the latest `row` of metrics too, which may have failed to reach their file.
        """
        policy = {"policy": policy_state(trainer.agent)}
        data = self._encoded(trainer, score, row, policy)
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / f"{trainer.frames:012d}.safetensors", data)
        write_atomically(self._run_folder / POLICY, encode_state("policy", policy))
        if score is not None and score > self._best_score:
            self._write_best(data, score)
        for old in _numbered(self._run_folder)[self._keep :]:
            old.unlink()

    def save_if_best(self, trainer: Trainer, score: float, row: dict[str, Any] | None) -> None:
        if score > self._best_score:
            policy = {"policy": policy_state(trainer.agent)}
            self._write_best(self._encoded(trainer, score, row, policy), score)

    def _write_best(self, data: bytes, score: float) -> None:
        write_atomically(self._folder / _BEST, data)
        self._best_score = score

    def _encoded(self, trainer: Trainer, score: float | None, row: Any, policy: Any) -> bytes:
        for role, model in (("actor", trainer.agent.actor), ("critic", trainer.agent.critic)):
            for name, weight in model.named_parameters():
                if not weight.isfinite().all():
                    raise FloatingPointError(
                        f"the {role}'s {name} is not finite after {trainer.frames:,} frames, so "
                        "it was not saved"
                    )
        state = {"trainer": trainer.state_dict(), "score": score, "row": row}
        state["narrowed"] = self.initial.narrowed(trainer.agent)
        return encode_state("checkpoint", state | {"is_evaluated": self._is_evaluated} | policy)

    def restore(self, trainer: Trainer) -> dict[str, Any] | None:
        """Load the newest checkpoint that can be read, and return its row. No file is changed."""
        best, problems = self._folder / _BEST, []
        with suppress(ValueError, OSError):
            state = read_state(best, "checkpoint")
            if state.get("is_evaluated", False) == self._is_evaluated:  # or they don't compare
                self._best_score = state["score"]
        for path in latest_first(self._run_folder):
            try:
                state = read_state(path, "checkpoint")
            except ValueError as error:
                problems.append(str(error))
                self._unusable.append(path)
                continue
            try:
                trainer.load_state_dict(state["trainer"])
            except (KeyError, RuntimeError, ValueError) as error:
                cause = " ".join(str(error).split())[:300]
                raise ValueError(f"{path} is from a trainer with other settings: {cause}") from None
            self.initial.resume(trainer.agent, state.get("narrowed", {}))
            for problem in problems:
                _log.warning("%s. Resuming from %s instead", problem, path.name)
            return state.get("row")
        cause = problems[0] if problems else f"{self._run_folder} has no checkpoint"
        raise ValueError(f"nothing to resume: {cause}")

    def tidy(self) -> None:
        """Set aside what `restore` passed over, or it would displace good checkpoints."""
        for path in self._unusable:
            path.replace(path.with_suffix(".unusable"))
        remove_partial_files(self._folder)


def latest_first(run_folder: Path) -> list[Path]:
    """A run's checkpoints, in the order in which to try them."""
    best = run_folder / CHECKPOINTS / _BEST
    return _numbered(run_folder) + [best] * best.exists()


def _numbered(run_folder: Path) -> list[Path]:
    found = (run_folder / CHECKPOINTS).glob("*.safetensors")
    return sorted((p for p in found if p.stem.isdecimal()), key=lambda p: -int(p.stem))

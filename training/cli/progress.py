"""The progress bar of a run."""

import logging
import math
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ...agents.masks.apply import MaskWarning
from ..trainer import Stats

_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} frames{postfix}, {remaining} left"
_SECONDS_BETWEEN_LINES = 10.0


def show_progress(iterations: Iterable[Stats], done: int, total: int, label: str | None) -> None:
    """Redraw one line on a terminal. A log, or a job with a `label`, gets a line now and then."""
    is_live = label is None and sys.stderr.isatty()
    started, printed, line, mean = time.monotonic(), -math.inf, "", "-"
    score = ""
    options = {"unit_scale": True, "bar_format": _FORMAT, "initial": done}
    bar = tqdm(total=total, disable=not is_live, dynamic_ncols=True, smoothing=0.1, **options)
    with bar:
        for stats in iterations:
            mean = f"{stats.episode_return:.4g}" if stats.episodes else mean
            frames, speed = min(stats.frames, total), tqdm.format_sizeof(stats.frames_per_second)
            if "eval/return" in stats.metrics:
                score = f" (evaluation {stats.metrics['eval/return']:.4g})"
            critic = f" (critic {stats.critic_sparsity:.2f})" if stats.critic_sparsity else ""
            figures = (
                f"return {mean}{score}, sparsity {stats.actor_sparsity:.2f}{critic}, {speed}/s"
            )
            if is_live:
                bar.set_postfix_str(figures, refresh=False)
                bar.update(frames - bar.n)
                continue
            seconds = time.monotonic() - started
            line = tqdm.format_meter(frames, total, seconds, ascii=True, postfix=figures, **options)
            if seconds - printed >= _SECONDS_BETWEEN_LINES:
                print(prefix(label) + line, file=sys.stderr)
                printed, line = seconds, ""
    if line:
        print(prefix(label) + line, file=sys.stderr)


@contextmanager
def log_above_bar(label: str | None) -> Iterator[None]:
    """Show the run's log from INFO up, which is the level that names the backend."""
    log, handler = logging.getLogger("sparsefly"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(job)s%(message)s", defaults={"job": prefix(label)}))
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    show = warnings.showwarning

    def show_plainly(message: Any, category: Any, *rest: Any) -> None:
        if category is MaskWarning:  # its line of source would not help
            log.warning("%s", message)
        else:
            show(message, category, *rest)

    try:
        warnings.showwarning = show_plainly
        with logging_redirect_tqdm([log]):
            yield
    finally:
        warnings.showwarning = show
        log.removeHandler(handler)
        log.setLevel(level)


def prefix(label: str | None) -> str:
    return "" if label is None else f"[{label}] "

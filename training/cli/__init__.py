"""The `sparsefly` command. Torch is imported only once the arguments have been read."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from ..config.files import user_path
from ..config.presets import GROUPS, default_presets, presets
from .failures import INTERRUPTED, report

_EXAMPLES = """\
examples:
  sparsefly train agent=lstm_trpo env=plume_memory total_frames=1e6
  sparsefly train env=gym env.id=CartPole-v1 sparsity=0.8 actor.hidden=[128,128]
  sparsefly train env=custom env.factory=my_maze:Maze actor.body=my_nets:Eyes
  sparsefly train config=mine.yaml --cfg       show every key with its value
  sparsefly train -m agent=ppo,trpo seed=0,1,2
  sparsefly train resume=runs/my-run
  sparsefly search env=hover 'agent.learning_rate=log(1e-4,1e-2)' --trials 30
  sparsefly evaluate pretrained:plume --gif flight.gif"""

_RANGES = """\
ranges, which a shell needs in quotes:
  agent.clip=interval(0.1,0.3)             uniform; whole numbers if the key takes those
  agent.learning_rate=log(1e-4,1e-2)       uniform in the logarithm
  env.num_envs=range(16,65,16)             16, 32, 48 or 64, as in Python
  actor.activation=tanh,relu               a choice, also written choice(tanh,relu)
  actor.hidden=[32,32],[64,64,64]          a choice of lists
  actor.hidden=[log(16,256),log(16,256)]   a range for each item

The same command, with the search's folder as run_dir, goes on with it."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    try:
        command, options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return _import(command).main(options)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        return report(error, options.traceback)


def _import(command: str) -> Any:
    """Torch's many objects last, and looking through them for garbage slows the start."""
    if "torch" in sys.modules:  # a program has called `main`, and its own objects may not last
        return import_module(f".{command}", __package__)
    gc.disable()
    try:
        return import_module(f".{command}", __package__)
    finally:
        gc.freeze()
        gc.enable()


def _parse(arguments: list[str]) -> tuple[str, Namespace]:
    summaries = {name: str(add.__doc__) for name, add in _COMMANDS.items()}
    parser = _parser("sparsefly", "Sparse and recurrent policy-gradient agents on TorchRL.")
    parser.epilog = f"{_listing('commands', summaries)}\n\n{_choices()}"
    parser.add_argument("--version", action="version", version=version("sparsefly"))
    parser.add_argument("command", choices=_COMMANDS, help="each has its own --help")
    command = parser.parse_args(arguments[:1] or ["--help"]).command

    parser = _parser(f"sparsefly {command}", summaries[command])
    _COMMANDS[command](parser)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    return command, parser.parse_intermixed_args(arguments[1:])


def _parser(name: str, description: str) -> ArgumentParser:
    formatter = RawDescriptionHelpFormatter
    return ArgumentParser(name, None, description, formatter_class=formatter, allow_abbrev=False)


def _choices() -> str:
    listings = [
        _listing(f"{group}=NAME (default {default_presets()[group]})", presets(group))
        for group in GROUPS
    ]
    return "\n\n".join([*listings, _EXAMPLES])


def _listing(title: str, entries: dict[str, str]) -> str:
    return "\n".join([f"{title}:", *(f"  {name:18}{text}" for name, text in entries.items())])


def _train(parser: ArgumentParser) -> None:
    """Train an agent on a task."""
    add, parser.epilog = parser.add_argument, _choices()
    add("overrides", nargs="*", metavar="key=value", help="a preset, a setting or config=FILE")
    add("-m", "--multirun", action="store_true", help="run each combination of key=a,b values")
    add("-c", "--cfg", action="store_true", help="print the config, and stop")
    add("-cn", "--config-name", metavar="NAME", help="Hydra's spelling of config=DIR/NAME")
    add("-cd", "--config-dir", "--config-path", metavar="DIR", help="where to find NAME")


def _search(parser: ArgumentParser) -> None:
    """Search ranges of settings for the best score, with Optuna."""
    add, parser.epilog = parser.add_argument, _RANGES
    add("overrides", nargs="*", metavar="key=value", help="as for train, with ranges as values")
    add("--trials", type=int, default=20, metavar="N", help="in all, with past ones (default 20)")
    add("--jobs", type=int, default=1, metavar="N", help="trials to run at once (default 1)")
    add(
        "--metric",
        choices=("eval_return", "eval_success", "area_return", "area_success"),
        default="eval_return",
        help="the score to maximise (default eval_return)",
    )
    add(
        "--pruner",
        choices=("median", "none"),
        default="median",
        help="by default, a trial that falls below the median of earlier ones is stopped",
    )


def _evaluate(parser: ArgumentParser) -> None:
    """Score a run's policy, with confidence intervals."""
    add = parser.add_argument
    add("run_dir", type=user_path, help="a run, policy file, checkpoint or pretrained:TASK")
    add("overrides", nargs="*", metavar="key=value", help="env.* to change, device or trust_code")
    add("--episodes", type=int, metavar="N", help="by default the task's own number")
    add("--seed", type=int, default=0, metavar="N", help="chooses the episodes (default 0)")
    add("--gif", type=user_path, metavar="FILE", help="also film an episode")
    add(
        "--lesion",
        action="append",
        default=[],
        metavar="NEURONS",
        help="also score a connectome actor without these types or ids, separated by commas, and "
        "without as many random neurons; may be repeated",
    )
    add("--json", action="store_true", help="print JSON in place of the table")


def _analyze(parser: ArgumentParser) -> None:
    """Report on how a run's policy solves its fly task."""
    add = parser.add_argument
    add("run_dir", type=user_path, help="a run, policy file, checkpoint or pretrained:TASK")
    add("overrides", nargs="*", metavar="key=value", help="as for evaluate, or tracking.enabled")
    add("--episodes", type=int, metavar="N", help="by default the task's own number")
    add("--seed", type=int, default=0, metavar="N", help="for episodes and controls (default 0)")
    add("--layer", metavar="NAME", help="by default the memory, or else the last hidden layer")
    units = {"action": "append", "default": [], "metavar": "UNITS"}
    add("--silence", **units, help="such as 3,17, or a connectome's types or ids; may be repeated")
    add("--stimulate", **units, help="the same, but hold them at --level")
    add("--level", type=float, metavar="X", help="of stimulated units (default 1)")
    add("--window", type=float, nargs=2, metavar=("START", "STOP"), help="hold them only then (s)")
    add("--output", type=user_path, metavar="DIR", help="by default RUN_DIR/analysis")


def _export(parser: ArgumentParser) -> None:
    """Write a run's policy as files that run without sparsefly."""
    add = parser.add_argument
    add("run_dir", type=user_path, help="the folder of a run, or pretrained:TASK")
    add("overrides", nargs="*", metavar="key=value", help="trust_code=true, to build actor.body")
    add("--format", choices=("torch", "onnx", "c"), help="by default torch and onnx")
    add("--output", type=user_path, metavar="DIR", help="by default RUN_DIR/export")


def _compare(parser: ArgumentParser) -> None:
    """Compare runs, grouped by config, over their seeds."""
    add = parser.add_argument
    add("folders", type=user_path, nargs="+", metavar="DIR", help="runs, or folders that hold runs")
    add(
        "--metric",
        default="eval_return",
        help="a number in summary.json (default eval_return), or area_return or area_success, the "
        "area under the learning curve",
    )
    add("--x", metavar="KEY", help="give the score against this setting, a line for each method")
    add(
        "--baseline",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="give shares of the score of these runs, such as sparsity=0, pooled over tasks; "
        "repeat it to narrow them down",
    )
    add("--plot", type=user_path, metavar="FILE", help="also draw the scores and learning curves")
    add("--csv", type=user_path, metavar="FILE", help="also write the table for a spreadsheet")
    add("--json", action="store_true", help="print JSON in place of the table")


_COMMANDS = {
    "train": _train,
    "search": _search,
    "evaluate": _evaluate,
    "analyze": _analyze,
    "export": _export,
    "compare": _compare,
}

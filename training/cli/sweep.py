"""Expands `key=a,b` overrides into jobs, and hands them to one of Hydra's launchers."""

import re
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from itertools import islice, product
from pathlib import Path
from typing import Any

from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ..config.overrides import split_override
from ..config.values import parse_value
from .launchers import Job, stopping_safely

_MOST_JOBS = 10_000
# Hydra is to leave the working directory, the logging and the runs' folders as they are.
_UNOBTRUSIVE = ("hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none")
_UNOBTRUSIVE += ("hydra.output_subdir=null", "hydra.sweep.subdir=.")


def split_launcher(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides of the config, and those of Hydra's launcher."""
    launcher = [each for each in arguments if re.match(r"\+*hydra[./]", each)]
    if any(re.match(r"\+*hydra\.(run|sweep)\.", each) for each in launcher):
        raise ValueError("Hydra keeps no folder of its own here: set run_dir instead")
    return [each for each in arguments if each not in launcher], launcher


def expand(overrides: Sequence[str]) -> dict[str, list[str]]:
    """The overrides of each job, under a label that lists those which vary."""
    axes, count = [], 1
    for key, text in map(split_override, overrides):
        axes.append([f"{key}={value}" for value in listed_values(key, text, _MOST_JOBS // count)])
        count *= len(axes[-1])
    varies = [len(axis) > 1 for axis in axes]
    return {
        " ".join([str(index), *(o for o, v in zip(job, varies, strict=True) if v)]): list(job)
        for index, job in enumerate(product(*axes))
    }


def launch(jobs: list[Job], folder: Path, launcher: Sequence[str]) -> list[int]:
    """Run the jobs as the `hydra*` overrides in `launcher` say. Its own files go in `folder`."""
    place = QuotedString(str(folder).replace("${", r"\${"), Quote.single).with_quotes()
    overrides = [*_UNOBTRUSIVE, *launcher, f"hydra.sweep.dir={place}", f"+job=range({len(jobs)})"]
    chosen = {key.lstrip("+"): text for key, _, text in (o.partition("=") for o in launcher)}
    try:
        with (
            stopping_safely(chosen.get("hydra/launcher", ""), jobs) as safe,
            initialize_config_module("sparsefly.configs", version_base="1.3"),
        ):
            hydra: Any = GlobalHydra.instance().hydra
            batches = hydra.multirun(None, lambda config: safe[config.job](), overrides)
    except (HydraException, OmegaConfBaseException) as error:
        cause = " ".join(str(error).partition("Config search path")[0].split())
        raise ValueError(f"Hydra can't launch this sweep: {cause}") from None
    except BrokenProcessPool:
        raise ChildProcessError(
            "a job's process was killed or crashed, perhaps for lack of memory, and joblib has "
            "ended the others. Each run keeps its last checkpoint"
        ) from None
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        cause = str(error).splitlines()[0]
        raise ChildProcessError(
            f"a job did not finish: {cause}\nThe others go on. See the logs in {folder}/.submitit"
        ) from None
    return [result.return_value for batch in batches for result in batch]


def listed_values(key: str, text: str, most: int) -> list[str]:
    try:
        override = parse_value(text)
    except HydraException:  # its grammar has no accents
        return [text] if text.startswith(("[", "{", "'", '"')) else text.split(",")
    if not override.is_sweep_override():
        return [text]
    if override.value_type in (ValueType.INTERVAL_SWEEP, ValueType.GLOB_CHOICE_SWEEP):
        raise ValueError(f"{key}={text} can't be swept: list the values, or use range(start,stop)")
    values = list(islice(override.sweep_string_iterator(), most + 1))
    if not 0 < len(values) <= most:
        raise ValueError(f"with {key}={text}, the sweep must still have 1 to {_MOST_JOBS:,} jobs")
    return values

"""`sparsefly export`: writes a run's policy in forms that need no sparsefly."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config.files import flatten
from ..config.overrides import requested
from ..config.trust import ACTOR_CODE
from ..export import export_policy
from ..runs.folder import read_config
from ..runs.policy_file import load_policy
from .stored import needs_body, opened, output_folder, run_folder


def main(options: Namespace) -> int:
    has_body = needs_body(options.run_dir, options.overrides)
    for key in requested(options.overrides):
        if not (has_body and (key.startswith("env.") or key in ACTOR_CODE)):
            raise ValueError(f"{key} has no effect on this export")
    folder = options.output or output_folder(options.run_dir) / "export"
    with ExitStack() as stack:
        env, actor = None, None if has_body else load_policy(options.run_dir)
        if actor is None or _lacks_its_space(actor, options.run_dir):
            overrides = [*options.overrides, "device=cpu"]
            try:
                _, env, actor = stack.enter_context(opened(options.run_dir, overrides))
            except ValueError as error:
                if actor is None:
                    raise
                print(f"Its actions are unclipped, and choices count from 0, because {error}")
        exported = export_policy(actor, folder, env=env, format=options.format)
    for path, error in exported.files.items():
        check = "was not run, for lack of cc"
        check = check if error is None else f"matches the policy to {error:.1g}"
        check = "gives the layout of its arrays" if path.suffix == ".h" else check
        print(f"Wrote {path} ({path.stat().st_size:,} bytes), which {check}")
    if options.format == "c":
        return 0
    rows = exported.batch or "batch"
    sizes = {name: ", ".join(map(str, [rows, *s])) for name, s in exported.inputs.items()}
    print("Inputs: ", ", ".join(f"{name} [{size}]" for name, size in sizes.items()))
    print("Outputs:", ", ".join(exported.outputs))
    return 0


def _lacks_its_space(actor: Any, path: Path) -> bool:
    """A policy of format 1 does not know the bounds and numbering of its Gymnasium env."""
    if not actor.counts_from_zero or (folder := run_folder(path)) is None:
        return False
    return flatten(read_config(folder)).get("env.name") == "gym"

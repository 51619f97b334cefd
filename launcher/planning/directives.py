"""`#SBATCH` lines: their quoting, and the options that users add to the planner's own."""

import re
from collections.abc import Mapping

from launcher.errors import LaunchError

Directive = tuple[str, str | None]

_PLANNED = {
    "--gpus": "gpus gpus-per-node gpus-per-task gpus-per-socket gpu-bind tres-per-task tres-bind ntasks "
    "ntasks-per-node ntasks-per-gpu ntasks-per-core ntasks-per-socket tasks-per-node",
    "--nodes": "nodes",
    "--cpus-per-gpu": "cpus-per-task cpus-per-gpu",
    "--mem": "mem mem-per-cpu mem-per-gpu",
    "--time": "time",
    "--name": "job-name",
    "--partition": "partition",
    "--account": "account",
    "--qos": "qos",
    "--wait": "wait",
    "--dry-run": "test-only",
    "launch logs": "output error open-mode quiet",
    "launch sweep": "array",
    "stop_before in launch.toml": "signal",
    "a script of your own": "wrap chdir",
    "that cluster's login node": "clusters",
}


def parse_extra(texts: list[str]) -> list[Directive]:
    """`--sbatch` values. Those that would put the plan and the job at odds are refused."""
    return [_parse(text) for text in texts]


def merge(planned: list[Directive], extra: list[Directive]) -> list[Directive]:
    """A later option replaces an earlier one, except that constraints and resources add up."""
    merged = dict(planned)
    for option, value in extra:
        if option == "constraint" and value and merged.get(option) not in (None, value):
            value = "&".join(f"({part})" if "|" in part else part for part in (str(merged[option]), value))
        if option == "gres" and merged.get(option):
            value = f"{merged[option]},{value}"
        if option in ("requeue", "no-requeue"):
            merged.pop("no-requeue" if option == "requeue" else "requeue", None)
        merged[option] = value
    return list(merged.items())


def format_directives(options: Mapping[str, str | None]) -> list[str]:
    return [format_directive(*option) for option in options.items()]


def format_directive(option: str, value: str | None) -> str:
    """sbatch has its own quoting: nothing expands, and a backslash escapes inside any quotes."""
    if value is None:
        return f"#SBATCH --{option}"
    if not value.isprintable():
        raise LaunchError(
            f"{value!r} has a line break or control character, which --{option} cannot carry.", "Remove it."
        )
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{option}={value}"


def _parse(text: str) -> Directive:
    match = re.fullmatch(r"--([a-z][a-z0-9_-]*)(?:[= ](.*))?", text.strip(), re.DOTALL)
    if not match:
        raise LaunchError(
            f"--sbatch {text!r} is not a long option of sbatch.", "Write it like --sbatch=--constraint=a100."
        )
    option, value = match.groups()
    for instead, options in _PLANNED.items():
        if option in options.split() or (option == "gres" and "gpu" in (value or "gpu")):
            raise LaunchError(f"--sbatch=--{option} would undo the plan.", f"Use {instead} instead.")
    for instead, options in _PLANNED.items():  # sbatch also takes abbreviations
        if any(known.startswith(option) for known in [*options.split(), "gres"]) and option != "gres":
            raise LaunchError(f"--sbatch=--{option} is cut short.", f"Spell it out, or use {instead}.")
    return option, value

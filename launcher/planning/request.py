"""What the user asks for. Flags, config files and a profile's defaults all have this shape."""

import re
from typing import Any

import msgspec

from launcher.errors import LaunchError
from launcher.units import parse_duration, parse_megabytes

MAX_GPUS = 16_384
MAX_TEXT_BYTES = 100_000  # Linux refuses one argument or variable over 128 KiB
_NAME = re.compile(r"\w[\w.+-]{0,59}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SET_BY_LAUNCH = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|LAUNCH_(RUN_DIR|ATTEMPT)|(SLURM|SBATCH|SRUN)_.*"
)


class Request(msgspec.Struct, kw_only=True, omit_defaults=True):
    """`None` means not said, which leaves the choice to a lower layer or to the planner."""

    script: str | None = None
    module: str | None = None
    args: list[str] | None = None
    name: str | None = None

    gpus: int | None = None
    gpu_type: str | None = None
    nodes: int | None = None
    time: str | None = None
    mem: str | None = None
    cpus_per_gpu: int | None = None

    cluster: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    sbatch: list[str] = []

    setup: list[str] | None = None
    python: str | None = None
    container: str | None = None
    env: dict[str, str] = {}

    torchrun: bool | None = None
    snapshot: bool | None = None
    max_requeues: int | None = None
    hang_timeout: str | None = None
    stop_before: str | None = None

    local: bool | None = None
    local_fallback: bool | None = None
    runs_dir: str | None = None

    def over(self, lower: "Request") -> "Request":
        """This request, with `lower` filling in what it leaves unsaid."""
        said: dict[str, Any] = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        said |= {"env": lower.env | self.env, "sbatch": list(dict.fromkeys(lower.sbatch + self.sbatch))}
        if self.script or self.module:  # another script must not inherit this one's arguments
            said |= {"script": self.script, "module": self.module, "args": self.args}
        return msgspec.structs.replace(lower, **said)


def validate(request: Request, in_file: bool = False) -> None:
    """Refuse what is wrong on any cluster."""
    counts = {"gpus": 1, "nodes": 1, "cpus_per_gpu": 1, "max_requeues": 0}
    for field, least in counts.items():
        value, flag = getattr(request, field), _spelled(field, in_file)
        if value is not None and not least <= value <= MAX_GPUS:
            raise LaunchError(f"{flag} {value} is out of range.", f"Give {least} to {MAX_GPUS:,}.")
    if request.name is not None and not _NAME.fullmatch(request.name):
        raise LaunchError(
            f"{request.name!r} cannot name a run.",
            "Use up to 60 letters, digits and . _ + -, starting with a letter or digit.",
        )
    for variable in request.env:
        _validate_variable(variable)
    texts = [*(request.args or []), *(request.setup or []), *request.env.values()]
    if any("\0" in text for text in texts):
        raise LaunchError("an argument, set-up line or variable holds a NUL character.", "Remove it.")
    if len(ascii(texts)) > MAX_TEXT_BYTES:
        raise LaunchError(
            f"the arguments, set-up lines and variables are over the limit of {MAX_TEXT_BYTES:,} bytes.",
            "Put the long part in a file and pass its path.",
        )


def validate_units(request: Request, in_file: bool = False) -> None:
    if request.time is not None:
        parse_duration(request.time, _spelled("time", in_file))
    if request.mem is not None:
        parse_megabytes(request.mem, _spelled("mem", in_file))
    if request.hang_timeout:
        parse_duration(request.hang_timeout, _spelled("hang_timeout", in_file))


def _spelled(field: str, in_file: bool) -> str:
    return field if in_file else "--" + field.replace("_", "-")


def _validate_variable(name: str) -> None:
    if not _VARIABLE.fullmatch(name):
        raise LaunchError(f"{name!r} is not a variable's name.", "Write --env NAME=value.")
    if _SET_BY_LAUNCH.fullmatch(name):
        raise LaunchError(f"{name} is set by the launcher or by Slurm.", f"Drop --env {name}.")

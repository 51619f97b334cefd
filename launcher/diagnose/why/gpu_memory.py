"""A CUDA OOM is a shortage, fragmentation or another process. Its figures tell which; its hint does not."""

import re
from dataclasses import dataclass

from launcher.units import rough_size

_SIZE = r"(\d{1,15}(?:\.\d+)?) ?(bytes|[KMGT]iB)"
_GIB = {"bytes": 2.0**-30, "KiB": 2.0**-20, "MiB": 2.0**-10, "GiB": 1.0, "TiB": 1024.0}
_CONTEXT_GIB = 1.0  # what CUDA and its libraries take in a process, outside torch's allocator
_STRANDED_SHARE = 0.04  # less than this is lost to rounding in every run, and freeing it saves none


@dataclass(frozen=True)
class _Memory:
    """In GiB."""

    wanted: float
    total: float
    free: float
    tensors: float
    stranded: float  # reserved by torch, but in no tensor
    others: float
    others_named: bool


def judge_oom(message: str) -> tuple[str, str] | None:
    """The cause, and the arithmetic behind it. None if the message has no figures."""
    memory = _parse(" ".join(message.split()))
    if memory is None:
        return None
    wanted, total, free, stranded, others = map(
        _shown, (memory.wanted, memory.total, memory.free, memory.stranded, memory.others)
    )
    spare = memory.free + memory.stranded
    # Unnamed memory may be this process's own, such as NCCL's buffers, so it takes more to convince.
    crowded = memory.others >= memory.total * (0.2 if memory.others_named else 0.25)
    if memory.wanted > memory.total:
        return "cuda-oom", f"One tensor of {wanted} was asked for, and the whole GPU has {total}."
    if crowded and memory.wanted <= spare + memory.others:
        own = _shown(memory.tensors + memory.stranded)
        return (
            "cuda-oom-other-process",
            f"Other processes hold {others} of {total}; this one's torch holds {own}.",
        )
    # Pieces that only just add up to the request would not be enough for the next one.
    ample = memory.stranded >= memory.wanted or memory.stranded >= memory.total / 10
    if memory.wanted <= spare and ample and memory.stranded >= max(memory.total * _STRANDED_SHARE, 0.25):
        return (
            "cuda-oom-fragmentation",
            f"{wanted} would fit: {free} is free and {stranded} is reserved but unused.",
        )
    held = f"Tensors hold {_shown(memory.tensors)} of {total}, and {wanted} more was asked for."
    return (
        "cuda-oom",
        f"{held} Only {_shown(spare)} was free or unused, so allocator settings will not save it.",
    )


def _parse(message: str) -> _Memory | None:
    def size(*patterns: str) -> float | None:
        found = next(filter(None, (re.search(each.format(_SIZE), message) for each in patterns)), None)
        return found and float(found[1]) * _GIB[found[2]]

    wanted = size("Tried to allocate {}")
    total = size("{} total capacity", "total capaci?ty of {}")
    free = size("{} (?:is )?free")
    tensors = size("{} already allocated", "{} is allocated by PyTorch")
    if wanted is None or total is None or free is None or tensors is None:
        return None
    reserved = size("{} reserved in total")
    stranded = reserved - tensors if reserved else size("{} is reserved by PyTorch", "{} cached") or 0.0
    own = size("this process has {}")
    listed = [float(number) * _GIB[unit] for number, unit in re.findall(rf"Process \d+ has {_SIZE}", message)]
    if own is None:
        # In a container this process is listed under an id that it does not know as its own.
        own = min((each for each in listed if each >= tensors + stranded), default=None)
        listed = listed if len(listed) > 1 else []
        own = own if listed or (own and own < tensors + stranded + total / 4) else None
    others = total - free - (tensors + stranded + _CONTEXT_GIB if own is None else own)
    return _Memory(wanted, total, free, tensors, stranded, others, bool(listed))


def _shown(gib: float) -> str:
    return rough_size(gib * 1024)

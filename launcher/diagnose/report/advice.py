"""Faults that show in the measurements. A rule is a function that yields advice, listed in `RULES`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from launcher.diagnose.report.measured import Measured, Track, numbers, steady
from launcher.units import plural, rough_duration, rough_size

_IDLE_PERCENT = 40
_CONTEXT_MB = 1024  # CUDA itself, in a process that then does nothing


@dataclass(frozen=True)
class Advice:
    rule: str
    finding: str
    fix: str


def _names(tracks: list[Track]) -> str:
    labels = [track.label for track in tracks]
    return ", ".join(labels) if len(labels) <= 4 else f"{', '.join(labels[:3])} and {len(labels) - 3} more"


def _never_used(gpu: Track) -> bool:
    own_mb = max((sample["memory_mb"] or 0) - sample["others_mb"] for sample in gpu.samples)
    if gpu.mean("use") is None:  # MIG tells only of memory
        return gpu.peak("total_mb") > 0 and own_mb < 200
    return gpu.peak("use") < 1 and own_mb < _CONTEXT_MB


def unused_gpus(run: Measured) -> Iterator[Advice]:
    unused = [gpu for gpu in run.gpus if gpu.steady() and _never_used(gpu)]
    spare = [gpu for gpu in unused if all(sample["rank"] is None for sample in gpu.samples)]
    if spare:
        fix = (
            f"The site gave {run.plan.gpus_per_node} GPUs a node. Ask for a multiple of that, or --gpus less."
        )
        yield Advice("gpu-unused", f"{_names(spare)} was reserved but had no rank.", fix)
    if unused := [gpu for gpu in unused if gpu not in spare]:
        finding = f"{_names(unused)}: never used in {rough_duration(unused[0].seconds)}."
        fix = 'Move each rank\'s model and batches to f"cuda:{LOCAL_RANK}", or ask for fewer --gpus.'
        yield Advice("gpu-unused", finding, fix)


def idle_gpus(run: Measured) -> Iterator[Advice]:
    used = steady(gpu for gpu in run.gpus if not _never_used(gpu))
    if idle := [gpu for gpu in used if (use := gpu.mean("use")) is not None and use < _IDLE_PERCENT]:
        use = fmean(gpu.mean("use") or 0 for gpu in idle)
        still = fmean(gpu.share(lambda sample: (sample["use"] or 0) < 5) for gpu in idle)
        finding = f"{_names(idle)}: {use:.0f}% busy after warm-up"
        finding += f", and wholly idle for {still:.0%} of that time." if still >= 0.05 else "."
        fix = "Look for work on the CPU between steps: data loading, .item(), logging. Or use larger batches."
        yield Advice("gpu-idle", finding, fix)


def shared_gpus(run: Measured) -> Iterator[Advice]:
    if shared := [gpu for gpu in run.gpus if gpu.peak("others_mb") > 0.05 * (gpu.peak("total_mb") or 1e9)]:
        most = rough_size(max(gpu.peak("others_mb") for gpu in shared))
        fix = "Its use counts theirs too. Take another GPU; on a cluster, tell the admins."
        yield Advice("gpu-shared", f"{_names(shared)}: other processes held up to {most}.", fix)


def starved_by_data(run: Measured) -> Iterator[Advice]:
    cores = max(1, run.plan.cpus_per_node // max(run.plan.ranks))
    fix = (
        f"Use more workers and cores (--cpus-per-gpu {2 * cores}), or decode and resize the data beforehand."
    )
    waits = numbers(run.metrics.get("train", []), "data_wait")[1:]  # the first includes the workers' start
    if waits:
        if median(waits) > 0.25:
            yield Advice("data-starved", f"Training waited for data {median(waits):.0%} of the time.", fix)
        return
    if any((gpu.mean("use") or 0) > 70 for gpu in steady(run.gpus)):
        return
    for rank in steady(run.ranks):
        workers, working, busy = (rank.mean(key) or 0 for key in ("workers", "busy_workers", "busy"))
        # Workers that keep up spend their time blocked on a full queue.
        if workers >= 0.5 and working > 0.8 * workers and busy < 0.5:
            finding = (
                f"The {plural(round(workers) or 1, 'worker')} of {rank.label} worked {working / workers:.0%} "
                f"of the time, while the rank itself waited {1 - busy:.0%} of it."
            )
            yield Advice("data-starved", finding, fix)
            return


def oversubscribed(run: Measured) -> Iterator[Advice]:
    loads = [
        (rank.mean("runnable") or 0, rank.samples[-1]["cores"], rank.label) for rank in steady(run.ranks)
    ]
    if crowded := [load for load in loads if load[0] >= max(2 * load[1], load[1] + 2.5)]:
        threads, cores, label = max(crowded)
        finding = f"On average {threads:.0f} threads of {label} competed for its {plural(cores, 'core')}."
        fix = "Drop torch.set_num_threads() and os.cpu_count(); use num_workers=launcher.workers()."
        yield Advice("threads-oversubscribed", finding, fix)


def _growth(track: Track) -> float | None:
    """MiB a second, if memory rose in every fifth of the time. One step up, or a sawtooth, is no leak."""
    samples = [sample for sample in track.samples if sample["memory_mb"] is not None]
    fifths = [samples[part * len(samples) // 5 : (part + 1) * len(samples) // 5] for part in range(5)]
    if not all(fifths):
        return None
    middles = [sorted(fifth, key=lambda sample: sample["memory_mb"])[len(fifth) // 2] for fifth in fifths]
    rises = [later["memory_mb"] - earlier["memory_mb"] for earlier, later in pairwise(middles)]
    if sum(rises) < max(100, 0.05 * middles[0]["memory_mb"]) or min(rises) < sum(rises) / 12:
        return None
    return sum(rises) / max(middles[-1]["time"] - middles[0]["time"], 0.01)


def leaks(run: Measured) -> Iterator[Advice]:
    kept = "Look for a list that keeps tensors: store loss.item(), not loss."
    copied = " Workers also slowly copy a dataset held in Python lists; hold it in arrays."
    for tracks, what, fix in ((run.nodes, "Memory on", kept + copied), (run.gpus, "Memory of", kept)):
        if growing := [(rate, track) for track in steady(tracks) if (rate := _growth(track))]:
            rate, track = max(growing, key=lambda pair: pair[0])
            now = max(sample["memory_mb"] or 0 for sample in track.samples)
            limit = (
                track.peak("total_mb") if tracks is run.gpus else run.plan.memory_mb or track.peak("total_mb")
            )
            finding = f"{what} {track.label} grew by {rough_size(rate * 60)} a minute, to {rough_size(now)}."
            if limit > now:
                left = rough_duration((limit - now) / rate)
                finding += f" It would reach the limit of {rough_size(limit)} in {left}."
            yield Advice("memory-leak", finding, fix)


def straggler(run: Measured) -> Iterator[Advice]:
    rows = [row["rank_busy_s"] for row in run.metrics.get("train", [])[1:] if row.get("rank_busy_s")]
    rows = [row for row in rows if len(row) == len(rows[-1]) > 1]
    if finding := _slowest_by_steps(rows) if len(rows) >= 3 else _slowest_by_waiting(run):
        fix = "All ranks wait for it. Check for longer samples, extra work on it, or a slow GPU or node."
        yield Advice("straggler", finding, fix)


def _slowest_by_steps(rows: list[list[float]]) -> str | None:
    slowest = max(range(len(rows[0])), key=lambda rank: median(row[rank] for row in rows))
    pairs = [(row[slowest], median(row[:slowest] + row[slowest + 1 :])) for row in rows]
    if fmean(own > 1.3 * others + 0.002 for own, others in pairs) < 0.8:
        return None
    own, others = (median(column) * 1000 for column in zip(*pairs, strict=True))
    return f"Rank {slowest} took {own:,.0f} ms a step, the others {others:,.0f} ms."


def _slowest_by_waiting(run: Measured) -> str | None:
    """Waiting for another rank looks like a sleeping process with Gloo, and like a busy GPU with NCCL."""
    gpus = steady(gpu for gpu in run.gpus if not _never_used(gpu))
    uses = sorted((gpu.mean("use") or 0, gpu.label) for gpu in gpus)
    if len(uses) > 1 and uses[1][0] > 90 and uses[0][0] < uses[1][0] - 25:
        return (
            f"{uses[0][1]} was {uses[0][0]:.0f}% busy while the others were full, as they are when they wait."
        )
    busy = sorted(((rank.mean("busy") or 0, rank.label) for rank in steady(run.ranks)), reverse=True)
    if len(busy) > 1 and not gpus and busy[0][0] > 0.8 and busy[1][0] < 0.4:
        return f"Only {busy[0][1]} was busy: {busy[0][0]:.0%} of the time, the others {busy[1][0]:.0%}."
    return None


RULES = [unused_gpus, idle_gpus, shared_gpus, starved_by_data, oversubscribed, leaks, straggler]

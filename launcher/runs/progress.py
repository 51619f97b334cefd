"""What a running job says of itself, in words."""

from typing import Any

from launcher.units import format_duration

_PHASES = {"eval": "evaluating", "cache": "building the feature cache"}


def describe_progress(progress: dict[str, Any]) -> str:
    parts = []
    if progress.get("epochs"):
        parts.append(f"epoch {progress.get('epoch')}/{progress['epochs']}")
    if progress.get("steps"):
        parts.append(f"step {progress.get('step')}/{progress['steps']}")
    if (loss := progress.get("loss")) is not None:
        parts.append(f"loss {loss:.4g}" if isinstance(loss, float) else f"loss {loss}")
    if progress.get("samples_per_s"):
        parts.append(f"{progress['samples_per_s']:,.0f} samples/s")
    if progress.get("seconds_left"):
        parts.append(f"{format_duration(progress['seconds_left'])} left")
    if progress.get("phase") in _PHASES:
        parts.append(_PHASES[progress["phase"]])
    return ", ".join(parts)

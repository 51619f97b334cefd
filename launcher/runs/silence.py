"""A silence, explained from the stacks that the monitors took."""

from dataclasses import dataclass
from pathlib import Path

from launcher.files import read_json
from launcher.runs.stacks import Place, group_by_stack, name_ranks
from launcher.units import format_duration

_MOST_GROUPS = 5


@dataclass(frozen=True)
class Silence:
    seconds: float
    places: list[Place]
    silent: list[int]  # if the others showed life

    @property
    def odd_rank(self) -> int | None:
        if self.silent:
            return self.silent[0] if len(self.silent) == 1 else None
        kinds = [(place.waits, len(place.ranks)) for place in self.places]
        if not kinds or kinds.count(kinds[0]) > 1 or (len(kinds) == 1 and kinds[0][1] > 1):
            return None
        return self.places[0].ranks[0]

    @property
    def keeps_others_waiting(self) -> bool:
        return any(place.waits for place in self.places)

    def describe(self) -> tuple[str, ...]:
        who = name_ranks(self.silent) if self.silent else "any rank"
        lines = [f"{name_ranks(place.ranks)} {place.where}" for place in self.places[:_MOST_GROUPS]]
        return (f"No heartbeat or output from {who} for {format_duration(self.seconds)} or more.", *lines)


def read_silence(attempt: Path, of_all: bool = False) -> Silence | None:
    """With `of_all`, not one in which some ranks still show life."""
    for kind in ["stall"] if of_all else ["stall", "quiet"]:
        if records := list(filter(None, map(read_json, attempt.glob(f"{kind}-*.json")))):
            stacks = {int(rank): stack for record in records for rank, stack in record["stacks"].items()}
            seconds = max(record["time"] - record["since"] for record in records)
            return Silence(seconds, group_by_stack(stacks), records[0].get("ranks", []))
    return None

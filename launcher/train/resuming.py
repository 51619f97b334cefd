"""What a checkpoint holds, and whether it belongs to the script that finds it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import LaunchError
from launcher.metrics import Metric
from launcher.train.checkpoints import Checkpoints
from launcher.train.context import Context


@dataclass
class Standing:
    """How far a fit has come. It counts samples over all ranks, so any number of ranks can go on from it."""

    epoch: int = 0  # finished epochs
    position: int = 0  # samples of the current epoch that have been trained on
    step: int = 0
    scores_owed: bool = False
    halted: bool = False  # by on_epoch
    loss_sum: float = 0.0  # since the last row of `history`
    loss_weight: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_score: float | None = None
    best_weights: dict[str, Any] | None = None
    live: set[str] = field(default_factory=set)  # inputs that were found to change, and are not cached


class Keeper:
    """Saves and restores one fit. All ranks call it together, and rank 0 alone touches the disk."""

    def __init__(self, context: Context, length: int, goal: Metric | None) -> None:
        self._context = context
        self._files = Checkpoints(context.folder / "checkpoints" / f"fit-{context.reporter.fit}")
        self._identity = {
            "the dataset's length": length,
            "batch_size": context.options.batch_size,
            "seed": context.options.seed,
            "shuffle": context.options.shuffle,
            "best": goal and str(goal),
            "the list of encoders": sorted(context.encoders),
            "the optimizer": type(context.head.optimizer).__name__,
            "the size of each parameter group": [
                len(g["params"]) for g in context.head.optimizer.param_groups
            ],
            "the scheduler": context.scheduler and type(context.scheduler).__name__,
        }
        self.folder = self._files.folder

    def save(self, standing: Standing) -> str | None:
        """Returns the reason if the checkpoint could not be written."""
        context, problem = self._context, None
        micro = context.micro_batch
        sizes = context.ranks.gather(
            {
                "head": micro.size,
                "settled": micro.settled,
                "encoders": {n: e.size for n, e in context.encoders.items()},
            }
        )
        if context.ranks.is_main:
            try:
                self._files.save(standing.step, self._state(standing) | {"sizes": sizes})
            except OSError as error:
                problem = f"cannot write a checkpoint in {self.folder}: {error.strerror}"
        return context.ranks.from_main(problem)

    def restore(self) -> Standing | None:
        found = self._context.ranks.on_main(self._latest)
        if found is None:
            return None
        if difference := self._difference(found):
            raise LaunchError(
                f"Cannot resume from {self.folder}: {difference}.",
                "Undo the change, or start afresh: submit anew, give another dir=, or delete that folder.",
            )
        self._load(found)
        return Standing(**found["standing"])

    def _latest(self) -> dict[str, Any] | None:
        try:
            return self._files.latest(self._context.display.warn)
        except OSError as error:
            cause = f"Cannot read the checkpoints in {self.folder}: {error}."
            raise LaunchError(cause, "Check its permissions.") from None

    def _state(self, standing: Standing) -> dict[str, Any]:
        context = self._context
        scheduler, scaler = context.scheduler, context.precision.scaler
        return {
            "identity": self._identity,
            "standing": {part.name: getattr(standing, part.name) for part in dataclasses.fields(standing)},
            "head": context.head.state(),
            "plan": context.head.training_plan(),
            "optimizer": context.head.optimizer.state_dict(),
            "scheduler": scheduler.state_dict() if scheduler is not None else None,
            "scaler": scaler.state_dict() if scaler else None,
            "micro_batch": context.options.micro_batch,
            "encoders": {
                name: {
                    "weights": encoder.weights,
                    "choices": encoder.choices,
                    "made_for": self._hardware(name),
                }
                for name, encoder in context.encoders.items()
            },
        }

    def _hardware(self, encoder: str) -> list[str]:
        return [self._context.ranks.device.type, self._context.encoders[encoder].precision]

    def _difference(self, found: dict[str, Any]) -> str | None:
        for name, now in self._identity.items():
            if found["identity"].get(name, now) != now:
                return f"{name} was {found['identity'][name]} and is now {now}"
        if difference := self._context.head.difference(found["head"]):
            return f"the model has changed: {difference}"
        for name, encoder in self._context.encoders.items():
            then = found["encoders"][name]["weights"]
            changed = sum(old != new for old, new in zip(then, encoder.weights, strict=False))
            # A few may differ for no fault of the user's: transformers gives RoBERTa a random, unused pooler.
            if len(then) != len(encoder.weights) or changed > len(then) // 10:
                return f'the model has changed: encoder "{name}" has other weights'
            if changed:
                self._context.display.warn(
                    f'{changed} of the {len(then)} tensors of encoder "{name}" differ from the last start. '
                    "If they are initialised at random, call torch.manual_seed before building it."
                )
        return None

    def _load(self, found: dict[str, Any]) -> None:
        context = self._context
        context.head.load(found["head"])
        context.head.follow(found["plan"])
        optimizer = found["optimizer"]
        groups = zip(context.head.optimizer.param_groups, optimizer["param_groups"], strict=True)
        context.head.optimizer.load_state_dict(
            optimizer | {"param_groups": [now | then for now, then in groups]}
        )
        if context.scheduler is not None:
            context.scheduler.load_state_dict(found["scheduler"])
        if context.precision.scaler and found["scaler"]:
            context.precision.scaler.load_state_dict(found["scaler"])
        sizes = found["sizes"][context.ranks.rank % len(found["sizes"])]
        if found["micro_batch"] == context.options.micro_batch:
            context.micro_batch.size, context.micro_batch.settled = sizes["head"], sizes["settled"]
        for name, encoder in context.encoders.items():
            if found["encoders"][name]["made_for"] == self._hardware(name):
                encoder.restore(found["encoders"][name]["choices"], sizes["encoders"][name])

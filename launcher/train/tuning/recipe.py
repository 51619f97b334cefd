"""What the tuner chose for one encoder."""

from dataclasses import dataclass
from typing import Literal

import torch

from launcher.train.precision import HALF

Arithmetic = Literal["half", "autocast", "tf32", "plain"]
Convolutions = Literal["fused", "folded", "channels_last", "plain"]


@dataclass(frozen=True)
class Recipe:
    """The defaults run the encoder as it was given."""

    precision: str = "full"
    arithmetic: Arithmetic = "plain"
    convolutions: Convolutions = "plain"  # each level includes those after it
    split: bool = False  # rows are independent, so a batch may be regrouped and its repeats dropped
    mask: str | None = None  # the field that marks padding, if trimming it changes nothing
    shape: tuple[int, ...] = ()  # of one sample's feature, which trimming must not change
    difference: float = 0.0  # from the plain output, relative, on the batch that was checked

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """What float32 weights and inputs become, if they change."""
        return HALF[self.precision] if self.arithmetic == "half" else None

    def describe(self) -> str:
        arithmetic = {
            "half": f"{self.precision} weights",
            "autocast": f"{self.precision} autocast",
            "tf32": "TF32",
            "plain": "full precision",
        }[self.arithmetic]
        if self.arithmetic in ("tf32", "plain") and self.precision != "full":
            arithmetic += f" ({self.precision} is not used for this encoder)"
        convolutions = {
            "fused": "channels-last, BatchNorm folded, activations fused",
            "folded": "channels-last, BatchNorm folded",
            "channels_last": "channels-last",
            "plain": "",
        }[self.convolutions]
        parts = ", ".join(filter(None, [arithmetic, convolutions, "padding trimmed" if self.mask else ""]))
        return f"{parts}; {self.difference:.2%} from the plain output"

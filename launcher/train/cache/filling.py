"""Finding or making one encoder's rows, piece by piece."""

import shutil
from typing import NamedTuple

import numpy as np
import torch

from launcher.train.cache import rows
from launcher.train.cache.segments import Unreadable
from launcher.train.cache.shelf import Shelf
from launcher.train.cache.survey import Fields, Inputs
from launcher.train.context import Context
from launcher.train.passes import Pass
from launcher.units import plural, rough_size


class Uncacheable(Exception):
    """Why an encoder has to run live."""


class Encoded(NamedTuple):
    keys: np.ndarray
    features: torch.Tensor  # on the CPU, and complete once `arrival` has happened
    arrival: torch.cuda.Event | None
    lengths: list[int] | None  # of per-token features, without the padding


class Started(NamedTuple):
    keys: np.ndarray  # of the whole piece
    records: np.ndarray
    found: np.ndarray  # which of the records are valid
    encoded: Encoded | None  # what the shelf lacked


class Filler:
    def __init__(self, context: Context, name: str, shelf: Shelf, walk: Pass, views: int) -> None:
        self.shelf = shelf
        self.records: list[np.ndarray] = []
        self._display = context.display
        self._encoder = context.encoders[name]
        self._samples = len(walk.indices)
        self._views = views
        self._per_token: bool | None = None

    def start(self, inputs: Inputs | None, batch: Fields, unfinished: Started | None) -> Started:
        """Stores nothing, so it can be tried again if memory runs out."""
        if inputs is None:
            raise Uncacheable("collate changes or mixes its inputs, beyond padding them")
        records, found = self._on_the_shelf(inputs.keys)
        on_the_way = (
            np.isin(inputs.keys, unfinished.encoded.keys) if unfinished and unfinished.encoded else False
        )
        missing = np.flatnonzero(~(found | on_the_way))
        missing = np.sort(missing[np.unique(inputs.keys[missing], return_index=True)[1]])
        encoded = self._encode(inputs, self._encoder.inputs(batch), missing) if len(missing) else None
        return Started(inputs.keys, records, found, encoded)

    def finish(self, started: Started) -> None:
        if started.encoded:
            stored = _as_rows(started.encoded)
            if not self.shelf.writer.written:
                self._announce(stored.sizes.mean() * self._samples / 2**20)
            self.shelf.add(started.encoded.keys, stored)
        started.records[~started.found] = self.shelf.look_up(started.keys[~started.found])[0]
        self.records.append(started.records)

    def _on_the_shelf(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        while True:
            records, found = self.shelf.look_up(keys)
            try:
                self.shelf.verify(records[found])
                return records, found
            except Unreadable as damage:
                self._display.warn(f"{damage}. Its samples are encoded again.", any_rank=True)

    def _encode(self, inputs: Inputs, batch: Fields, chosen: np.ndarray) -> Encoded:
        if len(chosen) < len(inputs.keys):
            batch = {field: value[torch.from_numpy(chosen)] for field, value in batch.items()}
        features, lengths, arrival = self._encoder(batch), None, None
        if self._has_a_row_a_token(inputs, features):
            if features.shape[1] not in inputs.lengths:
                raise Uncacheable("its output's shape depends on the padding, but is not one row a token")
            lengths = [inputs.lengths[features.shape[1]][number] for number in chosen]
        if features.is_cuda:
            features, arrival = features.to("cpu", non_blocking=True), torch.cuda.Event()
            arrival.record()
        return Encoded(inputs.keys[chosen], features, arrival, lengths)

    def _has_a_row_a_token(self, inputs: Inputs, features: torch.Tensor) -> bool:
        """Tried rather than guessed from the shape, since a feature may be as long as the padded text."""
        if inputs.shortest is None:
            return False
        if self._per_token is None:
            number, alone = inputs.shortest
            shape = self._encoder(alone).shape
            self._per_token = shape[1:] != features.shape[1:]
            lengths = inputs.lengths.get(features.shape[1]) if self._per_token else None
            if lengths and shape[1:] != (lengths[number], *features.shape[2:]):
                raise Uncacheable("its output grows with the padding in more than one dimension")
        return self._per_token

    def _announce(self, megabytes: float) -> None:
        folder = self.shelf.writer.path.parent
        each = f" for each of {self._views} views" if self._views > 1 else ""
        self._display.once(
            f'caching encoder "{self._encoder.name}" for {plural(self._samples, "sample")} '
            f"in {folder}: up to {rough_size(megabytes)}{each}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        if megabytes > (free := shutil.disk_usage(folder).free / 2**20):
            raise Uncacheable(
                f"its features need {rough_size(megabytes)}, and {folder} has {rough_size(free)} free"
            )


def _as_rows(encoded: Encoded) -> rows.Rows:
    if encoded.arrival:
        encoded.arrival.synchronize()
    if encoded.lengths is None:
        return rows.from_batch(encoded.features, len(encoded.keys))
    return rows.from_values([row[:n] for row, n in zip(encoded.features, encoded.lengths, strict=True)])

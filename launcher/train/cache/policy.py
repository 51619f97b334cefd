"""Which encoders of one dataset are cached. Random augmentation must never vanish in silence."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from launcher.train.cache.building import Build, Built
from launcher.train.cache.fetching import Fetcher
from launcher.train.cache.shelf import Shelf, find_shelf
from launcher.train.cache.survey import OTHERS, Survey, Surveyor, hash_inputs
from launcher.train.context import Context
from launcher.train.passes import Pass
from launcher.train.randomness import EVALUATION, Use, derive, permutation
from launcher.train.reading import Piece

_READ_TWICE = 16
_READ_TWICE_IF_RANDOM = 128  # once the dataset is known to draw random numbers
_RECHECKED_SHARE = 0.01
_RECHECKED_LEAST = 4

Keys = dict[str, np.ndarray | None]


class FirstLook(NamedTuple):
    batch: Any
    drew_random_numbers: bool


class FeatureCache:
    """All ranks call `prepare` together, and reach the same decisions."""

    def __init__(
        self, context: Context, surveyor: Surveyor, first: FirstLook, size: int, live: set[str]
    ) -> None:
        self._context = context
        self._surveyor = surveyor
        self._length = len(surveyor.reader.dataset)
        self._size = size
        self._live = live  # shared with the checkpoint
        self._refused: set[str] = set()  # for want of space, say; the next start tries again
        self._first = first
        self._varying: set[str] | None = None
        self._shelves: dict[str, Path] = {}
        self._views: dict[int, Built] = {}
        self._fetchers: dict[Any, Fetcher] = {}  # reused, since a new one costs the loader a restart

    def prepare(self, epoch: int, fresh: bool) -> tuple[Fetcher, int]:
        """What reads the pieces of this pass, and their draw. `fresh` is false in the middle of an epoch."""
        views = self._context.options.views
        view = EVALUATION if epoch == EVALUATION else epoch % (views or 1)
        if self._varying is None:
            self._varying = set() if epoch == EVALUATION or not self._cached() else self._find_randomness()
        if view not in self._views:
            self._views[view] = self._build(view) if self._cached() else Built()
        built = self._views[view]
        if fresh and epoch > view and self._cached():
            self._recheck(built, epoch, draw=view if views else epoch)
        for earlier in self._views.values():
            for table in [*earlier.features.values(), *earlier.others.values()]:
                table.segments.close()
        features = {name: built.features[name] for name in self._cached()}
        others = built.others if self._without_dataset() else {}
        key = (view, *features, *others)
        if key not in self._fetchers:
            self._fetchers[key] = Fetcher(self._surveyor.reader, features, others)
        return self._fetchers[key], view if views and features else epoch

    def close(self) -> None:
        for built in self._views.values():
            for table in built.others.values():
                table.segments.close()
            for writer in built.own_files:
                writer.discard()

    def _cached(self) -> list[str]:
        encoders, live = self._context.encoders.items(), self._live | self._refused
        return [name for name, encoder in encoders if encoder.frozen.cache is not False and name not in live]

    def _without_dataset(self) -> bool:
        return len(self._cached()) == len(self._context.encoders) and OTHERS not in self._live

    def _trusted(self) -> set[str]:
        return {name for name, encoder in self._context.encoders.items() if encoder.frozen.cache}

    def _find_randomness(self) -> set[str]:
        """Read some samples twice. With views, under one seed: what differs then cannot be rechecked."""
        context, views = self._context, self._context.options.views
        random = context.ranks.any(self._first.drew_random_numbers)
        chosen = self._some(_READ_TWICE_IF_RANDOM if random and not views else _READ_TWICE, epoch=0)
        first, second = self._keys(chosen, draw=0), self._keys(chosen, draw=0 if views else 1)
        varying = self._agree({name for name in first if _differ(first[name], second[name])})
        for name in sorted(set() if views else varying - self._trusted()):
            self._live.add(name)
            if name != OTHERS:
                context.display.once(
                    f'encoder "{name}" runs live in training, since its inputs are random. With views=4 the '
                    "Trainer would store 4 augmentations of each sample and use them in turn."
                )
        for name in sorted(set() if views else varying & self._trusted()):
            context.display.warn(
                f'encoder "{name}" has cache=True, so one draw of its random inputs is kept.'
            )
        return varying

    def _recheck(self, built: Built, epoch: int, draw: int) -> None:
        tables = {name: built.features[name] for name in self._cached()}
        if built.others and self._without_dataset():
            tables[OTHERS] = next(iter(built.others.values()))
        names = set(tables) - self._trusted() - (self._varying or set())
        if not names:
            return
        chosen = self._some(max(round(self._length * _RECHECKED_SHARE), _RECHECKED_LEAST), epoch)
        keys = self._keys(chosen, draw)
        own = chosen[self._context.ranks.share(len(chosen))]
        changed = {
            name for name in names if name in keys and _differ(keys[name], tables[name].records["key"][own])
        }
        for name in sorted(self._agree(changed)):
            self._live.add(name)
            self._context.display.warn(
                "labels or other fields have changed, and are now read from the dataset."
                if name == OTHERS
                else f'the inputs of encoder "{name}" have changed, so it now runs live. '
                "Earlier epochs all saw the same, cached inputs."
            )

    def _build(self, view: int) -> Built:
        context = self._context
        self._shelves, refused = context.ranks.on_main(self._find_shelves)
        self._turn_live(refused)
        if not self._cached():
            return Built()
        walk = Pass(context, "cache", np.arange(self._length), view, self._size)
        shelves = {
            name: Shelf(self._shelves[name], self._label(name, view), context.ranks.rank)
            for name in self._cached()
        }
        views = 1 if view == EVALUATION else context.options.views or 1
        built = Build(context, walk, shelves, views).run(self._survey)
        self._turn_live(built.refused)
        if self._without_dataset() and not built.others:
            context.display.once("the dataset is read in every pass, since its other fields cannot be stored")
        return built

    def _label(self, name: str, view: int) -> str:
        """The same for this build at each start of the run, and for hardly any other."""
        context = self._context
        first = hash_inputs(context.encoders[name].inputs(self._first.batch))[0]
        about = [context.reporter.fit, view, self._length, self._size, context.ranks.size, int(first)]
        return xxhash.xxh32_hexdigest(str(about).encode())

    def _find_shelves(self) -> tuple[dict[str, Path], dict[str, str]]:
        """Each encoder's shelf, or the reason why it has none."""
        root, found, refused = self._context.places.features, dict(self._shelves), {}
        for name in [name for name in self._cached() if name not in found]:
            encoder = self._context.encoders[name]
            try:
                found[name] = find_shelf(root, encoder, encoder.inputs(self._first.batch))
            except OSError as error:
                refused[name] = f"cannot write to {root} ({error.strerror})"
        return found, refused

    def _turn_live(self, refused: dict[str, str]) -> None:
        for name, reason in refused.items():
            self._refused.add(name)
            self._context.display.warn(f'encoder "{name}" runs live: {reason}.')

    def _keys(self, chosen: np.ndarray, draw: int) -> Keys:
        """Hashes for this rank's share of `chosen`."""
        found: list[Keys] = []

        def note(piece: Piece, survey: Survey) -> None:
            found.append(survey.keys())

        walk = Pass(self._context, "check", chosen, draw, min(self._size, _READ_TWICE))
        walk.run(self._survey, note)
        columns: dict[str, list[Any]] = {
            name: [keys[name] for keys in found] for name in (found[0] if found else ())
        }
        return {
            n: None if any(k is None for k in parts) else np.concatenate(parts)
            for n, parts in columns.items()
        }

    def _survey(self, pieces: Iterable[Piece]) -> Iterator[Survey]:
        wanted = {name: self._context.encoders[name].frozen.fields for name in self._cached()}
        return self._context.loader.stream(self._surveyor, pieces, wanted, self._without_dataset())

    def _some(self, count: int, epoch: int) -> np.ndarray:
        return permutation(self._length, derive(self._context.options.seed, Use.RECHECK, epoch))[:count]

    def _agree(self, names: set[str]) -> set[str]:
        return set().union(*self._context.ranks.gather(names))


def _differ(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    """None means that there is nothing to compare: the build then refuses, and says why."""
    return one is not None and other is not None and not np.array_equal(one, other)

"""Which scans are visits of one person, and when they were taken."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..geometry.arrays import as_tensor
from .stack import ImageStack

FEWEST_PEOPLE = 3
"""A scan that joins the pairs into fewer people is a common template, and no one's visit."""
SAME_TIME = 0.05
"""Of an interval, by which the pairs of one person may disagree: tables round their intervals."""


@dataclass(frozen=True)
class Visits:
    """Each of `people` lists some `scans` in the order of their `times`. `rows` has the scan of each given image."""

    scans: ImageStack
    times: list[float]
    people: dict[str, list[int]]
    rows: list[int]

    @classmethod
    def of_table(cls, scans: ImageStack, subjects: Any, times: Any, names: Sequence[str]) -> Self:
        if subjects is None or times is None:
            raise InputError("subjects and times go together: give the person and the time of each image.")
        if np.shape(subjects) != (len(scans),):
            raise InputError(f"subjects must name the person of each of the {len(scans)} images.")
        when, people = as_times(times, len(scans)), defaultdict(list)
        for i, person in enumerate(subjects.tolist() if hasattr(subjects, "tolist") else subjects):
            if person is None or str(person).strip() in ("", "nan", "<NA>"):
                raise InputError(f"{names[i]}: its subject is missing.")
            people[str(person)].append(i)
        for person, own in people.items():
            own.sort(key=when.__getitem__)
            for i, j in pairwise(own):
                if when[i] == when[j]:
                    raise InputError(f"{names[i]} and {names[j]} are both of {person} at time {when[i]:g}.")
        return cls(scans, when, dict(people), list(range(len(scans))))

    @classmethod
    def of_pairs(cls, baselines: ImageStack, images: ImageStack, intervals: list[float], names: Sequence[str]) -> Self:
        """Pairs that share a scan are one person, unless that puts two scans at one time."""
        count, firsts = len(images), dict[int, int]()
        scans = ImageStack.joined(baselines, images)
        same = [firsts.setdefault(_fingerprint(scans.raw([i])), i) for i in range(2 * count)]
        links = list(zip(same[:count], same[count:], intervals, strict=True))
        found = [(rows, when) for rows, when in _timelines(links, names) if when is not None]
        times, people, rows = [0.0] * count + intervals, {}, list(range(count, 2 * count))
        shared = {own[0]: (own, when) for own, when in found}
        if len(found) + count - sum(len(own) for own, _ in found) < FEWEST_PEOPLE:
            shared = {}
        joined = {row for own, _ in shared.values() for row in own}
        for row in range(count):
            if row not in joined:
                people[names[row]] = [row, count + row]
            elif row in shared:
                own, when = shared[row]
                people[names[row]] = sorted(when, key=when.__getitem__)
                for scan, time in when.items():
                    times[scan] = time
                for other in own:
                    rows[other] = links[other][1]
        order = [scan for own in people.values() for scan in own]
        place = {scan: i for i, scan in enumerate(order)}
        people = {name: [place[scan] for scan in own] for name, own in people.items()}
        return cls(scans.picked(order), [times[i] for i in order], people, [place[i] for i in rows])

    def steps(self) -> dict[int, tuple[int, float]]:
        """For each given image but a first visit: the scan before it, and the time since."""
        before = {j: i for own in self.people.values() for i, j in pairwise(own)}
        return {
            row: (before[scan], self.times[scan] - self.times[before[scan]])
            for row, scan in enumerate(self.rows)
            if scan in before
        }


def as_times(times: Any, count: int) -> list[float]:
    found: list[float] = as_tensor(times, "times", torch.empty(0, dtype=torch.float64), (count,)).tolist()
    return found


def _fingerprint(image: Tensor) -> int:
    data = image.cpu().contiguous().numpy().data
    return zlib.crc32(data) << 32 | zlib.adler32(data)


def _timelines(
    links: list[tuple[int, int, float]], names: Sequence[str]
) -> list[tuple[list[int], dict[int, float] | None]]:
    """The rows of each set of linked scans, and the scans' times, or None if they cannot be one person's."""
    touching, seen, found = defaultdict(list), set(), []
    for row, (first, second, _) in enumerate(links):
        touching[first].append(row)
        touching[second].append(row)
    for start, (scan, *_) in enumerate(links):
        if start in seen:
            continue
        when, queue, rows, possible = {scan: 0.0}, [scan], [], True
        for scan in queue:
            for row in (row for row in touching[scan] if row not in seen):
                first, second, interval = links[row]
                seen.add(row)
                rows.append(row)
                other, time = (second, when[scan] + interval) if scan == first else (first, when[scan] - interval)
                if other not in when:
                    when[other] = time
                    queue.append(other)
                elif other == scan:
                    possible = False
                elif abs(when[other] - time) > SAME_TIME * interval:
                    raise InputError(
                        f"{names[row]}: its interval is {interval:g}, but the other pairs of the same scans make it "
                        f"{when[second] - when[first]:g}."
                    )
        found.append((sorted(rows), when if possible and len(set(when.values())) == len(when) else None))
    return found

"""The part of a checkpoint that belongs to one rank, also when the number of ranks has changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from hookreg.core.collectives import Collectives

Part = dict[str, Any]


def without_repeats(parts: Sequence[Part]) -> list[Part]:
    """Return the ranks' parts, arranged so that what equals rank 0's is stored only once."""
    first, *others = parts

    def lean(part: Part) -> Part:
        hooks = {n: x for n, x in part["hooks"].items() if not _same(x, first["hooks"].get(n))}
        loss = part.get("loss", {})
        alike = {n: x for n, x in first.get("loss", {}).items() if _same(x, loss.get(n))}
        buffers = {
            name: first["buffers"][name] if _same(x, first["buffers"].get(name)) else x
            for name, x in part["buffers"].items()
        }
        return part | {"hooks": hooks, "loss": loss | alike, "buffers": buffers}

    return [first, *map(lean, others)]


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return first.dtype == second.dtype and not first.is_sparse and first.equal(second)
    if isinstance(first, Mapping):
        return list(first) == list(second) and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second)


def is_resized(state: Mapping[str, Any], ranks: Collectives) -> bool:
    """Return whether a job with another number of ranks saved the checkpoint."""
    return len(state["ranks"]) != ranks.world_size


def part_of(state: Mapping[str, Any], ranks: Collectives) -> Part:
    parts: list[Part] = state["ranks"]
    rank = ranks.rank
    part = parts[rank if rank < len(parts) else 0]
    part = part | {"hooks": parts[0]["hooks"] | part["hooks"]}
    if not is_resized(state, ranks):
        return part
    # Only hookreg's own sampling of the training data counts for all ranks together.
    data = {
        name: feed if name == "train" and "start" not in feed else _rewound(feed)
        for name, feed in part.get("data", {}).items()
    }
    part |= {"data": data, "batches": state["batches"] if state["train"] else 0, "tally": None}
    if state["train"] and state["in_phase"]:
        goes_on = rank == 0 and ("train" not in data or data["train"]["position"] > 0)
        tallies = [each["tally"] for each in parts] if goes_on else []
        part["tally"] = add_up(tallies) | {"meters": {}}
    if not state["in_phase"]:
        part["batches"] = state["batches"]
    if rank >= len(parts):  # a new rank keeps the random numbers that it has started with
        part |= {"random": None, "held_random": None}
    return part


def _rewound(feed: dict[str, Any]) -> dict[str, Any]:
    kept = {key: feed[key] for key in feed.keys() & {"epoch", "layout", "left_out"}}
    return kept | {"position": 0}


def describe_resize(state: Mapping[str, Any], ranks: Collectives) -> str | None:
    parts, world_size = state["ranks"], ranks.world_size
    if not is_resized(state, ranks):
        return None
    lines = [
        f"The checkpoint is from {len(parts)} ranks, and this job has {world_size}. The random "
        "numbers differ, and so does the global batch unless DATA.TRAIN.BATCHSIZE_PER_REPLICA "
        "makes up for it."
    ]
    if any("start" in (feed := part["data"]["train"]) and feed["position"] for part in parts):
        lines.append("Your loader splits the data differently now, so this epoch starts again.")
    if state["in_phase"] and not state["train"]:
        lines.append("The test phase starts again.")
    if world_size > len(parts):
        lines.append("The new ranks take rank 0's state for the loss and the hooks.")
    return "\n".join(lines)


def add_up(ranks: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the sum of the running totals that several ranks have of one phase."""
    samples, sums, weighs_samples = 0, dict[str, tuple[float, float]](), False
    for totals in ranks:
        samples += totals["samples"]
        weighs_samples |= totals.get("weighs_samples", True)
        for name, (total, weight) in totals["sums"].items():
            so_far = sums.get(name, (0.0, 0.0))
            sums[name] = so_far[0] + total, so_far[1] + weight
    return {"samples": samples, "sums": sums, "weighs_samples": weighs_samples}

"""The verdict on what should be equal across ranks: weights, gradients, rates and updates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from hookreg.core.errors import some
from hookreg.core.incident import Incident
from hookreg.explain.ranks.records import Facts, Snapshot, grouped, ranks_text

KIND = "rank_divergence"
PATIENCE = 512  # updates
LOCAL = "local"
AROUND, ADDED, NEVER, SHARD = "around", "added", "never", "shard"
UNSYNCED = "unsynced"  # of all updates so far, beside collectives of the script's own
_ROLES = {
    AROUND: "Their gradients are not averaged, because the model is called around its DDP wrapper, "
    "as through .module. Call the wrapper.",
    ADDED: "They were added or thawed after DDP wrapped the model, so their gradients are not "
    "averaged. Wrap the model once it is complete.",
    NEVER: "Every backward pass is under no_sync, so the gradients are never averaged.",
}


def find_divergence(facts: Mapping[int, Facts]) -> Incident | None:
    """Return the first difference among ranks that have the same parameters, if it is a fault."""
    for ranks in grouped(facts, lambda x: (x.group, x.shard, *x.names)).values():
        own = {rank: facts[rank] for rank in ranks}
        if len(own) > 1 and (found := _in_replicas(own) or _in_first_weights(own)):
            return found
    return None


def _common(facts: Mapping[int, Facts]) -> Iterator[dict[int, Snapshot]]:
    """Yield the checksums of one update by rank, for each update that all ranks have, in order."""
    by_rank = {rank: {x.update: x for x in own.snapshots} for rank, own in facts.items()}
    size = len(next(iter(facts.values())).names)
    for update in sorted(set.intersection(*map(set, by_rank.values()))):
        snapshots = {rank: own[update] for rank, own in by_rank.items()}
        lengths = {len(x) for s in snapshots.values() for x in (s.before, s.gradients, s.after)}
        if lengths == {size}:
            yield snapshots


def _differing(snapshots: Mapping[int, Snapshot], field: str) -> list[int]:
    """Return the numbers of the parameters in whose checksum the ranks differ."""
    columns = zip(*(getattr(x, field) for x in snapshots.values()), strict=True)
    return [number for number, column in enumerate(columns) if len(set(column)) > 1]


def _in_replicas(facts: Mapping[int, Facts]) -> Incident | None:
    first, history = next(iter(facts.values())), list(_common(facts))
    if len(history) < 2 or any(len(x.roles) != len(first.names) for x in facts.values()):
        return None
    roles = [{x.roles[n] for x in facts.values()} for n in range(len(first.names))]
    # Local SGD shows only once it averages, which may be late.
    is_doubted = any(x.unsynced or {AROUND, NEVER} & {*x.roles} for x in facts.values())
    is_early = next(iter(history[-1].values())).update < PATIENCE
    if is_doubted and is_early and not any(x.is_over for x in facts.values()):
        return None
    # Ranks that average their weights from time to time come together again.
    lasting = {n for n, role in enumerate(roles) if not role & {LOCAL, UNSYNCED}}
    if len({tuple(x.rates) for x in history[-1].values()}) > 1:
        lasting.intersection_update(_differing(history[-1], "after"))
    else:
        lasting.intersection_update(*(_differing(x, "before") for x in history[-2:]))
    return _first_difference(facts, history, lasting)


def explain_divergence(facts: Mapping[int, Facts]) -> Incident | None:
    """Return the first difference among replicas that must be equal at every update."""
    history = list(_common(facts))
    lasting = set(_differing(history[-1], "after")) if history else set()
    return _first_difference(facts, history, lasting)


def _first_difference(
    facts: Mapping[int, Facts], history: list[dict[int, Snapshot]], lasting: set[int]
) -> Incident | None:
    """Return when and why the parameters whose numbers are `lasting` have come apart."""
    first = next(iter(facts.values()))
    if not lasting:
        return None
    last_equal = max(
        (n for n, x in enumerate(history) if not lasting & {*_differing(x, "after")}), default=-1
    )
    if last_equal + 1 == len(history):
        return None
    snapshots = history[last_equal + 1]
    numbers = sorted(lasting.intersection(_differing(snapshots, "after")))
    usual, *others = grouped(snapshots, lambda x: x.after[numbers[0]]).values()
    odd, names = [rank for group in others for rank in group], [first.names[n] for n in numbers]
    ours, theirs = snapshots[usual[0]], snapshots[odd[0]]
    was_equal = ours.before[numbers[0]] == theirs.before[numbers[0]]
    when = f"{'at' if was_equal else 'by'} update {ours.update}"
    what = (
        f"the weights of {ranks_text(odd)} differ from rank {usual[0]}'s {when}: {some(names, 4)}."
    )
    roles = {x.roles[numbers[0]] for x in facts.values()}
    causes = [_ROLES[x] for x in sorted(roles) if x in _ROLES]
    if SHARD in roles and ours.update == 1 and not was_equal:
        causes.append(
            "They differ before the first update, and FSDP does not copy weights between replicas. "
            "Seed all ranks alike, or load the same weights on each."
        )
    causes += _causes(facts, ours, theirs, numbers[0], odd[0])
    return Incident(KIND, "\n".join([what, *causes[:1]]), rank=odd[0], parameters=names)


def _causes(
    facts: Mapping[int, Facts], ours: Snapshot, theirs: Snapshot, number: int, rank: int
) -> Iterator[str]:
    if unsynced := [x.unsynced for x in facts.values() if x.unsynced and x.unsynced <= ours.update]:
        yield (
            f"The last backward pass of update {min(unsynced)} was under no_sync, so its gradients "
            "were not averaged. The pass before each step must be outside no_sync."
        )
    if ours.backwards != theirs.backwards:
        yield (
            f"Rank {rank} has made that update after {theirs.backwards} backward passes, and the "
            f"other after {ours.backwards}. So one has skipped a step alone. Let all ranks decide "
            "alike, as with an all_reduce of the flag."
        )
    latest = [facts[n].snapshots for n in (rank, next(x for x in facts if x != rank))]
    pairs = [(a, b) for a in latest[0] for b in latest[1] if a.update == b.update >= ours.update]
    for pair in (x for x in pairs if x[0].rates != x[1].rates):
        rates = (some(f"{x:.3g}" for x in each.rates) for each in pair)
        yield (
            "The learning rates differ: {} against {}. Step the scheduler on every rank, and give "
            "it the same metric.".format(*rates)
        )
    if ours.before[number] != theirs.before[number]:
        if ours.update == 1:
            yield (
                "They differ before the first update, so they were loaded or initialised on some "
                "ranks only, after DDP had copied them. Do that on all ranks, or before wrapping."
            )
        yield "Look for code that loads or changes weights or gradients on some ranks only."
    if ours.gradients[number] != theirs.gradients[number]:
        yield "The gradients differ at the step: they are not averaged, or are changed after that."
    yield (
        "The gradients and the rates are equal. So the optimizers' states or settings differ, or "
        "code changes the weights on some ranks only."
    )


def _in_first_weights(facts: Mapping[int, Facts]) -> Incident | None:
    """Return the fault of a script that averages gradients itself, but not its first weights."""
    first, history = next(iter(facts.values())), list(_common(facts))[:3]
    if len(history) < 3 or set(first.roles) != {LOCAL}:
        return None
    gradients = {tuple(next(iter(x.values())).gradients) for x in history}
    if len(gradients) < len(history) or any(_differing(x, "gradients") for x in history):
        return None
    # A pipeline's stages, and the shards of tensor parallelism, have other gradients too.
    if not (numbers := set.intersection(*({*_differing(x, "before")} for x in history))):
        return None
    names = [first.names[n] for n in sorted(numbers)]
    what = (
        f"the ranks share their gradients, but have started from different weights: "
        f"{some(names, 4)}.\nBroadcast them from rank 0 before training, or seed all ranks alike."
    )
    return Incident(KIND, what, parameters=names)

"""Deciding what each rank runs in a step, when the ranks have different amounts of data."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from hookreg.core import rng
from hookreg.core.batch import LastBatch, to_device
from hookreg.core.errors import ConfigError
from hookreg.core.log import log
from hookreg.engine.data.feed import Feed
from hookreg.engine.ranks.agreement import Agreement, Mail, Meeting, Report
from hookreg.engine.ranks.replicas import Replicas


class StepSharing:
    """While every rank is known to have a full step left, none asks. Later they meet first."""

    def __init__(self, feed: Feed, agreement: Agreement, replicas: Replicas) -> None:
        self.feed = feed
        self.agreement = agreement
        self.replicas = replicas
        self.task = agreement.task
        self.job = agreement.job
        self._certain_steps = 0

    def start_phase(self) -> None:
        left = self.job.gather(self.feed.certain_batches())
        self._certain_steps = min(left) // self.task.settings.accumulate_steps

    @property
    def others_go_ahead(self) -> bool:
        """The run's first step is met too, for a total weight to begin from."""
        return self._certain_steps > 0 and self.task.iteration > 0

    def share(self, batches: list[LastBatch], *, lost_its_loader: bool = False) -> list[LastBatch]:
        """This rank's batches with any fillers. Empty, on all ranks, when the pass is over."""
        self.replicas.batches_before = self.feed.batches_done
        is_certain = self.others_go_ahead
        self._certain_steps -= 1
        if is_certain and len(batches) < self.task.settings.accumulate_steps:
            raise ConfigError("The training data ended before the length that it declares.")
        if is_certain:
            return batches

        own = Report(len(batches), sum(b.weight for b in batches), 0, self.feed.batches_done)
        mail = Mail(lost_its_loader=lost_its_loader)
        reports = self.agreement.post(Meeting.BEFORE_STEP, own, mail)()
        counts = [int(report.batches) for report in reports]
        if any(letter.lost_its_loader for letter in self.agreement.mail):
            raise LoaderLost
        policy = "continue" if self.feed.is_sharded else self.task.settings.uneven_inputs
        has_data = [report.batches_so_far > 0 for report in reports]
        if not (any if policy == "continue" else all)(has_data):
            where = f"in pass {self.feed.epoch} on rank {has_data.index(False)}"
            raise ConfigError(f"The training data gave no batch {where}.")
        if policy == "error" and min(counts) < max(counts):
            advice = "DDP.uneven_inputs=continue would train on them all."
            raise ConfigError(f"{self._unevenness(reports)}. {advice}")
        if policy == "stop" and min(counts) == 0 < max(counts):
            what = self._unevenness(reports)
            log.warning("%s, which this epoch leaves out (DDP.uneven_inputs=stop).", what)
            return []
        # Not at the end of a pass, which a run that is tested by iterations may never meet.
        if weight := sum(report.weight for report in reports):
            self.replicas.expected_weight = weight
        if min(counts) == max(counts):
            return batches
        # A real batch, so that the model, the loss and the hooks run as on any other rank.
        source = counts.index(max(counts))
        lent = to_device(batches[-1].sample, rng.CPU) if self.job.rank == source else None
        sample = self.job.value_of(source, lent)
        fillers = range(max(counts) - len(batches))
        return [*batches, *(LastBatch(copy.deepcopy(sample), is_filler=True) for _ in fillers)]

    def _unevenness(self, reports: Sequence[Report]) -> str:
        totals = self.job.gather(self.feed.count_batches())
        seen = [report.batches_so_far for report in reports]
        least = min(seen)
        rests = []
        for rank, (report, count, total) in enumerate(zip(reports, seen, totals, strict=True)):
            done = max(least, int(report.batches_before))
            if count > done:
                left = f"at least {count - done}" if total is None else total - done
                rests.append(f"rank {rank} had {left} more")
        rest = ", ".join(rests)
        return f"Rank {seen.index(least)} ran out of data after {least} batches, and {rest}"


class LoaderLost(Exception):
    """A signal has killed some rank's loader workers, so this step cannot be run."""

"""Going on past samples that raise when they are read, up to DATA.MAX_BAD_SAMPLES."""

from __future__ import annotations

from collections.abc import Mapping

from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.data.config import DataConfig
from hookreg.data.datasets import describe_sample
from hookreg.data.feed import BatchSource

KIND = "unreadable_sample"

define_kind(
    KIND,
    Topic.CRASH,
    "A sample raised when it was read, and `DATA.MAX_BAD_SAMPLES` let it be left out",
    "Repair or remove the file",
    why="The model trains on less data than you think",
    example='Image.open("half_downloaded.jpg").load()',
)


class BadSamples:
    """Reports unreadable samples, and raises when there are more than DATA.MAX_BAD_SAMPLES.

    A sample counts once, whichever rank meets it, and in however many epochs.
    """

    def __init__(self, task: Task, feeds: Mapping[str, BatchSource]) -> None:
        self._task, self._feeds = task, feeds
        self._limit = task.settings[DataConfig].MAX_BAD_SAMPLES

    def hear(self, incident: Incident) -> None:
        """Count a sample that any rank has reported as unreadable."""
        if incident.kind == KIND:
            feed = self._feeds[incident.split or str(incident.phase)]
            feed.left_out.update(incident.samples or ())

    def check(self, batch: BatchRecord, feed: BatchSource) -> None:
        for index, error in batch.unreadable.items():
            if index in feed.left_out:
                continue
            count = 1 + sum(len(each.left_out) for each in self._feeds.values())
            if count > self._limit:
                feed.raise_for(index, error)
            feed.left_out.add(index)
            message = (
                f"sample {describe_sample(feed.data, index)} of the {feed.name} cannot be read, "
                f"and is left out.\n{error}\nThat is {count} of DATA.MAX_BAD_SAMPLES={self._limit}."
            )
            self._task.report(Incident(KIND, message, samples=[index]))

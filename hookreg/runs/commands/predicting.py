"""`hookreg predict`: the model's output for each test sample, in order."""

from __future__ import annotations

import io
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.utils.data import DataLoader

from hookreg._internal.files import scratch_folder
from hookreg._internal.log import as_plain_text
from hookreg._internal.trees import tensors_in, to_device
from hookreg.checkpoint.changed_buffers import ChangedBuffers
from hookreg.checkpoint.data_identity import identify
from hookreg.components.data.subsets import whole
from hookreg.components.data.table import Table
from hookreg.components.self_supervised.method import ViewTask
from hookreg.components.tasks import Detection, OwnLoss, logits_of
from hookreg.config.build import assemble
from hookreg.core.errors import ConfigError
from hookreg.core.records import BatchRecord
from hookreg.core.splits import Splits
from hookreg.core.task import Task, batch_part
from hookreg.data import is_indexable, make_feed
from hookreg.data.config import DataConfig
from hookreg.data.datasets import describe_sample
from hookreg.data.sampling import Loading
from hookreg.runs.commands.classes import NO_CLASSIFIER, class_names
from hookreg.runs.commands.predictions_csv import has_rows, write_csv
from hookreg.runs.commands.predictions_file import Batches, Predicted, write_predictions
from hookreg.runs.commands.progress import SampleCount
from hookreg.runs.commands.run import SavedRun
from hookreg.runs.commands.testing import blaming_the_data
from hookreg.runs.commands.weights import describe_choice, load_into, read_without_optimizer
from hookreg.runs.folder.outputs import writing_in

PARTS = ("model", "task_class", "test_data")


def predict(saved: SavedRun, cfg: DictConfig, out: Path | None, *, ema: bool) -> None:
    """Write the predictions to `out`, or by default to the run folder."""
    paths, outputs = _destinations(out or saved.folder), saved.outputs("predict", ema=ema)
    if out is not None and out.resolve() != saved.folder.resolve():
        outputs.check(paths)
    task = assemble(cfg, Splits(), trained=saved.trained(predicts=True))
    saved.check_data(task, "predict")
    content, split = read_without_optimizer(saved, task.dist), task.run_state.splits.reported
    data, loading = _source(task, split)
    with blaming_the_data(saved, task, "predict"), ExitStack() as stack:
        load_into(task.base_model, saved, content, ema=ema)
        ChangedBuffers(task, keeps_initial=True).restore(
            content.get("ranks", [{}])[0].get("buffers")
        )
        if task.rank == 0:
            for notice in getattr(data, "notices", ()):
                print(as_plain_text(f"Notice: {notice}"), file=sys.stderr)
            print(as_plain_text(f"Predicting with {describe_choice(saved, content, ema=ema)}."))
        del content
        # Beside the result, where there is room for it and all ranks can write.
        own = None if task.rank else _scratch(paths[0], stack)
        scratch = task.dist.gather_objects(own)[0]
        assert scratch is not None
        task.run_state.progress.begin_phase(split, 0)
        classes, is_judged, checksum = None, task.rank > 0, 0
        with (scratch / f"rank{task.rank}").open("wb") as spool:
            for batch, predicted in _run_model(task, data, loading):
                if not (is_judged or batch.is_filler):
                    is_judged = True
                    classes = class_names(saved, task, data, batch.sample, predicted.outputs)
                    if not has_rows(data, classes) and all(x.suffix == ".csv" for x in paths):
                        raise ConfigError(f"--out {out}: {NO_CLASSIFIER} Use a .pt file.")
                checksum = zlib.crc32(_serialized(_plain(batch.sample, None)), checksum)
                record = _serialized(vars(predicted))
                spool.write(len(record).to_bytes(8) + record)
        # The same overrides may name a folder that now holds other data.
        seen = identify(data)["digest"], task.dist.gather_objects(checksum)
        if task.rank == 0:
            with writing_in(scratch, paths[0]) as staging:
                batches = partial(_spooled, scratch, task.dist.all_ranks)
                files, count = _write(paths, batches, staging, data, classes)
                outputs.publish(files, refuses=False, detail=seen)
            written = " and ".join(str(path) for path, new in files.items() if new)
            print(as_plain_text(f"Wrote {count} predictions to {written}."))


def _destinations(out: Path) -> list[Path]:
    if not out.is_dir() and out.suffix in (".pt", ".pth", ".csv"):
        return [out]
    if out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir()):
        raise ConfigError(f"--out {out}: give a .pt file, a .csv file, or a folder for both.")
    return [out / "predictions.pt", out / "predictions.csv"]


def _scratch(path: Path, stack: ExitStack) -> Path:
    try:
        return stack.enter_context(scratch_folder(path.parent))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}. Choose another place with --out."
        ) from error


def _serialized(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _source(task: Task, split: str) -> tuple[Any, Loading]:
    """Return the split's data and loading settings. A DataLoader's sampler is bypassed.

    The loader's dataset is read in index order instead.
    """
    data, loading = task.run_state.splits.by_name[split], Loading.of(task, split)
    if isinstance(data, DataLoader) and data.batch_size and is_indexable(data.dataset):
        return data.dataset, replace(loading, batch_size=data.batch_size, collate=data.collate_fn)
    if not is_indexable(data) and task.dist.is_distributed:
        raise ConfigError("A stream has no order that ranks could share. Predict on one rank.")
    return data, loading


@torch.no_grad()
def _run_model(task: Task, data: Any, loading: Loading) -> Iterator[tuple[BatchRecord, Predicted]]:
    task.base_model.eval()
    done, unreadable, is_listed = 0, 0, None
    with closing(make_feed(data, loading, task.device)) as feed, ExitStack() as stack:
        count = (
            stack.enter_context(closing(SampleCount("predict", data))) if task.rank == 0 else None
        )
        while batches := feed.take(1):
            [batch] = batches
            for index, error in batch.unreadable.items():
                if (unreadable := unreadable + 1) > task.settings[DataConfig].MAX_BAD_SAMPLES:
                    feed.raise_for(index, error)
                notice = f"Notice: sample {describe_sample(data, index)} is left out: {error}"
                print(as_plain_text(notice), file=sys.stderr)
            if batch.is_filler:
                yield batch, Predicted(torch.zeros(0, dtype=torch.int64), [])
                continue
            task.run_state.sizer.measure(batch, batch.sample, len(batch.indices or ()) or None)
            size = len(batch.indices) if batch.indices is not None else batch.size or 0
            indices = torch.tensor(batch.indices or range(done, done + size))
            output = _in_units(data, _forward(task, batch))
            if is_listed is None:  # once, since a short batch may fit either way
                is_listed = _lists_samples(output, size)
            if is_listed:
                yield batch, Predicted(indices, [_plain(item, None) for item in output])
            else:
                yield batch, Predicted(indices, _by_row(output, size, batch.layout == "columns"))
            done += size
            if count is not None:
                count.add(task.dist.total(size))


def _forward(task: Task, batch: BatchRecord) -> Any:
    sample = batch.arriving() if batch.arriving else to_device(batch.sample, task.device)
    if type(task).forward in (Task.forward, ViewTask.forward, Detection.forward):
        is_alone = isinstance(sample, list | tuple) and len(sample) == 1  # so it has no target
        sample = [sample[0], None] if is_alone else sample
        sample = [sample, None] if isinstance(sample, Tensor) else sample
    task.sections.enter("forward")
    with task.autocast():
        if isinstance(task, ViewTask):  # its head serves only the loss
            output = task.base_model.get_submodule("trunk")(batch_part(sample, "input"))
        else:
            output = task.forward(task.prepare(replace(batch, sample=sample)))
    task.sections.enter("data")
    logits = logits_of(output) if isinstance(task, OwnLoss) else None
    return output if logits is None else logits


def _in_units(data: Any, output: Any) -> Any:
    """Return the output of a table's regression in the target's units, and any other as it is."""
    is_scaled = isinstance(table := whole(data), Table) and table.columns.kind == "regression"
    return table.columns.in_units(output) if is_scaled else output


def _lists_samples(output: Any, size: int) -> bool:
    """Return whether the output is a list by sample, as a detector's is, not a list of outputs."""
    if not (isinstance(output, list) and len(output) == size):
        return False
    return not all(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in output)


def _by_row(output: Any, size: int, time_first: bool) -> Any:
    """Return only the output's tensors that have one row per sample, batch dimension first."""
    if size == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,):  # after a squeeze
        output = output[None]

    def rows(tensor: Tensor) -> Tensor | None:
        if time_first and tensor.ndim > 2 and tensor.size(1) == size:
            return tensor.transpose(0, 1)
        return tensor if tensor.shape[:1] == (size,) else None

    kept = _plain(output, rows)
    if not tensors_in(kept):
        raise ConfigError(
            f"The model's output has no tensor with a row for each of {size} samples."
        )
    return kept


def _plain(value: Any, keep: Any) -> Any:
    """Convert a nested value to CPU tensors in plain dicts and tuples.

    `keep` maps each tensor to its replacement, or to None to drop it. Without `keep`, numbers and
    strings are kept too.
    """
    if keep is None and type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        kept = keep(value) if keep else value
        return None if kept is None else kept.detach().to("cpu", copy=True)
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {member.name: getattr(value, member.name) for member in fields(value)}
    if hasattr(value, "_asdict"):
        value = getattr(value, "_asdict")()  # noqa: B009
    if isinstance(value, Mapping):
        entries = {key: _plain(item, keep) for key, item in value.items()}
        return {key: item for key, item in entries.items() if item is not None} or None
    if isinstance(value, list | tuple):
        return tuple(x for item in value if (x := _plain(item, keep)) is not None) or None
    return None


def _spooled(scratch: Path, ranks: range) -> Iterator[Predicted]:
    """Yield the batches from the ranks' spool files in dataset order, taking the ranks in turn."""

    def of_rank(rank: int) -> Iterator[Predicted]:
        with (scratch / f"rank{rank}").open("rb") as spool:
            while length := int.from_bytes(spool.read(8)):
                yield Predicted(**torch.load(io.BytesIO(spool.read(length)), weights_only=True))

    for shares in zip_longest(*map(of_rank, ranks)):
        yield from (share for share in shares if share is not None and len(share.indices))


def _write(
    paths: list[Path], batches: Batches, scratch: Path, data: Any, classes: list[str] | None
) -> tuple[dict[Path, Path | None], int]:
    """Return the new file for each path, and the number of samples."""
    if next(batches(), None) is None:
        raise ConfigError("The data gave no samples.")
    files, count = dict[Path, Path | None](), 0
    for path in paths:
        files[path] = new = scratch / f"new{path.suffix}"
        if path.suffix != ".csv":
            count = write_predictions(new, batches, scratch)
        elif has_rows(data, classes):
            count = write_csv(new, batches(), data, classes)
        else:
            files[path] = None  # an earlier table would pass for these predictions
    return files, count

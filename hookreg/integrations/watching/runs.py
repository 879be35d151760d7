"""The runs of a watched script: one for each optimizer, from its first step until it is freed."""

from __future__ import annotations

import gc
import shlex
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch import nn
from torch.optim import Optimizer

from hookreg._internal.gradients import dense_values
from hookreg._internal.optimizer_list import parameters_of
from hookreg._internal.shards import local
from hookreg.config.config_file import save_config
from hookreg.config.recording import in_sweep, literal
from hookreg.core.errors import TrainingAborted, some
from hookreg.core.incident import Incident
from hookreg.detect.summary.data import call_lines
from hookreg.detect.summary.models import untrained_lines
from hookreg.distributed.group import alone, is_distributed, own_rank
from hookreg.engine.engine import Engine
from hookreg.engine.state.optimization import HostsOptimization
from hookreg.explain.hosted import RecordedRerun
from hookreg.integrations.hosted_task import hosted_task
from hookreg.integrations.hosting import check_updates, report_untrained
from hookreg.integrations.hosts import WATCH
from hookreg.integrations.observer.models import Invocation, Model
from hookreg.integrations.observer.passes import PassObserver
from hookreg.integrations.observer.run import ObservedRun
from hookreg.integrations.observer.single_call import explain_calls, placeholder_optimizer
from hookreg.integrations.observer.top_level import calling_frame
from hookreg.integrations.watching import discovery
from hookreg.integrations.watching.folders import CommandFolder
from hookreg.integrations.watching.messages import say
from hookreg.integrations.watching.sharded import ShardedRun, has_shards
from hookreg.runs.folder import summary
from hookreg.runs.folder.outcome import IncidentLog
from hookreg.runs.folder.summary import Line

MAX_OPEN_RUNS = 8
MAX_RUNS = 100
NO_STEP = "no optimizer step was seen"
_BY_HAND = "the script's own code"
_FREE_SECONDS, _SHARE = 3.0, 0.1  # of the script's time, that opening and closing runs may take


class Runs:
    """Opens and closes the runs of a watched script, one for each optimizer."""

    def __init__(self, cfg: DictConfig, observer: PassObserver, folder: CommandFolder) -> None:
        self.open: list[ObservedRun] = []
        # With each run, the optimizer's first parameter when it was opened.
        self._by_optimizer = weakref.WeakKeyDictionary[Optimizer, tuple[Any, ObservedRun | None]]()
        self.folder, self.count = folder, 0
        self.steps = 0  # of the runs that are closed
        self.incidents: list[Incident] = []
        self._cfg, self._observer = cfg, observer
        self._began, self._seconds = time.perf_counter(), 0.0
        self._job: int | None = None
        self.freed: list[ObservedRun] = []  # whose optimizers are gone
        self._optimized = weakref.WeakSet[nn.Module]()  # the owners of any optimizer's parameters
        self._left_out: dict[ObservedRun, list[tuple[str, nn.Module]]] = {}
        self.unchecked: list[str] = []
        self.last_summary: list[Line] = []
        self.on_incident: Callable[[Incident], None] = lambda _: None

    def notice(self, text: str) -> None:
        if text not in self.unchecked:
            self.unchecked.append(text)
            say(text)

    def of(self, model: Model) -> list[ObservedRun]:
        return [run for run in self.open if model in run.prefixes and run.engine.is_open]

    def for_optimizer(self, optimizer: Optimizer) -> ObservedRun | None:
        """Return an optimizer's run, or None if it has none. Other parameters get a new run."""
        first = next(p for group in optimizer.param_groups for p in group["params"])
        known, run = self._by_optimizer.get(optimizer, (None, None))
        if known is not first:
            if run is not None:
                self.close(run)
            elif not any(x.passes for x in self._observer.models) and _are_all_zero(optimizer):
                return None  # such a step only makes the optimizer's state, for a checkpoint
            self._by_optimizer[optimizer] = first, None  # in case opening fails
            self._by_optimizer[optimizer] = first, self._open_for(optimizer)
            return self._by_optimizer[optimizer][1]
        return run

    def _open_for(self, optimizer: Optimizer) -> ObservedRun | None:
        """Open a run at an optimizer's first step. Return None if too many are being watched."""
        self.close_freed()
        if len(self.open) >= MAX_OPEN_RUNS or self.count >= MAX_RUNS:
            self.notice(
                f"only {MAX_OPEN_RUNS} optimizers at once are watched, and {MAX_RUNS} in all."
            )
            return None
        began = time.perf_counter()
        if self._seconds > _FREE_SECONDS + _SHARE * (began - self._began) and self.count > 2:
            self.notice("optimizers come and go so quickly that only some of them are watched.")
            return None
        models = discovery.models_of(optimizer, self._observer)
        for run in [x for x in self.open if x.is_by_hand and x.prefixes.keys() & models]:
            self.close(run)  # its forward pass has changed the weights, as max_norm does
        # A twin with the same state, so that the script can still free the optimizer and the model.
        twin = object.__new__(type(optimizer))
        twin.__dict__ = vars(optimizer)
        run = self._open(models, twin)
        # Not weakref.finalize, which would keep a run's error, and through it the optimizer.
        run.optimizer_ref = weakref.ref(optimizer, lambda _: self.freed.append(run))
        run.scaler = discovery.calling_scaler(calling_frame())
        names = some(dict.fromkeys(type(model.root).__name__ for model in models)) or "no module"
        count = sum(parameter.numel() for parameter in parameters_of(optimizer))
        ranks = f" on {run.task.dist.total(1)} ranks" * any(model.ddp() for model in models)
        say(
            f"watching {type(optimizer).__name__} train {count:,} parameter{'s' * (count != 1)} of "
            f"{names}{ranks}. Run folder: {run.task.checkpoint_folder}"
        )
        if models and not any(model.passes for model in models):
            self.notice(
                "no backward pass was seen through this model, as with a compiled function or "
                "autograd.grad. Its gradients are checked, and a fault is named by parameter."
            )
        self._note_parameters(run, optimizer)
        self._seconds += time.perf_counter() - began
        return run

    def without_optimizer(self, models: Sequence[Model]) -> ObservedRun:
        """Open a run for models that no optimizer has stepped yet, to record their incidents."""
        return self._open(models, None)

    def by_hand(self, model: Model) -> ObservedRun:
        """Open a run for a model that the script updates itself after each backward pass."""
        run = self.without_optimizer([model])
        run.is_by_hand, self._left_out[run] = True, []
        run.task.run_state.rerun.what_is_unchanged = (
            "The script makes its own updates, so it goes on."
        )
        run.task.run_state.can_stop = False
        progress = run.task.run_state.progress
        progress.iteration = progress.updates = model.backwards + self._observer.has_missed_a_call
        run.task.run_state.history.updates = run.task.run_state.history.batches = progress.updates
        model.passes.clear()
        self.notice(
            f"{type(model.root).__name__} is updated without a torch optimizer. Each backward pass "
            "counts as a step, and a NaN is reported, but cannot be stopped."
        )
        return run

    def _open(self, models: Sequence[Model], optimizer: Optimizer | None) -> ObservedRun:
        is_one_of_many = sum(model.is_alive for model in self._observer.models) > 1
        module, prefixes = discovery.as_one_module(models, labelled=is_one_of_many)
        cfg, rank = self._cfg.copy(), own_rank()
        folder = self.folder.next_run(rank)
        # Each job of a Hydra sweep gets a subfolder anyway, by its number.
        job = HydraConfig.get().job.num if in_sweep() else None
        is_first_of_job, self._job = job is not None and job != self._job, job
        cfg.CHECKPOINT.DIR = literal(self.folder.path if is_first_of_job and not rank else folder)
        ranks = alone()  # so no rank ever waits for another on hookreg's account
        if is_sharded := any(has_shards(model.root) for model in models):
            cfg.HOOKS.NAN.MAX_DUMPS = 0  # nor could a replay run the model
            self.notice(
                "a sharded model's layers and gradient norms are not looked at. A NaN is named by "
                "its input or its parameters. For more, use hookreg.attach."
            )
        shown = placeholder_optimizer(module) if optimizer is None or is_sharded else optimizer
        task, plan = hosted_task(WATCH, cfg, module, shown, ranks=ranks)
        optimization, rerun = task.run_state.optimization, task.run_state.rerun
        assert isinstance(rerun, RecordedRerun) and isinstance(optimization, HostsOptimization)
        optimization.shares_model = True
        if shown is not optimizer:
            optimization.stands_in_for = type(optimizer).__name__ if optimizer else _BY_HAND
        engine = Engine(task, plan, save_config, WATCH)
        engine.control.listeners.append(partial(self.note_incident, engine.control.incident_log))
        if is_sharded and optimizer is not None:
            run: ObservedRun = ShardedRun(engine, self._observer, prefixes, optimizer)
        else:
            run = ObservedRun(engine, self._observer, prefixes)
        rerun.explain_other_calls = partial(self._explain_other_calls, run)
        if task.dist.is_distributed and any(model.ddp() for model in models):
            rerun.other_source = (
                "This rank's own batch is sound, so look for another rank's incident."
            )
        self.open.append(run)
        self.count += 1
        return run

    def note_incident(self, log: IncidentLog, incident: Incident) -> None:
        """Count an incident of any run, unless it is silenced."""
        if not log.is_ignored(incident):
            self.incidents.append(incident)
            self.on_incident(incident)

    def summary(self) -> list[Line]:
        """Return the lines that the runs have written, with the notices, and save them all."""
        script = self._observer.script.record
        if not (written := script.summaries):
            return []
        notices = ({"topic": "Unchecked", "text": x.removesuffix(".")} for x in self.unchecked)
        # A script may call a model after its optimizer is gone.
        before = list(chain(*written.values()))
        known, called = ({x.get(key) for x in before} for key in ("model", "called"))
        later = [x for x in untrained_lines(script) if x["model"] not in known]
        later += [x for each in script.models if each.label in called for x in call_lines(each)]
        renewed = {x["called"] for x in later if "called" in x}
        kept = (x for x in before if x.get("called") not in renewed)
        lines = self.last_summary = summary.in_order(chain(kept, later, notices))
        if lines != summary.in_order(before):
            summary.write(next(iter(written)), lines)
        return lines

    def say_result(self) -> None:
        """Print the closing line. It admits to any part of the script that was unchecked."""
        found = len(self.incidents)
        text = f"{found} incident{'s' * (found > 1)}" if found else "no incident"
        if self.unchecked:
            text += " in what could be checked"
        if self.steps:
            page = f"For its page, run: hookreg report {shlex.quote(str(self.folder.path))}"
            who = "rank 0 has " * is_distributed()  # it knows nothing of the others
            say(f"{who}watched {self.steps:,} steps, with {text}. {page}")
        elif not self.count:
            say(f"{NO_STEP}, so nothing was checked.")

    def _explain_other_calls(self, run: ObservedRun) -> Incident | None:
        """Explain a NaN in a recent call that is not part of this run's step.

        Calls are tried in the order in which they ran, so that a model is not blamed for its input.
        """
        own = {id(call.random) for x in run.task.step_batches for call in x.calls or ()}
        recent: list[Invocation] = [
            invocation
            for model in self._observer.models
            for invocation in chain(*model.recent.values() if model.is_alive else ())
            if invocation.time > run.step_began or not run.task.iteration
            if id(invocation.call.random) not in own
        ]
        for invocation in sorted(recent, key=lambda x: x.time):
            model = invocation.model
            module, prefixes = discovery.as_one_module(
                [model], labelled=run.prefixes.get(model) != ""
            )
            name = ".".join(filter(None, [prefixes[model], invocation.name]))
            buffers = next((x.engine.buffers for x in self.of(model)), model.buffers)
            found = explain_calls(
                self._cfg, module, [replace(invocation.call, module=name)], buffers
            )
            if found is not None and found.module is not None:
                return found
        return None

    def _note_parameters(self, run: ObservedRun, optimizer: Optimizer) -> None:
        """Note the parameters that have gradients but are not in this optimizer.

        They are reported only when the run closes, since another optimizer may yet step them.
        """
        own, self._left_out[run] = parameters_of(optimizer), []
        for path, module in chain(
            *(x.root.named_modules(prefix=n) for x, n in run.prefixes.items())
        ):
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter in own:
                    self._optimized.add(module)
                elif parameter.is_leaf and parameter.grad is not None:
                    self._left_out[run].append((name, module))

    def close_freed(self, in_use: Model | None = None) -> None:
        """Close the runs whose optimizer was freed, except any whose model is `in_use`."""
        if freed := [run for run in self.freed if in_use not in run.prefixes]:
            began = time.perf_counter()
            while freed:
                self.freed.remove(freed[-1])
                self.close(freed.pop())
            gc.collect()  # an engine's parts refer to each other, and to the model
            self._seconds += time.perf_counter() - began

    def close(self, run: ObservedRun, end: Callable[[], None] | None = None) -> None:
        """Close a run. For a run that fails, `end` is the function that ends it."""
        if run not in self.open:
            return
        self.open.remove(run)
        left_out = self._left_out.pop(run, None)
        self.steps += run.task.iteration if left_out is not None else 0
        if end is not None:
            end()
        elif run.engine.is_open:
            with suppress(TrainingAborted):  # there is nothing left to stop
                run.take_last_passes()
        for model in run.prefixes:
            if model.passes and model.passes[-1].is_used and not self.of(model):
                model.passes.clear()  # their graphs hold its parameters
        if not run.engine.is_open:
            return
        with run.running():
            if left_out is None and not (self.steps or self._left_out):
                is_idle = any(x.idle_steps for x in run.task.run_state.script.optimizers)
                report_untrained(run.task, "no step had a gradient" if is_idle else NO_STEP)
            names = [name for name, module in left_out or () if module not in self._optimized]
            is_replica = isinstance(run, ShardedRun) or any(x.ddp() for x in run.prefixes)
            if names and not (is_replica and own_rank()):
                message = (
                    f"these parameters get gradients, and no optimizer has stepped them: "
                    f"{some(names)}.\nBuild the optimizer after the model is complete, or freeze "
                    "them with requires_grad_(False)."
                )
                if isinstance(run, ShardedRun):
                    message += (
                        " Under FSDP, build it before any forward pass, which leaves the root's "
                        "parameters unsharded."
                    )
                run.task.report(Incident("unoptimized_parameters", message, parameters=names))
            check_updates(run.task)
            run.engine.end_phase(can_save=False)
            run.engine.finish()


def _are_all_zero(optimizer: Optimizer) -> bool:
    gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
    return not any(dense_values(local(gradient)).any() for gradient in gradients)

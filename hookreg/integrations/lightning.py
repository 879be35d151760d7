"""hookreg's guards inside Lightning's `Trainer.fit`.

A callback sees the batches. For the length of the fit it lends the trainer a precision plugin,
through which the backward pass and the optimizer's step are hookreg's.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from hookreg._internal.batch_parts import target_of
from hookreg._internal.log import log
from hookreg._internal.losses import checked_weight
from hookreg._internal.private_names import missing_name
from hookreg._internal.trees import own_copy, tensors_in
from hookreg.config.config_file import save_config
from hookreg.core.errors import ConfigError
from hookreg.core.hook import Hook
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.data.batch_size import loader_sizes
from hookreg.engine.engine import Engine
from hookreg.explain.hosted import LightningTask
from hookreg.integrations.hosted_task import as_config, hosted_task, leave_checkpoints_to_host
from hookreg.integrations.hosting import check_updates, report_untrained
from hookreg.integrations.hosts import LIGHTNING
from hookreg.integrations.hub import leave_out_of_uploads
from hookreg.integrations.lightning_metrics import MetricsSnapshot
from hookreg.integrations.lightning_packages import INSTALLED, Callback
from hookreg.integrations.lightning_precision import GuardedPrecision
from hookreg.integrations.observer.listener import Listener
from hookreg.integrations.observer.models import Invocation
from hookreg.integrations.observer.observer import Observer
from hookreg.integrations.observer.recorder import Recorder
from hookreg.integrations.observer.validation import ValidationWatch
from hookreg.integrations.rank_states import RankStates

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["Guards"]

_PRECISIONS = ("Precision", "MixedPrecision", "DoublePrecision", "HalfPrecision")
_MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


class Guards(Callback):
    """A Lightning callback that adds hookreg's guards to `Trainer.fit`.

    Use it as `Trainer(callbacks=[Guards(["HOOKS.NAN.ACTION=skip"])])`.

    `weight` tells how many things a batch's loss is the mean of; by default, what torch's loss
    divides by, or else its samples.
    """

    def __init__(
        self,
        overrides: Sequence[str] | DictConfig = (),
        *,
        hooks: Iterable[Hook] = (),
        weight: Callable[[Any], float] | None = None,
    ) -> None:
        self.task: Task | None = None
        self._cfg = as_config(overrides)
        self._hooks = list(hooks)
        self._weight = weight
        self._state: Mapping[str, Any] | None = None
        self._plugin: GuardedPrecision | None = None
        self._loader_size = loader_sizes(None)
        self._has_trained = False
        self._fit = _Fit(self._cfg.HOOKS.EVIDENCE_MB)
        self._ranks: RankStates | None = None
        self._metrics: MetricsSnapshot | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _check_trainer(trainer, pl_module)
            self._has_trained, self._ranks = False, None
            # Already now, because Lightning opens its loader before training starts.
            self._fit.observer.stop()
            self._fit = _Fit(self._cfg.HOOKS.EVIDENCE_MB)
            self._fit.observer.start(hears_calls=False)
            if not trainer.global_step:  # a new trainer, which has yet to load any checkpoint
                self._state = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise ConfigError("Guards needs one optimizer. For more, use hookreg.attach for each.")
        # Lightning's own count goes on when fit is called again, and starts anew for a new trainer.
        state = self._state if trainer.global_step else None
        model = trainer.strategy.model or pl_module
        task, plan = hosted_task(
            LIGHTNING,
            self._config_for(trainer),
            model,
            trainer.optimizers[0],
            hooks=self._hooks,
        )
        if task.max_iteration is None and trainer.num_training_batches != float("inf"):
            steps = trainer.estimated_stepping_batches
            task.run_state.progress.max_iteration = int(steps) if 0 < steps < float("inf") else None
        assert isinstance(task, LightningTask)
        self.task, task.weight_function, self._has_trained = task, self._weight, True
        skips = self._cfg.HOOKS.NAN.ACTION == "skip"
        self._metrics = MetricsSnapshot(trainer) if skips else None
        engine = Engine(task, plan, save_config, LIGHTNING)
        with engine.running():
            engine.checkpointer.load_from_host(state)
            engine.start()
            self._ranks = RankStates(engine)
        leave_out_of_uploads(task.checkpoint_folder.parent)
        recorder = self._fit.follow(engine)
        self._loader_size = loader_sizes(trainer.train_dataloader)
        self._plugin = GuardedPrecision(
            trainer.precision_plugin, engine, recorder, self._weight is None
        )
        trainer.strategy.precision_plugin = self._plugin

    def _config_for(self, trainer: Trainer) -> DictConfig:
        cfg = self._cfg.copy()
        OmegaConf.set_struct(cfg, False)
        if cfg.OPTIMIZER.accumulate_steps not in (1, trainer.accumulate_grad_batches):
            raise ConfigError("Under Lightning, set the Trainer's accumulate_grad_batches instead.")
        if mixed := _MIXED.get(str(trainer.precision)):
            if cfg.AMP.dtype not in ("fp32", mixed):
                raise ConfigError(f"AMP.dtype is {cfg.AMP.dtype}, and the Trainer's is {mixed}.")
            cfg.AMP.dtype = mixed
        leave_checkpoints_to_host(cfg)
        return cfg

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self._plugin is not None
        engine = self._plugin.engine
        if batch_idx == 0 and engine.task.batches:  # it was saved just before an epoch's end
            self.on_train_epoch_end(trainer, pl_module)
        if not engine.task.in_phase:  # here, because a resume in mid-epoch skips the epoch's start
            with engine.running():
                engine.begin_phase()
            self._loader_size = loader_sizes(trainer.train_dataloader)
        self._clean_metrics()
        if self._metrics is not None and not engine.state.step.is_open:
            self._plugin.has_skipped = False
            self._metrics.take()
        takes = INSTALLED[0].utilities.signature_utils.is_param_in_hook_signature
        takes_index = takes(pl_module.training_step, "batch_idx", min_args=2)
        self._plugin.batch = seen = BatchRecord(
            {"arguments": (own_copy(batch), batch_idx)[: 1 + takes_index]}
        )
        seen.inputs, seen.epoch = seen.sample["arguments"][0], engine.task.epoch
        match = self._fit.observer.loaders.match(tensors_in(batch))
        self._plugin.recorder.add_source(seen, match, is_training=True)
        seen.target = target_of(batch)
        loaded = (match and match.loaded.count) or self._loader_size(batch_idx)
        engine.state.sizer.measure(seen, batch, loaded)
        seen.weight = checked_weight(
            (seen.size or 1) if self._weight is None else self._weight(batch)
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        assert self._plugin is not None
        self._plugin.end_batch()
        self._plugin.engine.task.sections.enter("data")  # also if training_step returned None
        self._plugin.release_schedulers()
        self._clean_metrics()
        trainer.should_stop |= self._plugin.engine.control.stop_reason is not None

    def _clean_metrics(self) -> None:
        """Undo a skipped step's NaNs. The module's `on_train_batch_end` can still log more."""
        if self._metrics is not None and self._plugin is not None and self._plugin.has_skipped:
            self._metrics.restore_nonfinite()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clean_metrics()
        if self._plugin is not None and (engine := self._plugin.engine).task.in_phase:
            with engine.running():
                engine.end_phase()
                engine.safe_point()
            trainer.should_stop |= engine.control.stop_reason is not None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._plugin is not None and self._cfg.HOOKS.CHECK_NAN:
            self._fit.validation = ValidationWatch(
                self._plugin.engine, self._cfg, trainer.callback_metrics
            )

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._plugin is not None:
            self._fit.observer.calls.start()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._fit.observer.calls.stop()
        self._fit.observer.end_batch()
        if self._fit.validation is not None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            self._fit.validation.end_batch(batch_idx, dataloader_idx, loss)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validation, self._fit.validation = self._fit.validation, None
        if validation is not None and self._plugin is not None:
            with self._plugin.engine.running():
                validation.end(trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._plugin is not None:
            engine = self._plugin.engine
            with engine.running():
                if not engine.task.iteration:
                    report_untrained(engine.task, "training_step never returned a loss")
                check_updates(engine.task)
                engine.finish()
            self._state, self._ranks = engine.state_dict(all_ranks=True), None
            self._hand_back(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.observer.stop()
        if not (self._has_trained or trainer.global_step):
            log.warning("Nothing was trained under hookreg's guards: fit had no batch to run.")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._fit.observer.stop()
        self._fit.validation = None
        if self._plugin is not None:
            engine = self._plugin.engine
            is_in_step = engine.task.sections.current == "forward"
            engine.fail(exception, batch=self._plugin.batch if is_in_step else None)
            self._hand_back(trainer)
            # Lightning runs its checkpoint callbacks after this one, and they may save now.
            self._state = None
            try:
                self._state = engine.state_dict()
            except Exception as failure:  # it must not take the place of the user's error
                log.warning("The hooks' state cannot be saved: %.300r", failure)

    def _hand_back(self, trainer: Trainer) -> None:
        assert self._plugin is not None
        self._plugin.release_schedulers()
        trainer.strategy.precision_plugin, self._plugin = self._plugin.replaced, None

    def state_dict(self) -> dict[str, Any]:
        if self._plugin is None:
            return dict(self._state or {})
        return self._plugin.engine.state_dict()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add the other ranks' hook state to what `state_dict` has put in the checkpoint."""
        states = checkpoint.get("callbacks", {})
        if self._ranks is not None and (state := states.get(self.state_key)):
            states[self.state_key] = self._ranks.complete(state, is_writer=trainer.is_global_zero)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict


class _Fit(Listener):
    """Observes one call of `fit`. It records the module's calls only in validation."""

    def __init__(self, evidence_mb: float) -> None:
        self.observer = Observer(self, evidence_mb)
        self.validation: ValidationWatch | None = None
        self._run: tuple[Engine, Recorder] | None = None

    def follow(self, engine: Engine) -> Recorder:
        """Observe the engine's model from now on, and return the recorder for that engine."""
        model = self.observer.add_model(engine.task.base_model, "")
        self._run = engine, Recorder(engine.task, self.observer, {model: ""})
        return self._run[1]

    def after_call(self, invocation: Invocation, output: Any) -> None:
        if self.validation is not None:
            self.validation.after_call(invocation.call, output)

    def on_evaluation(self, invocation: Invocation) -> None:
        if self._run is not None:
            engine, recorder = self._run
            with self.observer.paused(), engine.running():
                engine.see_evaluation(recorder.batch_of([invocation], None, is_training=False))

    def on_scheduler(self, scheduler: Any) -> None:
        if self._run is not None:
            self._run[1].note_scheduler(scheduler)

    def __reduce__(self) -> tuple[type[_Fit], tuple[float]]:
        """Pickle only the evidence budget, as when Lightning sends callbacks to a new process."""
        return _Fit, (self.observer.evidence.limit / 2**20,)


def _check_trainer(trainer: Trainer, module: LightningModule) -> None:
    package = next(x for x in INSTALLED if isinstance(trainer, x.Trainer))
    strategies, precisions = package.strategies, [getattr(package.plugins, x) for x in _PRECISIONS]
    is_plain = isinstance(trainer.strategy, strategies.SingleDeviceStrategy)
    obstacles = {
        "manual optimization. Use hookreg.attach instead": not module.automatic_optimization,
        f"{type(trainer.strategy).__name__}. Use one device or DDP": not (
            is_plain or type(trainer.strategy) is strategies.DDPStrategy
        ),
        f"the plugin {type(trainer.precision_plugin).__name__}, whose work it would take over": (
            type(trainer.precision_plugin) not in precisions
        ),
        "a module that overrides backward, which it would not call": (
            type(module).backward is not package.LightningModule.backward
        ),
        "a training_step that takes dataloader_iter, whose batches it cannot see": (
            "dataloader_iter" in inspect.signature(module.training_step).parameters
        ),
        "a second Guards": sum(isinstance(c, Guards) for c in vars(trainer)["callbacks"]) > 1,
    }
    for obstacle in (obstacle for obstacle, is_there in obstacles.items() if is_there):
        raise ConfigError(f"Guards cannot work with {obstacle}.")
    if not hasattr(GuardedPrecision, "_after_closure"):
        raise missing_name("lightning.pytorch.plugins.Precision._after_closure")

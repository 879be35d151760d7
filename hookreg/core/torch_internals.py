"""Every name of torch's that is private or depends on its version.

A lint rule keeps them here, and tests/core/test_torch_internals.py says which a new torch broke.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as _DispatchMode
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only


class TorchDispatchMode(_DispatchMode):
    supports_higher_order_operators = True  # each is then seen as one operation


def operator_name(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator).__name__)


# Tensors.

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
has_storage = torch._C._has_storage
is_functional_tensor = torch._is_functional_tensor


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def uncoalesced_values(sparse: Tensor) -> Tensor:
    return sparse._values()


def version(tensor: Tensor) -> int:
    """How often it has been written in place."""
    return tensor._version


def mutates_arguments(operator: Any) -> bool:
    """A higher-order operator, such as flex_attention, has no schema."""
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


# Modules.

COMPILED_CHILD = "_orig_mod"  # where torch.compile's wrapper keeps the module
MODULE_CALL = nn.Module._call_impl.__code__
NormBase = nn.modules.batchnorm._NormBase
local_batch_norm = nn.modules.batchnorm._BatchNorm.forward


def buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, so a write rebinds the buffer. It includes those that are None."""
    return module._buffers


def parameter_dict(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own, in the order of `parameters()`."""
    return module._parameters


def pruned_names(module: nn.Module) -> list[str]:
    """Of the module's own tensors that torch.nn.utils.prune has masked."""
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]


def forward_hook_dicts(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def state_dict_metadata(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each module's version, by its name."""
    return getattr(state, "_metadata", {})


def set_state_dict_metadata(state: Any, metadata: Mapping[str, Any]) -> None:
    state._metadata = metadata


# Optimizers.

fused_sgd_ = torch._fused_sgd_


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    return [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_pre_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    ]


# Autograd, which numbers its nodes as the forward pass makes them.

running_node = torch._C._current_autograd_node


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_shape(node: Any) -> list[int]:
    """Of the first result of the operation that made the node."""
    return list(node._input_metadata[0].shape)


def node_saved(node: Any, name: str) -> Any:
    """An argument kept for the backward pass. None if a hook has packed it, as checkpoints do."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    return getattr(node, f"_saved_{name}", None)


def newest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def call_after_backward(callback: Callable[[], None]) -> None:
    """For use inside a backward pass. Callbacks run at its end, in the order of these calls."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def recompile_reasons() -> Mapping[Any, Sequence[Any]]:
    """The guard that failed at each of torch.compile's recompilations, by the function's code."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})


# torch.distributed, which some builds lack.

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import DistError as DistError
    from torch.distributed import GradBucket as GradBucket
else:
    DistError, GradBucket = type("DistError", (RuntimeError,), {}), object


def abort_process_groups() -> None:
    """Without waiting for their collectives. An older torch cannot."""
    if abort := getattr(dist.distributed_c10d, "_abort_process_group", None):
        abort()


def default_store() -> Any:
    """On a connection of its own where torch can, because a thread holds one while it waits."""
    store = dist.distributed_c10d._get_default_store()
    try:
        return store.clone()
    except (AttributeError, RuntimeError):
        return store


def collectives_begun() -> int:
    """On the default group. 0 if its backend does not count them, or is not yet chosen."""
    group: Any = dist.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def forward_signals(launch_config: Any, wanted: Collection[signal.Signals]) -> list[signal.Signals]:
    """Returns those that the elastic launcher will pass on. An older one has no choice of them."""
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"]
    if hasattr(launch_config, "signals_to_handle"):
        names = [*(number.name for number in wanted), "SIGQUIT"]
        launch_config.signals_to_handle = ",".join(names)
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def broadcast_coalesced(tensors: list[Tensor], source: int, group: Any) -> None:
    dist._broadcast_coalesced(group, tensors, 256 << 20, source)


class Reducer:
    """A DDP wrapper's gradient reducer, to be driven without the wrapper's forward pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._reducer: Any = ddp.reducer

    def parameters(self) -> list[nn.Parameter]:
        """Those that required gradients when the model was wrapped."""
        buckets = self._reducer._get_zeros_like_grad_buckets()
        reduced = {parameter for bucket in buckets for parameter in bucket.parameters()}
        return [parameter for parameter in self._ddp.parameters() if parameter in reduced]

    def ignored_parameters(self) -> list[nn.Parameter]:
        named = self._ddp.module.named_parameters()
        return [parameter for name, parameter in named if name in self._ddp.parameters_to_ignore]

    def broadcast_buffers_in_forward(self, enabled: bool) -> None:
        self._ddp.require_forward_param_sync = enabled

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """The next backward pass, from `outputs`, reduces the gradients."""
        self._reducer.prepare_for_forward()
        self._reducer.prepare_for_backward(list(outputs))

    @property
    def awaits_static_graph(self) -> bool:
        """Whether the next backward pass is the one from which it learns its static graph."""
        return self._ddp.static_graph and not self._ddp._static_graph_delay_allreduce_enqueued

    def finish_static_graph(self) -> None:
        self._ddp._static_graph_delay_allreduce_enqueued = True
        self._reducer._delay_all_reduce()

    def rebuild_buckets(self) -> None:
        """A collective, once after the first reduction. At any other time it does nothing."""
        self._reducer._rebuild_buckets()

    def remove_autograd_hooks(self) -> None:
        self._ddp._remove_autograd_hooks()


def last_in_sequence(scheduler: torch.optim.lr_scheduler.SequentialLR) -> tuple[int, Any]:
    """The step at which its last scheduler takes over, and that one."""
    return max(scheduler._milestones, default=0), scheduler._schedulers[-1]

"""Every name of torch's that is private or depends on its version.

A lint rule keeps them here, and test_torch_internals.py says which of them a new torch broke.
Importing this module needs none of them: a missing one raises where it is used.
"""

from __future__ import annotations

import inspect
import json
import re
import signal
import sys
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from threading import get_ident
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod

from hookreg._internal.private_names import Missing, missing_name, private

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as _DispatchMode
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
else:
    _DispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")
    tree_map = private("torch.utils._pytree.tree_map")
    tree_map_only = private("torch.utils._pytree.tree_map_only")


class TorchDispatchMode(_DispatchMode):
    """torch's dispatch mode, extended to accept higher-order operators."""

    supports_higher_order_operators = True  # each is then seen as one operation


def operator_name(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator).__name__)


# Tensors.

foreach_copy_ = private("torch._foreach_copy_")
foreach_lerp_ = private("torch._foreach_lerp_")
foreach_mul_ = private("torch._foreach_mul_")
foreach_norm: Callable[..., tuple[Tensor, ...]] = private("torch._foreach_norm")
has_storage: Callable[[Tensor], bool] = private("torch._C._has_storage")
is_functional_tensor: Callable[[Tensor], bool] = private("torch._is_functional_tensor")


def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether a tensor is autograd's stand-in for zeros, which has no storage."""
    return tensor._is_zerotensor()


def uncoalesced_values(sparse: Tensor) -> Tensor:
    return sparse._values()


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which counts its in-place writes."""
    return tensor._version


def mutates_arguments(operator: Any) -> bool:
    """Return whether an operator's schema says that it writes to an argument.

    A higher-order operator, such as flex_attention, has no schema, and gives False.
    """
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


# Modules.

COMPILED_CHILD = "_orig_mod"  # where torch.compile's wrapper keeps the module
MODULE_CALL = getattr(nn.Module, "_call_impl", nn.Module.__call__).__code__
if TYPE_CHECKING:
    NormBase = nn.modules.batchnorm._NormBase
else:
    NormBase = next(x for x in nn.BatchNorm1d.__mro__ if issubclass(nn.InstanceNorm1d, x))
local_batch_norm = nn.BatchNorm1d.forward


def child_dict(module: nn.Module) -> Mapping[str, nn.Module | None]:
    children = module._modules
    return children if isinstance(children, dict) else dict(module.named_children())  # scripted


def buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's live `_buffers`, None entries included. Assigning rebinds a buffer."""
    buffers: Any = module._buffers
    return buffers if isinstance(buffers, dict) else _ScriptedBuffers(buffers)  # type: ignore[return-value]


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """Return the names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


class _ScriptedBuffers(UserDict[str, Tensor | None]):
    """A dict interface to a scripted module's `_buffers`, which lacks `get`."""

    def __init__(self, buffers: Any) -> None:
        self.data = buffers

    def __iter__(self) -> Iterator[str]:
        return iter(self.data.keys())


def parameter_dict(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's live `_parameters`, which is in the order of `parameters()`."""
    return module._parameters


def pruned_names(module: nn.Module) -> list[str]:
    """Return the names of the module's own tensors that torch.nn.utils.prune has masked."""
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]


def call_keywords(frame: FrameType) -> dict[str, Any]:
    """Return a module call's keyword arguments, from the frame that runs the module's hooks.

    torch does not pass them to a global forward pre-hook.
    """
    keywords: dict[str, Any] = frame.f_locals["kwargs"]
    return keywords


def state_dict_metadata(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict's `_metadata`, which has each module's version by module name."""
    return getattr(state, "_metadata", {})


def set_state_dict_metadata(state: Any, metadata: Mapping[str, Any]) -> None:
    state._metadata = metadata


# What torch.compile asks before it warns of global hooks, and what torch.jit calls on a module.
ASKS_FOR_GLOBAL_HOOKS = "_has_any_global_hook"
script_compiler = private("torch.jit._recursive")


# clip_grad_norm_ calls this function of its module, by whatever name a script has imported it.
CLIPS_BY_NORM = "_clip_grads_with_norm_"


# Data loaders.

LoaderIterator = private("torch.utils.data.dataloader._BaseDataLoaderIter")
NEXT_INDICES = "_next_index"  # its method that draws each batch's indices, in the batches' order


# Function modes, of which each thread has a stack.

_count_modes: Callable[[], int] = private("torch._C._len_torch_function_stack")
_push_mode = private("torch._C._push_on_torch_function_stack")
_pop_mode = private("torch._C._pop_torch_function_stack")
no_torch_function = private("torch._C.DisableTorchFunction")


def push_function_mode(mode: object) -> bool:
    """Push a TorchFunctionMode on this thread's stack, and return whether it was pushed.

    It is not pushed above a mode of another kind, whose `with` block would pop the wrong one.
    """
    if not _count_modes():
        _push_mode(mode)
        return True
    modes = [_pop_mode() for _ in range(_count_modes())]
    for other in reversed(modes):
        _push_mode(other)
    # `torch.device`'s mode keeps itself at the bottom.
    kinds = {type(mode).__name__, "DeviceContext"}
    if is_free := all(type(other).__name__ in kinds for other in modes):
        _push_mode(mode)
    return is_free


def remove_function_mode(mode: object) -> bool:
    """Take a mode off the stack, wherever it lies, and return whether it was there."""
    if not _count_modes():
        return False
    if (top := _pop_mode()) is mode:
        return True
    was_there = remove_function_mode(mode)
    _push_mode(top)
    return was_there


# Autograd, which numbers its nodes as the forward pass makes them.

_set_grad_enabled = private("torch._C._set_grad_enabled")
running_node = private("torch._C._current_autograd_node")
_sequence_nr: Callable[[], int] = private("torch._C._autograd._get_sequence_nr")
_graph_task_id: Callable[[], int] = private("torch._C._current_graph_task_id")
_autograd_engine = private("torch.autograd.Variable._execution_engine")
_functorch_is_active = private("torch._C._are_functorch_transforms_active")
_tracing_state = private("torch._C._get_tracing_state")
# Under `hookreg watch`, a script may import hookreg while `backward` is wrapped.
BACKWARD, _GRAD = inspect.unwrap(torch.autograd.backward).__code__, torch.autograd.grad.__code__


def swap_grad_mode(enabled: bool) -> bool:
    """Set the grad mode and return the old one. torch's context managers take ten times as long."""
    before = torch.is_grad_enabled()
    _set_grad_enabled(enabled)
    return before


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_shape(node: Any) -> list[int]:
    """Return the shape of the first output of the operation that made the autograd node."""
    return list(node._input_metadata[0].shape)


def node_saved(node: Any, name: str) -> Any:
    """Return an argument that an autograd node has saved for the backward pass.

    The result is None if a saved-tensor hook has packed it, as activation checkpointing does, or if
    a backward pass has freed it.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    parts = () if raw is None else raw if isinstance(raw, tuple) else (raw,)
    if any(getattr(x, "unpack_hook", True) is not None for x in parts):
        return None
    try:
        return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)
    except RuntimeError:
        return None


@cache
def saved_names(kind: type) -> list[str]:
    """Return the names, for `node_saved`, of the tensors that a class of autograd node saves."""
    return [x.removeprefix("_raw_saved_") for x in dir(kind) if x.startswith("_raw_saved_")]


def has_freed_tensors(node: Any) -> bool:
    """Return whether a backward pass has freed what an autograd node had saved."""
    for name in saved_names(node.__class__):
        try:
            if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", True) is None:
                getattr(node, f"_saved_{name}", None)
        except RuntimeError:
            return True
    return False


def newest_node_number() -> int:
    return _sequence_nr() - 1


def call_after_backward(callback: Callable[[], None]) -> None:
    """Queue a callback for the end of the running backward pass. Callbacks run in queue order."""
    _autograd_engine.queue_callback(callback)


def backward_pass_id() -> int | None:
    """Return the id of the backward pass that this thread is running, or None."""
    number = _graph_task_id()
    return None if number == -1 else number


def backward_roots(thread: int) -> Sequence[Tensor] | None:
    """Return the tensors that the thread has called `backward` on.

    The result is None if the thread is inside `autograd.grad`, or in no backward pass.
    """
    # On a device, hooks run in autograd's own thread.
    frame: Any = sys._getframe() if thread == get_ident() else sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not _GRAD:
        if frame.f_code is BACKWARD:
            return tuple(x for x in frame.f_locals["tensors"] if isinstance(x, Tensor))
        frame = frame.f_back
    return None


_dispatch_mode = private("torch._C._get_dispatch_mode")
_PROXY_MODE = private("torch._C._TorchDispatchModeKey.PROXY")


def is_transforming() -> bool:
    """Return whether a torch.func transform, a JIT or FX trace or a CUDA graph capture is on."""
    return (
        _functorch_is_active()
        or _tracing_state() is not None
        or _dispatch_mode(_PROXY_MODE) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


COMPILER_FILE = "_dynamo/eval_frame.py"  # each call of a compiled function passes through it


def may_enter_compiler(frame: FrameType) -> bool:
    """Return whether a new frame of COMPILER_FILE may turn compiling on, and not only off."""
    is_nested = frame.f_back is not None and frame.f_back.f_code.co_filename.endswith(COMPILER_FILE)
    is_disabling = frame.f_code.co_qualname.startswith(("DisableContext", "innermost_fn"))
    # A function that was kept from the compiler may itself be a compiled one.
    return not is_disabling and (not is_nested or "<locals>" in frame.f_code.co_qualname)


_frame_callback = private("torch._C._dynamo.eval_frame.get_eval_frame_callback")
# It returns a true value between the graph breaks of a compiled function. Being no Python function,
# it is not compiled itself.
inside_compiled: Callable[[], object] = (
    tuple if isinstance(_frame_callback, Missing) else _frame_callback
)


def never_compile_alone(code: CodeType) -> bool:
    """Keep torch.compile from compiling `code` alone. Return False if Dynamo is not imported."""
    if skip := getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None):
        skip(code)
    return skip is not None


def recompile_reasons() -> Mapping[Any, Sequence[Any]]:
    """Return the guard that failed at each torch.compile recompilation, by the function's code."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})


# torch.distributed, which some builds lack.

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import DistError as DistError
    from torch.distributed import GradBucket as GradBucket
else:
    DistError, GradBucket = type("DistError", (RuntimeError,), {}), object
_broadcast_coalesced = private("torch.distributed._broadcast_coalesced")


def abort_process_groups() -> None:
    """Abort all process groups without waiting for collectives. On an older torch, do nothing."""
    if abort := getattr(dist.distributed_c10d, "_abort_process_group", None):
        abort()


def default_store() -> Any:
    """Return the default process group's store, on a new connection if torch can clone it.

    A thread that waits on a store blocks that store's connection.
    """
    store: Any = private("torch.distributed.distributed_c10d._get_default_store")()
    try:
        return store.clone()
    except (AttributeError, RuntimeError):
        return store


# The methods of a process group that begin a collective, by the name that users know.
COLLECTIVE_METHODS = {
    "all_gather": ("allgather", "_allgather_base", "all_gather_single"),
    "all_reduce": ("allreduce",),
    "all_to_all": ("alltoall_base", "all_to_all_single"),
    "barrier": ("barrier",),
    "broadcast": ("broadcast",),
    "gather": ("gather",),
    "reduce": ("reduce",),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
}


def collectives_begun(group: Any = None) -> int:
    """Return how many collectives this rank has started on a process group, or the default one.

    The result is 0 if the backend does not count them, or is not yet chosen.
    """
    group = dist.group.WORLD if group is None else group
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def recorded_collectives(*, only_active: bool) -> list[dict[str, Any]]:
    """Return the entries of torch's flight recorder, oldest first, if this torch has one."""
    module = private("torch._C._distributed_c10d")
    dumps = (
        getattr(module, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    )
    traces = [json.loads(dump(True, only_active)) for dump in dumps if dump is not None]
    entries = (entry for trace in traces for entry in trace.get("entries", ()))
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def has_lost_a_rank(error: BaseException) -> bool:
    """Return whether an error is gloo's for a rank that has gone, or has not come in time."""
    pattern = r"gloo.*(by peer|Timed out waiting)|Application timeout caused pair closure"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error), re.DOTALL))


def has_comm_hook(ddp: Any) -> bool:
    """Return whether a script has given a DDP wrapper a communication hook in Python."""
    return bool(getattr(ddp, "_comm_hooks", None))


def has_joined(ddp: Any) -> bool:
    """Return whether a DDP wrapper has been put under `join`, for uneven inputs."""
    return bool(getattr(getattr(ddp, "_join_config", None), "enable", False))


def reduced_parameters(ddp: Any) -> set[int]:
    """Return the ids of the parameters that a DDP wrapper's model had when it was wrapped."""
    return set(map(id, getattr(ddp, "_module_parameters", None) or ddp.module.parameters()))


def forward_signals(launch_config: Any, wanted: Collection[signal.Signals]) -> list[signal.Signals]:
    """Ask the elastic launcher to pass `wanted` on to the ranks, and return the signals it will.

    An older launcher has a fixed set of signals.
    """
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"]
    if hasattr(launch_config, "signals_to_handle"):
        names = [*(number.name for number in wanted), "SIGQUIT"]
        launch_config.signals_to_handle = ",".join(names)
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def broadcast_coalesced(tensors: list[Tensor], source: int, group: Any) -> None:
    _broadcast_coalesced(group, tensors, 256 << 20, source)


class Reducer:
    """A DDP wrapper's gradient reducer, to be driven without the wrapper's forward pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._reducer: Any = ddp.reducer

    def parameters(self) -> list[nn.Parameter]:
        """Return the reduced parameters: those that required gradients when DDP was built."""
        buckets = self._reducer._get_zeros_like_grad_buckets()
        reduced = {parameter for bucket in buckets for parameter in bucket.parameters()}
        return [parameter for parameter in self._ddp.parameters() if parameter in reduced]

    def ignored_parameters(self) -> list[nn.Parameter]:
        named = self._ddp.module.named_parameters()
        return [parameter for name, parameter in named if name in self._ddp.parameters_to_ignore]

    def broadcast_buffers_in_forward(self, enabled: bool) -> None:
        self._ddp.require_forward_param_sync = enabled

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Make the next backward pass, from `outputs`, all-reduce the gradients."""
        self._reducer.prepare_for_forward()
        self._reducer.prepare_for_backward(list(outputs))

    @property
    def awaits_static_graph(self) -> bool:
        """Whether DDP will record its static graph in the next backward pass."""
        return self._ddp.static_graph and not self._ddp._static_graph_delay_allreduce_enqueued

    def finish_static_graph(self) -> None:
        self._ddp._static_graph_delay_allreduce_enqueued = True
        self._reducer._delay_all_reduce()

    def rebuild_buckets(self) -> None:
        """Rebuild DDP's buckets: a collective once after the first reduction, otherwise a no-op."""
        self._reducer._rebuild_buckets()

    def remove_autograd_hooks(self) -> None:
        self._ddp._remove_autograd_hooks()


def last_in_sequence(scheduler: torch.optim.lr_scheduler.SequentialLR) -> tuple[int, Any]:
    """Return the step at which a SequentialLR's last scheduler takes over, and that scheduler."""
    return max(scheduler._milestones, default=0), scheduler._schedulers[-1]


# FSDP2.

disable_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes")


def local_shard(tensor: Any) -> Tensor:
    """Return a DTensor's local tensor, detached.

    `to_local` goes through autograd, which costs more than computing a small tensor's norm.
    """
    own: Tensor = tensor._local_tensor
    return own.detach() if own.requires_grad else own


def shard_with(like: Any, rows: Tensor) -> Tensor:
    """Return a DTensor laid out as `like`, whose local shard is `rows`.

    `DTensor.from_local` would move `rows` to the mesh's device.
    """
    meta = like._spec.tensor_meta._replace(dtype=rows.dtype)
    spec = type(like._spec)(like.device_mesh, like.placements, tensor_meta=meta)
    shard: Tensor = type(like)(rows, spec, requires_grad=False)
    return shard


def all_gather_flat(output: Tensor, own: Tensor, group: Any) -> None:
    function: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    function(output, own, group=group)


def reduce_scatter_flat(output: Tensor, own: Tensor, group: Any) -> None:
    function: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    function(output, own, group=group)


class FsdpUnit:
    """The parameters that FSDP gathers, and whose gradients it scatters, in one collective."""

    def __init__(self, name: str, group: Any) -> None:
        self.name, self._group = name, group

    @classmethod
    def all_of(cls, model: nn.Module) -> list[FsdpUnit]:
        found: dict[Any, str] = {}
        for name, module in model.named_modules():
            if hasattr(module, "_get_fsdp_state"):
                state: Any = module._get_fsdp_state()
                groups = getattr(state, "_fsdp_param_groups", None)
                for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                    found.setdefault(group, name)
            elif any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
                raise missing_name("torch.distributed.fsdp.FSDPModule._get_fsdp_state")
        return [cls(name, group) for group, name in found.items()]

    def parameters(self) -> list[tuple[nn.Parameter, nn.Parameter | None]]:
        """Return (sharded, unsharded) pairs. The second has storage only while it is gathered."""
        return [(x.sharded_param, vars(x).get("_unsharded_param")) for x in self._group.fsdp_params]

    def replica_group(self) -> Any:
        return getattr(self._group.mesh_info, "replicate_process_group", None)

    def wrap(self, patches: ExitStack, method: str, wrapper: Callable[..., Any]) -> None:
        """Patch FSDP's `unshard`, `wait_for_unshard` or `post_backward` until `patches` closes.

        `wrapper` is called in the method's place, with the original as its first argument.
        """
        before = vars(self._group).get(method)
        setattr(self._group, method, partial(wrapper, getattr(self._group, method)))
        if before is None:
            patches.callback(delattr, self._group, method)
        else:
            patches.callback(setattr, self._group, method, before)

    def announce(
        self, patches: ExitStack, before: Callable[[bool, Tensor, Tensor, Any], None]
    ) -> None:
        """Call `before(gathers, output, input, process group)` ahead of each unit collective."""
        for name, gathers in (("_all_gather_comm", True), ("_reduce_scatter_comm", False)):
            patches.callback(setattr, self._group, name, own := getattr(self._group, name))
            setattr(self._group, name, _Announced(own, partial(before, gathers)))

    def keep_gradients_local(self, patches: ExitStack) -> None:
        patches.callback(setattr, self._group, "reduce_grads", self._group.reduce_grads)
        self._group.reduce_grads = False

    def serve(self) -> None:
        """Join another rank's all-gather of this unit, and reshard at once."""
        self._group.unshard()
        self._group.wait_for_unshard()
        self._group._to_sharded()

    def drop_whole_gradients(self) -> None:
        """Drop the unsharded gradients, which `zero_grad` does not reach."""
        for parameter in self._group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if (whole := vars(parameter).get("_unsharded_param")) is not None:
                whole.grad = None

    def reshard(self) -> None:
        self._group._to_sharded()


class _Announced:
    def __init__(self, own: Any, before: Callable[[Tensor, Tensor, Any], None]) -> None:
        self._own, self._before, self.allocate = own, before, own.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **more: Any) -> Any:
        self._before(output_tensor, input_tensor, group)
        return self._own(
            output_tensor=output_tensor, input_tensor=input_tensor, group=group, **more
        )


def reset_fsdp(model: nn.Module) -> None:
    """Reset FSDP's per-iteration state, after a forward or backward pass that was cut short."""
    for module in model.modules():
        if hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._is_root:  # type: ignore[operator]
            module.reset_iter_state()  # type: ignore[operator]


def stored_chunks(metadata: Any) -> dict[str, list[tuple[int, str, int, int]]]:
    """Return a distributed checkpoint's chunks by key, as (first row, file, offset, length)."""
    chunks: dict[str, list[tuple[int, str, int, int]]] = {}
    for index, place in metadata.storage_data.items():
        first_row = index.offset[0] if index.offset else 0
        chunks.setdefault(index.fqn, []).append(
            (first_row, place.relative_path, place.offset, place.length)
        )
    return {key: sorted(own) for key, own in chunks.items()}


def has_step_pre_hooks(optimizer: Any) -> bool:
    """Return whether an optimizer has hooks of its own, which run after torch's global ones."""
    return bool(optimizer._optimizer_step_pre_hooks)

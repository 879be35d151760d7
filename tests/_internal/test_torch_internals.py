"""One test for each private name, so that a failure on a new torch says which has changed."""

import signal
import subprocess
import sys
import threading

import pytest
import torch
from hosts import on
from support import ROOT
from torch import nn
from torch.distributed.launcher import LaunchConfig
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from hookreg._internal import torch_internals as internals


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("foreach_copy_", [[torch.tensor([5.0])]], 5),
        ("foreach_lerp_", [[torch.tensor([4.0])], 0.5], 3),
        ("foreach_mul_", [3], 6),
    ],
)
def test_foreach_in_place(name, arguments, expected):
    getattr(internals, name)([tensor := torch.tensor([2.0])], *arguments)
    assert tensor.item() == expected


def test_foreach_norm():
    assert internals.foreach_norm([torch.tensor([3.0, 4.0])])[0] == 5


def test_tree_map():
    assert internals.tree_map(str, {"a": [1]}) == {"a": ["1"]}
    assert internals.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_kinds_of_tensor():
    dense = torch.ones(2)
    assert internals.has_storage(dense) and not internals.has_storage(dense.to_sparse())
    assert internals.is_functional_tensor(torch._to_functional_tensor(dense))
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not (internals.is_functional_tensor(dense) or internals.is_zero_tensor(dense))
    assert internals.uncoalesced_values(dense.to_sparse()).tolist() == [1, 1]


def test_version():
    assert internals.version(torch.ones(1).add_(1)) == internals.version(torch.ones(1)) + 1


def test_dispatch_mode_and_mutates_arguments():
    class Watching(internals.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(internals.mutates_arguments(operator))
            return operator(*args, **(kwargs or {}))

    seen, tensor = [], torch.ones(1)
    with Watching():
        tensor.neg().neg_()
    assert seen == [False, True]


def test_compiled_child():
    layer = nn.Linear(1, 1)
    assert torch.compile(layer, backend="eager").get_submodule(internals.COMPILED_CHILD) is layer


def test_module_call():
    class Caller(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code

    assert Caller()() is internals.MODULE_CALL


def test_norm_base_buffer_dict_and_metadata():
    norm = nn.BatchNorm1d(1, track_running_stats=False)
    assert (
        isinstance(norm, internals.NormBase) and internals.buffer_dict(norm)["running_mean"] is None
    )
    state = norm.state_dict()
    assert internals.state_dict_metadata(state)[""]["version"] >= 2
    internals.set_state_dict_metadata(state, {})
    assert internals.state_dict_metadata(state) == {}


def test_child_dict():
    model = nn.Sequential(nn.Identity())
    assert internals.child_dict(model) == {"0": model[0]}


def test_autograd_nodes_and_callbacks():
    def during(_):
        seen.append(internals.node_number(internals.running_node()))
        internals.call_after_backward(lambda: seen.append(leaf.grad.item()))

    seen, leaf = [], torch.ones((), requires_grad=True)
    result, newest = leaf * 3, internals.newest_node_number()
    result.grad_fn.register_prehook(during)
    result.backward()
    assert seen == [newest, 3]


def test_the_store_the_count_of_collectives_and_broadcast_coalesced():
    def job(rank):
        internals.default_store().set(f"from {rank}", "here")
        before, tensors = internals.collectives_begun(), [torch.tensor([rank])]
        internals.broadcast_coalesced(tensors, 1, torch.distributed.group.WORLD)
        other = internals.default_store().get(f"from {1 - rank}")
        return tensors[0].item(), internals.collectives_begun() - before, other

    assert on(2, job) == [(1, 1, b"here")] * 2


def test_reducer():
    def job(rank):
        layer = nn.Linear(1, 1)
        layer.bias.requires_grad_(False)
        reducer = internals.Reducer(wrapper := DistributedDataParallel(layer))
        layer.bias.requires_grad_(True)
        assert reducer.parameters() == [layer.weight] and not reducer.awaits_static_graph
        loss = (layer.weight * rank).sum()
        reducer.prepare_for_backward([loss])
        loss.backward()
        reducer.rebuild_buckets()
        reducer.broadcast_buffers_in_forward(False)
        assert not wrapper.will_sync_module_buffers()
        reducer.remove_autograd_hooks()
        return layer.weight.grad.item()

    assert on(2, job) == [0.5, 0.5]


@pytest.mark.parametrize("line", ["torch._foreach_norm([])", "from torch.utils import _pytree"])
def test_the_linter_refuses_a_private_name_in_any_other_module(line):
    def complaints(module):
        command = sys.executable, "-m", "ruff", "check", "--no-cache", "--stdin-filename", module
        text = f"import torch\n{line}\n"
        return subprocess.run(command, input=text, text=True, capture_output=True, cwd=ROOT).stdout

    assert "Private" in complaints("hookreg/engine/engine.py")
    assert "Private" not in complaints("hookreg/_internal/torch_internals.py")


def test_parameter_dict_and_pruned_names():
    layer = prune.identity(nn.Linear(2, 2), "weight")
    assert list(internals.parameter_dict(layer)) == ["bias", "weight_orig"]
    assert internals.pruned_names(layer) == ["weight"]


def test_what_a_node_knows():
    x, target = torch.ones(2, 3, requires_grad=True), torch.zeros(2, 3)
    node = nn.functional.mse_loss(x, target, reduction="none").grad_fn
    assert internals.node_shape(node) == [2, 3]
    assert internals.node_saved(node, "target").equal(target)
    assert internals.node_saved(node, "reduction") == 0
    with torch.autograd.graph.save_on_cpu():
        assert internals.node_saved(nn.functional.mse_loss(x, target).grad_fn, "target") is None


def test_recompile_reasons():
    def scaled(x, name):
        return x * len(name)

    compiled = torch.compile(scaled, backend="eager")
    compiled(torch.ones(1), "a"), compiled(torch.ones(1), "bc")
    assert "name == 'a'" in internals.recompile_reasons()[scaled.__code__][0]


def test_forward_signals():
    config = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1)
    assert signal.SIGHUP not in internals.forward_signals(config, [signal.SIGTERM])
    assert config.signals_to_handle == "SIGTERM,SIGQUIT"


def test_swap_grad_mode():
    assert internals.swap_grad_mode(False) and not internals.swap_grad_mode(True)


def test_what_a_hook_in_the_backward_pass_can_find_out():
    def note(_):
        seen.append((internals.backward_pass_id(), internals.backward_roots(threading.get_ident())))

    seen, x = [], torch.ones(2, requires_grad=True)
    (y := 2 * x).register_hook(note)
    torch.autograd.grad(loss := y.sum(), x, retain_graph=True)
    loss.backward()
    (first, of_grad), (second, (root,)) = seen
    assert None is not first != second and of_grad is None and root is loss
    assert internals.backward_pass_id() is None


def test_call_keywords_and_is_transforming():
    def note(*_):
        seen.append((list(internals.call_keywords(sys._getframe(1))), internals.is_transforming()))

    seen, layer = [], nn.Linear(2, 2)
    with nn.modules.module.register_module_forward_pre_hook(note):
        layer(input=torch.ones(2))
        torch.vmap(layer)(torch.ones(3, 2))
    assert seen == [(["input"], False), ([], True)]

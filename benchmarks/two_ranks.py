"""A step on two ranks, with every default guard, over a plain loop's. For torchrun."""

import torch
from timing import bare_loop, deep_net, hookreg_loop, in_turns, ready_batches, run_steps
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def in_blocks(model: nn.Sequential, layers: int = 6) -> nn.Module:
    return nn.Sequential(*(model[start : start + layers] for start in range(0, len(model), layers)))


def sharded(model: nn.Sequential) -> nn.Module:
    for module in (*model, model):
        fully_shard(module)
    return model


def compare(loops: dict) -> None:
    step = in_turns(loops)
    if torch.distributed.get_rank() == 0:
        for name, seconds in step.items():
            ratio = step["hookreg"] / seconds
            print(f"{name:<22}{seconds * 1e3:6.2f} ms   hookreg / this = {ratio:.3f}", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    loader = ready_batches(300, 64, 128, 128)

    def plain(tick, **settings: object) -> None:
        bare_loop(DistributedDataParallel(deep_net()), loader, tick, **settings)

    compare(
        {
            "plain DDP, fused SGD": lambda tick: plain(tick, fused=True),
            "plain DDP": plain,
            "hookreg": lambda tick: hookreg_loop(deep_net(), loader, tick),
        }
    )
    compare(
        {
            "plain FSDP2": lambda tick: bare_loop(sharded(in_blocks(deep_net())), loader, tick),
            "hookreg": lambda tick: hookreg_loop(in_blocks(deep_net()), loader, tick, "FSDP=full"),
        }
    )

    def adamw(tick) -> None:
        model = sharded(in_blocks(deep_net()))
        run_steps(model, torch.optim.AdamW(model.parameters(), fused=True), loader, tick)

    overrides = "FSDP=full", "OPTIMIZER=adamw"
    compare(
        {
            "plain FSDP2, AdamW": adamw,
            "hookreg": lambda tick: hookreg_loop(in_blocks(deep_net()), loader, tick, *overrides),
        }
    )
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

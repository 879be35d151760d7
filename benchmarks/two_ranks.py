"""A step on two ranks, with every default guard, over a plain DDP loop's. For torchrun."""

import torch
from timing import bare_loop, deep_net, hookreg_loop, in_rounds, ready_batches
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    loader = ready_batches(40, 64, 128, 128)

    def plain(tick, **settings: object) -> None:
        bare_loop(DistributedDataParallel(deep_net()), loader, tick, **settings)

    loops = {
        "plain DDP": plain,
        "plain DDP, fused SGD": lambda tick: plain(tick, fused=True),
        "hookreg": lambda tick: hookreg_loop(deep_net(), loader, tick),
    }
    step = in_rounds(loops, rounds=20)
    if torch.distributed.get_rank() == 0:
        for name, seconds in step.items():
            ratio = step["hookreg"] / seconds
            print(f"{name:<22}{seconds * 1e3:6.2f} ms   hookreg / this = {ratio:.3f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

"""ResNet-50 and GPT-2 small in bf16, over a tuned bare loop. Skipped without a GPU."""

import itertools

import torch
from timing import BLOCK, Clock, in_rounds, scratch_run
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg

STEPS = 6 * BLOCK


def resnet():
    import torchvision

    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    images = torch.randn(128, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return model, (images, torch.randint(1000, (128,))), F.cross_entropy


def gpt2():
    import transformers

    def next_token_loss(output, tokens):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).cuda()
    tokens = torch.randint(model.config.vocab_size, (8, 1024))
    return model, (tokens, tokens), next_token_loss


def waiting(tick):
    """Only a block's end waits for the GPU, so the bare loop is free to run ahead."""
    steps = itertools.count(1)

    def mark() -> None:
        if next(steps) % BLOCK == 0:
            torch.cuda.synchronize()
        tick()

    return mark


def measure(model, batch, loss) -> float:
    loader = DataLoader([[part.pin_memory() for part in batch]] * STEPS, batch_size=None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def bare(tick) -> None:
        mark = waiting(tick)
        for parts in loader:
            inputs, targets = (part.cuda(non_blocking=True) for part in parts)
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                value = loss(model(inputs), targets)
            value.backward()
            optimizer.step()
            mark()

    def ours(tick) -> None:
        with scratch_run("AMP=bf16", "+HOOKS.checkpoint=false") as run:
            parts = {"model": model, "loss": loss, "optimizer": optimizer, "train_data": loader}
            hookreg.run(hookreg.build_task(hookreg.compose(run), **parts), [Clock(waiting(tick))])

    step = in_rounds({"bare": bare, "hookreg": ours}, rounds=4)
    return step["hookreg"] / step["bare"]


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        print(f"\nOn {torch.cuda.get_device_name()}, hookreg over a tuned bare loop:")
        for name, make in {"ResNet-50": resnet, "GPT-2 small": gpt2}.items():
            print(f"  {name}: {measure(*make()):.3f}")
    else:
        print("\nResNet-50 and GPT-2 on a GPU: skipped, because there is none.")

"""experiment=gpt, the text data, and the tasks whose models compute their own loss."""

import copy
import math
import pickle
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import incidents
from killing import assert_resumes_exactly
from support import ROOT, assert_identical, checkpoints, composed, hook, lines, load, train, write
from torch import nn

import hookreg
from hookreg import ConfigError
from hookreg.components.data import text
from hookreg.components.gpt import Gpt

SMALL = (
    *("experiment=gpt", "MODEL.NET.layers=1", "MODEL.NET.width=32", "DATA.TRAIN.DATASET.length=32"),
    *("OPTIMIZER.num_epochs=2", "OPTIMIZER.lr_schedule.warmup_steps=4", "OPTIMIZER.lr=0.01"),
)


def book(size=9000):
    return write("book.txt", (ROOT / "docs/guards.md").read_text()[:size])


def gpt(*overrides, root="book.txt"):
    return hookreg.build_task(
        composed(*SMALL, f"DATA.ROOT={root}", "CHECKPOINT.DIR=run", *overrides)
    )


def test_the_recipe_matches_a_plain_loop():
    tokens, task, order = torch.tensor(list(book().read_bytes())), gpt(), []
    model = copy.deepcopy(task.model)
    result = hookreg.run(task, [hook(on_update=lambda task: order.append(task.last_batch.indices))])

    named = dict(model.named_parameters())
    hidden = [p for name, p in named.items() if name.startswith("blocks") and p.ndim == 2]
    embeddings = [p for name, p in named.items() if "embedding" in name]
    norms = [p for p in named.values() if p.ndim == 1]
    rest = [{"params": embeddings}, {"params": norms, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95), weight_decay=0.01, fused=True),
    ]
    cut = len(tokens) - round(len(tokens) / 10)
    training, held_out = (x[: len(x) // 32 * 32].view(-1, 32) for x in (tokens[:cut], tokens[cut:]))
    for step, indices in enumerate(order):
        factor = min((step + 1) / 4, 1, (len(order) - step) / round(0.2 * len(order)))
        model.zero_grad()
        model(training[indices], training[indices]).loss.backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * factor
            optimizer.step()
    assert_identical(task.model, model)
    logits = model(held_out).logits[:, :-1]
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), held_out[:, 1:].flatten())
    assert result["perplexity"] == pytest.approx(loss.exp().item()) and result["perplexity"] < 60
    [step] = lines("run/steps.jsonl")
    assert step["perplexity"] == pytest.approx(math.exp(step["loss"]))
    assert step["tokens_per_second"] == pytest.approx(31 * step["samples_per_second"])
    assert incidents() == task.notices == hookreg.check(gpt()) == []


@pytest.mark.slow
def test_the_recipe_resumes_after_a_kill_and_gives_the_same_on_two_ranks():
    two = "DISTRIBUTED.NUM_PROC_PER_NODE=2", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=16"
    run = *SMALL, f"DATA.ROOT={book()}", *two
    metrics = assert_resumes_exactly(*run, kill_at=11, save_every=5)
    # Muon works in bfloat16, which magnifies the ranks' other order of sums.
    alone = hookreg.run(gpt("CHECKPOINT.DIR=alone"))
    assert alone["perplexity"] == pytest.approx(metrics[-1]["perplexity"], rel=1e-2)


def test_muon_resumes_exactly_and_takes_a_scheduler_of_torchs():
    book()
    whole = gpt("CHECKPOINT.DIR=whole")
    hookreg.run(whole)
    hookreg.run(gpt(), [hook(on_step=lambda task: task.iteration == 5 and task.stop())])
    hookreg.run(resumed := gpt())
    assert_identical(resumed.model, whole.model)
    scheduler = "+OPTIMIZER.lr_schedule={_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.5}"
    task = train("OPTIMIZER=muon", "OPTIMIZER/lr_schedule=custom", scheduler, folder="halved")
    assert [x["lr"] for x in task.optimizer.param_groups] == pytest.approx([3e-3 / 2**12] * 2)


def test_a_token_file_of_10_gb_is_not_read():
    with Path("tokens.bin").open("wb") as file:
        np.arange(1000, dtype=np.uint16).tofile(file)
        file.truncate(10 << 30)
    book(), hookreg.run(gpt("OPTIMIZER.max_iterations=1", "CHECKPOINT.DIR=warm"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    task = gpt("OPTIMIZER.max_iterations=2", "DATA.VAL.DATA_LIMIT=64", root="tokens.bin")
    hookreg.run(task)
    assert len(task.train_data) > 150_000_000 and len(pickle.dumps(task.train_data)) < 2000
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # KiB
    assert load(checkpoints()[-1])["model"]["head.weight"].shape == (1024, 32)


class Letters:
    vocab_size = 300

    def encode(self, text):
        return [ord(letter) % 300 for letter in text]


def test_text_is_the_same_however_it_was_saved():
    Path("plain.txt").write_bytes("é one\ntwo\n".encode())
    Path("windows.txt").write_bytes("é one\r\ntwo\r\n".encode("utf-8-sig"))
    for tokenizer in (None, Letters()):
        plain, windows = (text(Path(x), 4, tokenizer) for x in ("plain.txt", "windows.txt"))
        assert_identical(list(plain), list(windows))
    assert plain[0]["input_ids"].tolist() == Letters().encode("é on")
    np.save("ids.npy", np.arange(9))
    assert text(Path("ids.npy"), 4)[1]["labels"].tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (b"", [], "is empty"),
        ("text".encode("utf-16"), [], "not UTF-8"),
        (b"abc", [], "leaves the validation data empty"),
        (b"abc" * 99, ["+MODEL.NET.vocab_size=128"], "vocabulary of 256 .* only 128 rows"),
        (
            b"abc" * 99,
            [
                f"+DATA.TRAIN.DATASET.tokenizer._target_={__name__}.Letters",
                "+MODEL.NET.vocab_size=256",
            ],
            "vocabulary of 300",
        ),
        (b"abc" * 99, ["TASK=causal"], "Did you mean causal_lm"),
    ],
)
def test_text_that_cannot_be_trained_on_is_refused(content, overrides, message):
    Path("book.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        gpt(*overrides)


def test_masked_prompts_of_any_length_accumulate_to_one_large_batch():
    generator, seen = torch.Generator().manual_seed(0), []
    tokens = [torch.randint(50, [length], generator=generator).tolist() for length in range(3, 11)]
    data = [{"input_ids": x, "labels": [-100, -100, *x[2:]]} for x in tokens]
    data[2]["labels"] = [-100] * 5
    for size in (8, 1):
        torch.manual_seed(0)
        train(
            *("DATA.TRAIN.COLLATE_FUNCTION=pad", f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={size}"),
            *(f"OPTIMIZER.accumulate_steps={8 // size}", "OPTIMIZER.max_iterations=1"),
            model=Gpt(50, 16, 1, 2, 8),
            train_data=data,
            folder=f"run{size}",
            task_class="causal_lm",
            hooks=[hook(on_update=lambda t: seen.append([p.grad for p in t.model.parameters()]))],
        )
    torch.testing.assert_close(*seen)


class Classifier(nn.Linear):
    def forward(self, features, labels):
        logits = super().forward(features)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def test_own_loss_shows_its_logits_to_the_meters():
    data = [{"features": torch.eye(3)[n % 3], "labels": n % 3} for n in range(24)]
    task = train("TASK=own_loss", "OPTIMIZER.lr=0.5", model=Classifier(3, 3), train_data=data)
    assert task.metrics["top1"] == 1


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        boxes = [nn.Linear.forward(self, image.mean((1, 2)))[None] for image in images]
        if not self.training:
            return [{"boxes": found} for found in boxes]
        errors = [
            (x - target["boxes"]).abs().mean() for x, target in zip(boxes, targets, strict=True)
        ]
        return {"box": torch.stack(errors).mean(), "size": self.weight.square().mean()}


class Found:
    higher_is_better = True

    def reset(self):
        self.count = 0

    def update(self, predictions, targets):
        self.count += sum(len(x["boxes"]) for x, _ in zip(predictions, targets, strict=True))

    def compute(self):
        return self.count


def test_detection_sums_its_losses_and_evaluates_without_one():
    data = [(torch.rand(3, 4 + n, 5), {"boxes": torch.rand(1 + n % 2, 4)}) for n in range(9)]
    parts = {"model": Detector(3, 4), "train_data": data[:6], "val_data": data[6:]}
    options = {"task_class": "detection", "meters": {"found": Found()}}
    train("DATA.TRAIN.BATCHSIZE_PER_REPLICA=2", "CHECKPOINT.BEST_METRIC=found", **options, **parts)
    training, val = lines("run/metrics.jsonl")[:2]
    assert training["loss"] == pytest.approx(training["loss.box"] + training["loss.size"])
    assert "found" not in training and "loss" not in val and val["found"] == val["samples"] == 3
    with pytest.raises(ConfigError, match="no metric loss on the validation data"):
        train("HOOKS=[early_stopping]", folder="other", **options, **parts)

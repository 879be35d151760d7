"""Fine-tune DistilGPT2 on the lines of a text file. Run it again to resume.

python finetune.py book.txt CHECKPOINT.DIR=run
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookreg

NAME = "distilbert/distilgpt2"
IGNORED = -100
RECIPE = [
    "OPTIMIZER=adamw",
    "OPTIMIZER.lr=5e-5",
    "OPTIMIZER.num_epochs=1",
    "OPTIMIZER.accumulate_steps=2",
    "MODEL.GRAD_CLIP.USE_GRAD_CLIP=true",
]


class LanguageModelling(hookreg.Task):
    def forward(self, batch):
        return self.model(**batch, use_cache=False)

    def compute_loss(self, output, batch):
        return output.loss

    def batch_weight(self, batch):
        """The loss is a mean over the tokens that are predicted: all but each line's first."""
        return (batch["labels"][:, 1:] != IGNORED).sum()


def build(text_file, overrides):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(lines):
        batch = tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return {**batch, "labels": labels}

    text = Path(text_file).read_text(encoding="utf-8-sig")
    lines = [line for line in text.splitlines() if line.strip()]
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.activation_checkpointing_enable()
    torch.manual_seed(0)
    return hookreg.build_task(
        hookreg.compose([*RECIPE, *overrides]),
        model=model,
        train_data=DataLoader(lines, batch_size=4, shuffle=True, collate_fn=collate),
        meters={},
        task_class=LanguageModelling,
    )


if __name__ == "__main__":
    hookreg.run(build(sys.argv[1], sys.argv[2:]))

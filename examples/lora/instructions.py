"""Prompts and responses from a JSON Lines file: {"prompt": "...", "response": "..."}."""

import json
from pathlib import Path

from transformers import AutoTokenizer

import hookreg

IGNORED = -100


@hookreg.register_dataset("instructions")
class Instructions:
    """Reads ROOT/<split>.jsonl. Only the response is predicted."""

    def __init__(self, root: Path, split: str, tokenizer: str, max_length: int = 256):
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        lines = (root / f"{split}.jsonl").read_text(encoding="utf-8-sig").split("\n")
        self.samples = [self.encode(json.loads(x), max_length) for x in lines if x.strip()]

    def encode(self, record, max_length):
        prompt = self.tokenizer.encode(record["prompt"] + "\n")
        response = [*self.tokenizer.encode(record["response"]), self.tokenizer.eos_token_id]
        return {
            "input_ids": (prompt + response)[:max_length],
            "labels": ([IGNORED] * len(prompt) + response)[:max_length],
        }

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

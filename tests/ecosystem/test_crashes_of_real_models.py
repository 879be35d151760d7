"""Hugging Face's models fail alike, or obscurely, on a bad token and on a long sequence."""

import pytest
import torch
import transformers
from faults import incidents
from support import train
from torch.utils.data import DataLoader

import hookreg

SMALL = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, "transformer.wte", "transformer.wpe", 16),
    "bert": (
        transformers.BertForMaskedLM,
        "bert.embeddings.word_embeddings",
        "bert.embeddings",
        16,
    ),
    "roberta": (
        transformers.RobertaForMaskedLM,
        "roberta.embeddings.word_embeddings",
        "roberta.embeddings",
        14,
    ),
}


class OwnLoss(hookreg.Task):
    def forward(self, batch):
        return self.model(**batch)

    def compute_loss(self, output, batch):
        return output.loss


def pad(texts):
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=1)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": ids}


def crash(name, odd_one):
    model_class = MODELS[name][0]
    special = {"bos_token_id": 0, "eos_token_id": 2}
    model = model_class(model_class.config_class(**SMALL, **special, max_position_embeddings=16))
    texts = [torch.randint(3, 50, (5 + index % 4,)) for index in range(24)]
    texts[13] = odd_one
    loader = DataLoader(texts, 4, shuffle=True, collate_fn=pad)
    with pytest.raises((IndexError, RuntimeError)):
        train(model=model, train_data=loader, task_class=OwnLoss, meters={})
    return incidents()[-1]


@pytest.mark.parametrize("name", MODELS)
def test_a_token_past_the_vocabulary(name):
    incident = crash(name, torch.tensor([5, 6, 77, 8]))
    assert (incident["module"], incident["samples"]) == (MODELS[name][1], [13])
    assert "Sample 13 has the index 77, which is outside the vocabulary" in incident["message"]


@pytest.mark.parametrize("name", MODELS)
def test_a_sequence_past_the_positions(name):
    incident = crash(name, torch.randint(3, 50, (21,)))
    assert incident["module"].startswith(MODELS[name][2]) and incident["samples"] == [13]
    assert f"positions for {MODELS[name][3]} tokens. Sample 13 is 21 long" in incident["message"]

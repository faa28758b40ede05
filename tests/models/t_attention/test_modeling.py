"""The heads, bad input, and checkpoints in the hands of someone without the package."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from modeling_tattention import TAttentionForCausalLM, TAttentionForSequenceClassification
from tests.contract.models import MODELS, build, tokens
from tests.support.forks import forked


def test_a_sequence_is_scored_at_its_last_real_token():
    model, text = build({}, TAttentionForSequenceClassification, pad_token_id=0), tokens(2, 4)
    mask = torch.tensor([[0, 1, 1, 1, 1, 0], [1, 0, 1, 1, 0, 1]])
    padded, expected = torch.full(mask.shape, 9).masked_scatter(mask.bool(), text), model(text).logits
    assert_close(model(padded, mask).logits, expected)
    assert_close(model(padded, mask.bool()[:, None, None].expand(-1, 1, 6, -1).tril()).logits, expected)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(padded), attention_mask=mask).logits, expected)
    assert_close(model(torch.nn.functional.pad(text, (0, 2))).logits, expected)


def test_a_classifier_starts_from_a_language_models_backbone(tmp_path):
    language_model = build({})
    language_model.save_pretrained(tmp_path)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)
    assert_close(classifier.model.state_dict(), language_model.model.state_dict(), atol=0, rtol=0)
    assert classifier.score.weight.std().item() == pytest.approx(0.02, rel=0.3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": tokens(1, 4)[0]}, r"must be \[batch, time\]"),
        ({"input_ids": tokens(1, 0)}, "no tokens"),
        ({"input_ids": tokens(1, 4), "attention_mask": torch.ones(1, 3)}, "0 cached and 4 new tokens"),
        ({"input_ids": tokens(1, 4), "attention_mask": torch.ones(1, 5)}, "0 cached and 4 new tokens"),
        ({"input_ids": tokens(1, 4), "position_ids": torch.arange(3)[None]}, "position_ids has shape"),
        ({"input_ids": tokens(1, 9)}, "9 tokens do not fit the 8 learned positions"),
    ],
)
def test_bad_input_names_its_cause(inputs, message):
    with pytest.raises(ValueError, match=message):
        build({"position_embedding": "learned", "max_position_embeddings": 8})(**inputs)


@pytest.mark.parametrize("scheme", ["rotary", "sinusoidal", "learned"])
def test_every_position_scheme_tells_word_order(scheme):
    model = build({"position_embedding": scheme, "temporal_kernel": 1, "num_hidden_layers": 1})
    logits = model(torch.tensor([[1, 2, 3], [2, 1, 3]])).logits[:, -1]
    assert (logits[0] - logits[1]).abs().max() > 1e-3


WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["modeling_tattention"] = None  # importing it now fails
import torch, transformers
folder, second = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
model.save_pretrained(second)
model = transformers.AutoModelForCausalLM.from_pretrained(second, trust_remote_code=True)
tagger = transformers.AutoModelForTokenClassification.from_pretrained(second, trust_remote_code=True)
ids = torch.tensor([[1, 2, 3]])
print(json.dumps([model(ids).logits.tolist(), model.generate(ids, max_new_tokens=4).tolist(), type(tagger).__name__]))
"""


class UsersSubclass(TAttentionForCausalLM):
    pass


def test_a_checkpoint_carries_its_own_source(tmp_path):
    model, ids = build(MODELS["hybrid"], UsersSubclass), torch.tensor([[1, 2, 3]])
    model.save_pretrained(tmp_path / "first")
    printed = forked("-c", WITHOUT_THE_PACKAGE, tmp_path / "first", tmp_path / "second", HF_HOME=str(tmp_path))
    logits, generated, tagger = json.loads(printed)
    assert_close(torch.tensor(logits), model(ids).logits)
    assert generated == model.generate(ids, max_new_tokens=4).tolist()
    assert tagger == "TAttentionForTokenClassification"

"""The heads, bad input, and checkpoints in the hands of someone without the package."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM, TAttentionForSequenceClassification
from modeling_tattention.models.common import operations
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


def test_the_loss_is_the_same_on_whichever_side_the_padding_is():
    model, ids = build({}), torch.tensor([[1, 2, 3, 0, 0]])
    right, left = (model(x, x > 0, labels=x.where(x > 0, -100)).loss for x in (ids, ids.roll(2)))
    assert_close(left, right)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_default_forward_pass_runs_in_few_files(has_kernels, monkeypatch):
    model = TAttentionForCausalLM(TAttentionConfig.from_preset("quick", vocab_size=9))
    ids, files = torch.tensor([[1, 2, 3]]), set()
    if not has_kernels:
        monkeypatch.setattr(operations, "fast_paths", None)
    model(ids, labels=ids)  # loads the kernels
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        model(ids, labels=ids)
    finally:
        sys.setprofile(None)
        monkeypatch.undo()
    ours = {file.name for file in files if file.is_relative_to(Path(operations.__file__).parents[1])}
    assert "t_attention.py" in ours
    assert len(ours) <= 8, ours


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True}])
def test_a_prompt_that_is_padded_on_the_right_is_continued_as_it_is_alone(options):
    model, lengths = build(MODELS["gate_and_ngrams"], dtype=torch.float64), [2, 6, 4]
    mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).long()

    def generated(**inputs):
        result = model.generate(**inputs, **options, max_new_tokens=5)
        return getattr(result, "sequences", result)

    ids = tokens(3, 6) * mask
    alone = torch.cat([generated(inputs=ids[[row], :length])[:, length:] for row, length in enumerate(lengths)])
    prompts = ids.repeat_interleave(len(alone) // 3, dim=0)
    assert torch.equal(generated(input_ids=ids, attention_mask=mask), torch.cat((prompts, alone), dim=1))
    assert torch.equal(generated(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=mask), alone)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_padding_on_the_right_is_refused_after_a_filled_cache(name):
    model, ids, mask = build({}), tokens(2, 5), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]])
    with pytest.raises(ValueError, match="must end in a real one"):
        model.generate(ids, attention_mask=mask, max_new_tokens=1, **{name: model(ids[:, :2]).cache})

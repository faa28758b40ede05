"""With its saved tokenizer's own padding, a model continues a batch of prompts as it does each alone."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.support.command import run, train
from tests.support.llamas import new_llama, new_tokenizer

PROMPTS = ["the cat sat on", "a", "the mat"]


def without_pad_token(model, folder):
    tokenizer = new_tokenizer()
    tokenizer.pad_token = model.generation_config.pad_token_id = None
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["bpe", "char", "given tokenizer", "fine-tuned", "converted"])
def test_a_batch_is_continued_as_each_prompt_alone(trained, corpus, tmp_path, kind):
    source, output = tmp_path / "source", tmp_path / "model"
    if kind == "bpe":
        output = trained[0]
    elif kind == "converted":
        run("convert", without_pad_token(new_llama(), source), "--output", output)
    elif kind == "fine-tuned":
        gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_positions=32, n_embd=16, n_layer=1, n_head=2))
        options = "--model", without_pad_token(gpt2, source), "--max-steps", 1, "--device", "cpu"
        run("train", "lm", "--train", corpus, "--output", output, *options)
    else:
        train(
            corpus, output, "--tokenizer", kind if kind == "char" else without_pad_token(new_llama(), source), steps=1
        )
    model, tokenizer = (auto.from_pretrained(output) for auto in (AutoModelForCausalLM, AutoTokenizer))

    def logits(prompts):
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**batch, do_sample=False, **options).logits, dim=1)

    torch.testing.assert_close(logits(PROMPTS), torch.cat([logits([one]) for one in PROMPTS]), atol=1e-4, rtol=1e-4)
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id

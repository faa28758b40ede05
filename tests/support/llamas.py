"""Tiny Llama checkpoints for the conversion's tests."""

import json
import shutil

import torch
from tokenizers import processors
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig, LlamaForCausalLM

from modeling_tattention.data.tokenizer import END_OF_TEXT, train_tokenizer
from tattention_runtime.data.text.corpus import Corpus

CHAT_TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
# Away from both configs' defaults, so that a field that is not carried over shows in the logits.
FIELDS = {"num_key_value_heads": 2, "rms_norm_eps": 1e-2, "rope_theta": 50.0, "max_position_embeddings": 32}


def new_llama(**fields):
    torch.manual_seed(0)
    llama = LlamaForCausalLM(LlamaConfig(**SIZES | FIELDS | fields, vocab_size=257, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for weight in llama.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    llama.generation_config = GenerationConfig(eos_token_id=[0, 7], pad_token_id=0, repetition_penalty=1.3)
    return llama


def new_tokenizer(starts_with_bos=True):
    tokenizer = train_tokenizer(Corpus.from_texts("text", ["abc"]), "char", 257)
    tokenizer.chat_template = CHAT_TEMPLATE
    if starts_with_bos:
        template = processors.TemplateProcessing(single=[END_OF_TEXT, "$A"], special_tokens=[(END_OF_TEXT, 0)])
        tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


def save(llama, folder, **options):
    llama.save_pretrained(folder, **options)
    new_tokenizer().save_pretrained(folder)
    return folder


def edited(original, folder, file="config.json", **fields):
    shutil.copytree(original, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))
    return folder


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

"""Accelerate, PEFT, TRL and lm-evaluation-harness."""

import json
import math
from contextlib import nullcontext

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_tattention import TAttentionForSequenceClassification, lora_config
from tests.contract.models import ADDITIONS, MODELS, VARIANTS, build, tokens
from tests.support.jobs import TOKENIZER
from tests.support.mock_hub import run_client
from tests.support.samples import KINDS, sample


def classifier():
    model = build({}, TAttentionForSequenceClassification)
    return model, {"input_ids": tokens(4, 6), "labels": torch.tensor([0, 1, 1, 0])}


@pytest.mark.parametrize("kind", [*KINDS, "classifier"])
def test_a_model_still_answers_after_mixed_precision_is_taken_off(kind, request):
    model, batch = classifier() if kind == "classifier" else sample(kind)
    expected = model.eval()(**batch).logits
    AcceleratorState._reset_state(reset_partial_state=True)
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False)
    assert torch.equal(model(**batch, return_dict=True).logits, expected)  # as generate() calls it


@pytest.mark.parametrize("make", [lambda: sample("t_attention"), lambda: sample("wiener"), classifier])
def test_lora_trains_saves_reloads_and_merges(make, tmp_path):
    model, batch = make()
    before, adapted = model(**batch), peft.get_peft_model(model, lora_config(model, r=2))
    assert_close(adapted(**batch).logits, before.logits)
    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    is_t_attention = model.config.model_type == "t_attention"
    assert all(any(part in name for name in trained) == is_t_attention for part in ("coefficients", "kernel."))
    assert not any("embed_tokens" in name for name in trained)
    optimizer = torch.optim.Adam(trained.values(), 3e-3)
    for _ in range(3):
        optimizer.zero_grad()
        adapted(**batch).loss.backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in trained.values())
    after = adapted(**batch)
    assert after.loss < before.loss

    adapted.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(make()[0], tmp_path)
    assert_close(reloaded(**batch).logits, after.logits)
    with reloaded.disable_adapter():
        assert_close(reloaded(**batch).logits, before.logits)
    prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 4, "num_beams": 2}
    generated = reloaded.generate(**prompt) if model.can_generate() else None
    merged = reloaded.merge_and_unload()
    assert merged.state_dict().keys() == make()[0].state_dict().keys()
    assert_close(merged(**batch).logits, after.logits, atol=1e-4, rtol=1e-4)
    assert generated is None or torch.equal(merged.generate(**prompt, use_cache=False), generated)


def test_a_model_that_is_saved_over_an_adapter_loads_as_itself(tmp_path):
    model, ids = build({}), tokens(2, 6)
    adapted = peft.get_peft_model(build({}), lora_config(model, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(ids).logits, model(ids).logits)
    loaded.load_adapter(str(tmp_path / "earlier_adapter"))
    loaded.save_pretrained(tmp_path)  # as an adapter, which stays
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, adapted(ids).logits)


@pytest.mark.parametrize("push", ["push_to_hub(REPO)", "save_pretrained('saved', push_to_hub=True, repo_id=REPO)"])
def test_a_push_deletes_an_earlier_adapter(push, tmp_path):
    client = f"""
import os
os.environ["HF_TOKEN"], REPO = "dummy", "someone/tales"
huggingface_hub.constants.HF_HUB_DISABLE_XET = True
from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
TAttentionForCausalLM(TAttentionConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)).{push}
print("null")
"""
    files = dict.fromkeys(("adapter_config.json", "adapter_model.safetensors", "LICENSE"), b"{}")
    run_client(client, files, tmp_path)
    assert {"LICENSE", "model.safetensors"} <= files.keys()
    assert not any("adapter" in name for name in files)


@torch.no_grad()
@pytest.mark.parametrize("settings", [{}, MODELS["hybrid"] | ADDITIONS, VARIANTS["additions_input_cache"]])
def test_each_row_of_a_batch_may_take_its_own_adapter(settings):
    model, ids, names = build(settings, dtype=torch.float64), tokens(3, 6), ["second", "__base__", "default"]
    adapted = peft.get_peft_model(model, lora_config(model, r=2), autocast_adapter_dtype=False)
    adapted.add_adapter("second", lora_config(model, r=1))
    for name, weight in adapted.eval().named_parameters():
        weight += 0.05 * torch.randn_like(weight) * (".default" in name or ".second" in name)
    mask = (torch.arange(6) >= torch.tensor([[2], [0], [1]])).long()

    def results(**options):
        generated = adapted.generate(input_ids=ids, attention_mask=mask, max_new_tokens=3, num_beams=2, **options)
        return adapted(input_ids=ids, attention_mask=mask, **options).logits[:, 2:], generated

    mixed = results(adapter_names=names)
    for row, name in enumerate(names):
        adapted.set_adapter("default" if name == "__base__" else name)
        with adapted.disable_adapter() if name == "__base__" else nullcontext():
            assert_close([result[row] for result in mixed], [result[row] for result in results()])


@pytest.mark.parametrize("kind", ["t_attention", "wiener"])
def test_a_bare_lora_config_finds_every_matrix_of_the_blocks(kind):
    model = sample(kind)[0]
    matrices = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert set(peft.get_peft_model(model, peft.LoraConfig()).targeted_module_names) == matrices - {"lm_head"}


@pytest.mark.parametrize("target", ["projection.slope", "projection.coefficients", "kernel.weight"])
def test_lora_adapts_a_per_channel_weight(target):
    model, ids = build({}), tokens(2, 5)
    before = model(ids).logits
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=[], target_parameters=[target]))
    assert_close(adapted(ids).logits, before)
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight.normal_(std=0.05)
        step = adapted(ids[:, 4:], cache=adapted(ids[:, :4]).cache).logits
        assert_close(step, adapted(ids).logits[:, 4:])
    assert not torch.allclose(step, before[:, 4:])


def test_lora_is_refused_for_a_reservoir():
    with pytest.raises(ValueError, match="no layers to adapt"):
        lora_config(sample("reservoir")[0])


@pytest.mark.parametrize("settings", [{}, MODELS["hybrid"]], ids=["t_attention", "hybrid"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_sft_with_packing_keeps_documents_apart(settings, with_lora, tmp_path):
    from trl import SFTConfig, SFTTrainer

    tokenizer, texts = AutoTokenizer.from_pretrained(TOKENIZER), ["the cat", "a hat sat", "tea", "at the mat"]
    model = build(settings, vocab_size=len(tokenizer))
    documents = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    counts = [ids.shape[1] - 1 for ids in documents]
    alone = sum(model(ids, labels=ids).loss.item() * count for ids, count in zip(documents, counts, strict=True))
    options = {"max_steps": 2, "logging_steps": 1, "learning_rate": 3e-3, "save_strategy": "no", "bf16": False}
    trainer = SFTTrainer(
        model,
        SFTConfig(tmp_path, packing=True, max_length=20, use_cpu=True, disable_tqdm=True, **options),
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=lora_config(model) if with_lora else None,
    )
    assert len(trainer.train_dataset) == 2
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert first == pytest.approx(alone / sum(counts), abs=1e-4)
    assert second < first


def test_the_evaluation_harness_scores_local_tasks(trained, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"prompt": "the cat sat on", "choices": ["a cup", "the mat"], "answer": 1, "next": "the mat"}]
    rows.append({"prompt": "sells 茶 by", "choices": ["the cup", "cat sat"], "answer": 0, "next": "the cup"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "test_split": "train", "doc_to_text": "prompt"}
    shared["dataset_kwargs"] = {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        "likelihood": {"output_type": "loglikelihood", "doc_to_target": " {{next}}"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{next}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))
    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(trained[0]), "max_length": 32},
        list(tasks),
        batch_size=2,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
    )["results"]
    assert results["choose"]["acc,none"] == results["write"]["exact_match,none"] == 1

    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained[0]), AutoTokenizer.from_pretrained(trained[0])
    surprise = 0
    for row in rows:
        ids, known = (
            torch.tensor(tokenizer.encode(f"{row['prompt']} {row['next']}")),
            len(tokenizer.encode(row["prompt"])),
        )
        surprise += torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, known - 1 : -1], ids[known:], reduction="sum"
        )
    assert results["likelihood"]["perplexity,none"] == pytest.approx(math.exp(surprise.item() / 2), rel=1e-4)

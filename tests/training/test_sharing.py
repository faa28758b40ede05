"""Pushing to a Hub on loopback, and model cards."""

import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from modeling_tattention.training.hub import check_access
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
from tests.support.jobs import TASKS, TOKENIZER, job
from tests.support.mock_hub import run_client

STALE = {
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "adapter_config.json", "merges.txt"),
    *("adapter_model.safetensors", "model-00001-of-00002.safetensors", "model.safetensors.index.json"),
}
USERS = {"LICENSE", "demo.py", "onnx/config.json", "model.q4.gguf"}
PUSHER = """
import contextlib, io, os, pathlib
os.environ["HF_TOKEN"] = "dummy"
huggingface_hub.constants.HF_HUB_DISABLE_XET = True
import torch, transformers
from huggingface_hub import HfApi, hf_hub_download
from tattention_cli.main import main

REPO, results = "someone/tales", {}
AUTO = {"lm": "CausalLM", "translation": "Seq2SeqLM", "classifier": "SequenceClassification"}

def on_the_hub(auto, model):
    pushed = auto.from_pretrained(REPO, trust_remote_code=False)
    torch.testing.assert_close(pushed.state_dict(), model.state_dict(), atol=0, rtol=0)
    return pathlib.Path(hf_hub_download(REPO, "README.md")).read_text()

for task, job in JOBS.items():
    pathlib.Path(task).mkdir()
    pathlib.Path(task, "my notes.txt").write_text("secret")
    if task == "translation":
        for name in (*STALE, *USERS):
            HfApi().upload_file(path_or_fileobj=b"earlier", path_in_repo=name, repo_id=REPO)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*job, "--output", task, "--json", "--push-to-hub", REPO, "--private"]) == 0
    auto = getattr(transformers, f"AutoModelFor{AUTO[task]}")
    model = auto.from_pretrained(task)
    result = results[task] = {"metrics": json.loads(printed.getvalue()), "command": on_the_hub(auto, model)}
    result["files"] = HfApi().list_repo_files(REPO)

    preprocessor = (transformers.AutoFeatureExtractor if task == "classifier" else transformers.AutoTokenizer)
    preprocessor = preprocessor.from_pretrained(REPO, trust_remote_code=False)
    inputs = {"input_ids": [3, 4], "labels": [3, 4]}
    inputs = {"input_values": torch.ones(3, 2), "labels": 1} if task == "classifier" else inputs
    options = {"max_steps": 1, "hub_model_id": REPO, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(f"{task}-tuned", **options)
    trainer = transformers.Trainer(
        model, arguments, transformers.default_data_collator, [inputs], [inputs], processing_class=preprocessor
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    result["eval_loss"] = trainer.evaluate()["eval_loss"]
    trainer.push_to_hub()
    result["trainer"] = on_the_hub(auto, model)

    next(model.parameters()).data += 1
    model.push_to_hub(REPO)
    preprocessor.push_to_hub(REPO)
    result["model"] = on_the_hub(auto, model)
results["private"] = HfApi().model_info(REPO).private
print(json.dumps(results))
"""


def test_the_command_trainer_and_the_model_push(tmp_path):
    jobs = {task: job(task, tmp_path, steps=2) for task in TASKS}
    results = run_client(f"JOBS, STALE, USERS = {jobs!r}, {STALE}, {USERS}" + PUSHER, {}, tmp_path)
    assert results["private"]
    last = set(results["classifier"]["files"])
    assert last >= USERS
    assert not last & {"generation_config.json", "tokenizer.json", "t_attention_modeling.py", "wiener_modeling.py"}
    for task, preprocessor in zip(TASKS, ("tokenizer.json", "tokenizer.json", "preprocessor_config.json"), strict=True):
        result = results[task]
        assert {preprocessor, "common_pretrained.py", "metrics.json"} <= set(result["files"])
        assert not {"my notes.txt", "training_recipe.yaml", *STALE} & set(result["files"])
        assert not any("checkpoint" in name for name in result["files"])
        assert str(tmp_path) not in result["command"]
        measured = {name: value for name, value in result["metrics"].items() if isinstance(value, float)}
        assert {one.metric_type: one.metric_value for one in ModelCard(result["command"]).data.eval_results} == measured
        assert f"Loss: {result['eval_loss']:.4f}" in result["trainer"]
        for pusher in ("command", "trainer", "model"):
            assert ModelCard(result[pusher]).data.library_name == "transformers"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--push-to-hub", "a b/c"], "Repo id"),
        (["--push-to-hub", "a/b"], "not logged in"),
        (["--private"], "needs"),
        (["--push-to-hub", ""], "Repo id"),
        (["training.hub_private_repo=true", "--push-to-hub", "a/b"], "uses --private"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_training(flags, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_tattention.training.hub.get_token", lambda: None)
    assert_refused(run(*job("lm", tmp_path), *flags, "--output", tmp_path / "run"), cause)
    assert not (tmp_path / "run").exists()


def scoped(owner, permission):
    scopes = [{"entity": {"name": owner}, "permissions": [permission]}]
    return {"role": "fineGrained", "fineGrained": {"scoped": scopes}}


@pytest.mark.parametrize(
    ("token", "repository", "cause"),
    [
        ({"role": "read"}, "me/new", "may only read"),
        ({"role": "write"}, "them/new", "may not create a repository for them"),
        ({}, "them/new", "may not create"),
        ({}, "read-only/new", "may not create"),
        (scoped("me", "repo.content.read"), "new", "may not create"),
        (scoped("me", "inference.serverless.write"), "new", "may not create"),
        ({}, "me/forbidden", "403"),
        (scoped("me", "repo.write"), "me/forbidden", "403"),
        ({"role": "write"}, "ours/old", "public"),
        *(({}, "Ours/new", None), ({"role": "write"}, "new", None), (scoped("them", "repo.write"), "them/new", None)),
    ],
)
def test_the_right_to_write_is_checked(token, repository, cause, monkeypatch):
    def auth_check(repo_id, write):
        if repo_id.endswith("/new"):
            raise RepositoryNotFoundError("404", response=Mock(headers={}))
        if write and repo_id.endswith("/forbidden"):
            raise HfHubHTTPError("403", response=Mock(headers={}))

    orgs = [{"name": "ours"}, {"name": "read-only", "roleInOrg": "read"}]
    user = {"name": "me", "orgs": orgs, "auth": {"accessToken": token}}
    hub = SimpleNamespace(whoami=lambda: user, auth_check=auth_check, model_info=lambda _: Mock(private=False))
    monkeypatch.setattr("modeling_tattention.training.hub.get_token", lambda: "token")
    monkeypatch.setattr("modeling_tattention.training.hub.HfApi", lambda: hub)
    with pytest.raises(InputError, match=cause) if cause else nullcontext():
        check_access(repository, private=True)


def test_a_card_keeps_names_as_text_and_is_never_written_over_edits(tmp_path):
    arguments, folder, name = job("lm", tmp_path, steps=1), tmp_path / "run", "<b>[a](b) #1: $x$.txt"
    data = (tmp_path / "text.txt").rename(tmp_path / name)
    again = [*arguments, "--train", data, "--output", folder, "--overwrite", "--json"]
    run(*again)
    loss = json.loads(run(*again, "--max-steps", 2).out)["loss"]
    card = ModelCard.load(folder / "README.md")
    result = card.data.eval_results[0]
    assert (result.dataset_type, result.metric_value) == ("local-b-a-b-1-x-txt", loss), (
        "the Hub wants the form of an id"
    )
    assert result.dataset_name.startswith(name)
    assert r"\<b\>\[a\](b) \#1: \$x\$.txt" in card.text
    assert name not in card.text

    edited = (folder / "README.md").read_text().replace("## Use", "Mine.\n\n## Use")
    (folder / "README.md").write_text(edited)
    assert "is kept" in run(*again).err
    assert (folder / "README.md").read_text() == edited


def test_a_card_names_no_path_from_the_settings(tmp_path):
    (tmp_path / "accelerate.json").write_text("{}")
    settings = f"training.accelerator_config={tmp_path / 'accelerate.json'}", "training.hub_token=secret"
    assert run(*job("lm", tmp_path, steps=1), *settings, "--output", tmp_path / "run").status == 0
    card = (tmp_path / "run" / "README.md").read_text()
    assert "max_steps: 1" in card
    assert tmp_path.name not in card
    assert "secret" not in card


def test_a_distilled_model_has_a_card_that_goes_when_it_is_replaced(tmp_path, short_conversions):
    tokenizer, sizes = AutoTokenizer.from_pretrained(TOKENIZER), {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, **sizes)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(tmp_path / "teacher")
    (tmp_path / "text.txt").write_text("the cat sat on the mat " * 20)
    convert = "convert", tmp_path / "teacher", "--output", tmp_path / "run", "--json"
    swap = "--layers", 0, "--train", tmp_path / "text.txt", "--max-steps", 1, "--set", "data.context_length=8"
    printed = json.loads(run(*convert, *swap).out)
    card = ModelCard.load(tmp_path / "run" / "README.md")
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores == {name: printed[name] for name in ("perplexity", "divergence")}
    assert "distilled from teacher on text.txt with `tattention convert`" in card.text
    assert card.data.pipeline_tag == "text-generation"
    assert tmp_path.name not in card.content

    assert run(*convert, "--overwrite").status == 0
    assert not (tmp_path / "run" / "README.md").exists()

"""The folders in released/exports are never regenerated: a failure means a break. What they must give is torch's."""

import importlib.util
import json
import multiprocessing
import pickle
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tokenizers import Tokenizer
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tattention_runtime import ExportedModel
from tattention_runtime.exported.folder import is_exported, write_description
from tattention_runtime.generation.sampling import Sampler
from tests.support.command import assert_refused, run
from tests.support.exports import EXPORTS
from tests.support.jobs import ROOT, python

LANGUAGE, TRANSLATION, RESERVOIR = (EXPORTS / f"v1-{name}" for name in ("language", "translation", "reservoir"))
GREEDY = "--prompt", "the cat", "--temperature", 0, "--max-new-tokens", 12
LIGHT = """
assert not {"torch", "transformers"} & set(sys.modules), "it was imported"
"""


def expected(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def test_format_1_gives_what_its_models_gave():
    saved = expected(LANGUAGE)
    assert_allclose(ExportedModel(LANGUAGE).logits(saved["input_ids"])[:, :4], saved["first_logits"], atol=1e-4)
    assert run("generate", LANGUAGE, *GREEDY).out == saved["greedy"]
    assert ExportedModel(TRANSLATION).translate(["cat", ""], 3) == [expected(TRANSLATION)["translation"][:-1], ""]
    (result,) = ExportedModel(RESERVOIR).classify([expected(RESERVOIR)["series"]])
    assert_allclose(list(result["probabilities"].values()), expected(RESERVOIR)["probabilities"], atol=1e-4)


def test_the_commands_import_neither_torch_nor_transformers(tmp_path):
    (text := tmp_path / "text.txt").write_text("a cat\n")
    np.savez(series := tmp_path / "series.npz", x=np.ones((2, 5, 2)), y=["a", "b"])
    commands = [("generate", LANGUAGE), ("chat", LANGUAGE), ("evaluate", LANGUAGE, "--data", text)]
    commands += [("translate", TRANSLATION, text), ("evaluate", TRANSLATION, "--data", text, "--data-target", text)]
    commands += [
        ("classify", RESERVOIR, series),
        ("evaluate", RESERVOIR, "--data", series, "--plot", tmp_path / "c.png"),
    ]
    program = f"""
import io, sys
from tattention_cli.main import main
sys.stdin = io.StringIO("hello")
for command in {[list(map(str, command)) for command in commands]}:
    assert main(command) == 0, command
{LIGHT}"""
    printed = python("-c", program, cwd=ROOT)
    assert all(word in printed for word in ("bits per byte", "bleu", "accuracy"))


def test_the_light_requirements_are_what_the_runtime_imports(tmp_path):
    """Every other installed package is hidden from the program."""
    listed = [line for line in (ROOT / "requirements-runtime.txt").read_text().splitlines() if line[0] != "#"]
    wanted = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in listed}
    for name in wanted:
        for path in Path(importlib.util.find_spec(name).origin).parents[1].glob(f"{name}*"):
            (tmp_path / path.name).symlink_to(path)
    (texts := tmp_path / "texts.txt").write_text("a cat\n")
    np.savez(rows := tmp_path / "series.npz", x=np.ones((2, 5, 2)))
    commands = [("generate", LANGUAGE), ("chat", LANGUAGE), ("translate", TRANSLATION, texts)]
    commands += [("classify", RESERVOIR, rows)]
    for index, time in enumerate(("0.{}", "12:00:0{}.5", "2024-03-0{}", "2024-03-01T12:00:0{}.25+01:00")):
        steps = [f"{name},{time.format(step)},{step * 7 % 5},{step % 3}" for name in "ab" for step in range(1, 9)]
        (table := tmp_path / f"steps{index}.csv").write_text("\n".join(["id,time,x,y", *steps]))
        commands += [("classify", RESERVOIR, table), ("classify", RESERVOIR, table, "--window", 4)]
    program = f"""
import importlib.metadata, io, sys
sys.path[:0] = {[str(ROOT), str(tmp_path)]}
importlib.metadata.version = str
import tattention_runtime.errors
assert "numpy" not in sys.modules
from tattention_cli.main import main
from tattention_runtime import ExportedModel
sys.stdin = io.StringIO("hello")
for command in {[list(map(str, command)) for command in commands]}:
    assert main(command) == 0, command
assert ExportedModel({str(RESERVOIR)!r}).classify([[[1, 2]]])[0]["label"] in "abc"
assert {wanted} <= sys.modules.keys()"""
    python("-S", "-c", program, cwd=tmp_path)


def test_typed_markers_stay_text_and_threads_share_a_model():
    model = ExportedModel(LANGUAGE)
    plain, typed = (
        model._prompter.template.prompt([{"role": "user", "content": text}]) for text in ("a", "a<|endoftext|>")
    )
    end = model.description["separator_id"]
    assert typed.count(end) == plain.count(end) == 1
    assert end not in model._tokenizer.encode("<|endoftext|>")
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda seed: model.generate("a", 60, seed=seed), [1, 2, 1, 2]))
    assert texts[0] == texts[2] != texts[1] == texts[3]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 4, 1.0), (2.0, 6, 0.7), (1.0, 99, 0.0)]
)
def test_sampling_draws_as_transformers_does(temperature, top_k, top_p):
    logits = torch.randn(1, 9, generator=torch.Generator().manual_seed(0))
    choose, scores = Sampler(temperature, top_k, top_p, seed=0), logits
    for warp in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 9), TopPLogitsWarper(top_p):
        scores = warp(None, scores)
    shares = np.bincount([choose(logits[0].numpy()) for _ in range(3000)], minlength=9) / 3000
    assert_allclose(shares, scores[0].softmax(0), atol=0.03)
    assert (shares > 0).tolist() == scores[0].isfinite().tolist()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("export.json", '{"format_version": 2}', "upgrade tattention"),
        ("export.json", '{"format_version": 1, "kind": "language"}', "damaged"),
        ("export.json", '{"format_ver', "damaged"),
        ("model.onnx", "", "model.onnx"),
        ("tokenizer.json", "{", "tokenizer.json"),
    ],
)
def test_a_damaged_or_newer_folder_gets_one_line(file, content, cause, tmp_path):
    (shutil.copytree(LANGUAGE, tmp_path / "copy") / file).write_text(content)
    assert_refused(run("generate", tmp_path / "copy"), cause)


@pytest.fixture
def sealed(tmp_path):
    """A copy of the language model with checksums, as it would be exported today."""
    folder = shutil.copytree(LANGUAGE, tmp_path / "sealed", ignore=shutil.ignore_patterns("ex*.json"))
    write_description(folder, json.loads((LANGUAGE / "export.json").read_text(encoding="utf-8")))
    return folder


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.onnx", lambda data: data[:-3000] + bytes(64) + data[-2936:]),
        ("model.onnx", None),
        ("tokenizer.json", lambda data: data.replace(b'"a":', b'"\\u8336":')),
        ("export.json", lambda data: data.replace(b'"separator_id": 0', b'"separator_id": 1')),
    ],
)
def test_a_file_that_changed_is_named(file, damage, sealed):
    path = sealed / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(run("generate", sealed), f"{file}: damaged")


def test_the_line_endings_that_git_gives_are_no_damage(sealed):
    for path in sealed.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert run("generate", sealed, *GREEDY).out == expected(LANGUAGE)["greedy"]


@pytest.mark.parametrize(
    ("folder", "damage"),
    [
        (LANGUAGE, lambda about: about["graphs"]["model"].pop("state")),
        (LANGUAGE, lambda about: about["graphs"]["model"]["state"].popitem()),
        (LANGUAGE, lambda about: about["tokenizer"].update(special_ids=[7])),
        (LANGUAGE, lambda about: about.update(context_length=None)),
        (TRANSLATION, lambda about: about["graphs"].pop("encoder")),
        (TRANSLATION, lambda about: about["graphs"]["encoder"].update(file="decoder.onnx")),
        (RESERVOIR, lambda about: about["labels"].pop()),
    ],
)
def test_without_checksums_parts_that_do_not_fit_are_refused(folder, damage, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "export.json"
    damage(about := json.loads(path.read_text(encoding="utf-8")))
    path.write_text(json.dumps(about))
    with pytest.raises(ValueError, match="damaged"):
        ExportedModel(path.parent)


def test_without_checksums_a_larger_tokenizer_is_refused(tmp_path):
    tokenizer = Tokenizer.from_file(path := str(shutil.copytree(LANGUAGE, tmp_path / "copy") / "tokenizer.json"))
    tokenizer.add_tokens(["another"])
    tokenizer.save(path)
    assert_refused(run("generate", tmp_path / "copy"), "only 264 tokens")


def test_a_model_pickles_for_a_process_in_another_folder(sealed, monkeypatch):
    monkeypatch.chdir(sealed.parent)
    model = ExportedModel(sealed.name, threads=1)
    text = model.generate([{"role": "user", "content": "a"}], 9, seed=0)
    monkeypatch.chdir(ROOT)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(model.generate, [{"role": "user", "content": "a"}], 9, seed=0).result() == text
    shutil.copy(LANGUAGE / "export.json", sealed)
    with pytest.raises(ValueError, match="another export"):
        pickle.loads(pickle.dumps(model))


def test_a_users_own_export_json_leaves_a_checkpoint_a_checkpoint(trained, tmp_path):
    (shutil.copytree(trained[0], tmp_path / "copy") / "export.json").write_text("[]")
    assert not is_exported(tmp_path / "copy")
    assert run("generate", tmp_path / "copy", *GREEDY) == run("generate", trained[0], *GREEDY)


def test_mistakes_are_named():
    assert_refused(run("generate", TRANSLATION), "a translation model")
    assert_refused(run("classify", LANGUAGE, "-"), "a language model")
    assert_refused(run("generate", LANGUAGE, "--device", "cuda"), "runs on the CPU")
    for call, cause in [
        (lambda: ExportedModel(ROOT), "not an exported model"),
        (lambda: ExportedModel(LANGUAGE).logits([-1]), "whole numbers from 0"),
        (lambda: ExportedModel(LANGUAGE).generate(["hello"]), "messages like"),
        (lambda: ExportedModel(TRANSLATION).translate("a cat"), "a list of texts"),
        (lambda: ExportedModel(TRANSLATION).translate(pd.DataFrame({"text": ["a cat"]})), "a list of texts"),
        (lambda: ExportedModel(LANGUAGE).generate([{"role": "User", "content": "hi"}]), "unknown role 'User'"),
        (lambda: ExportedModel(RESERVOIR).classify(np.ones((5, 1))), "this is one series"),
        (lambda: ExportedModel(RESERVOIR).classify([np.ones((2, 5))]), r"\[time, 2\]"),
        (lambda: ExportedModel(RESERVOIR).classify([np.full((5, 2), np.nan)]), "every value is missing"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_javascript_example():
    if not (shutil.which("node") and (ROOT / "examples" / "node_modules" / "onnxruntime-node").is_dir()):
        pytest.skip("needs node, and in examples/: npm install onnxruntime-node @huggingface/tokenizers")
    command = "node", ROOT / "examples" / "generate.mjs", LANGUAGE, "the cat", "12"
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert printed.rstrip("\ufffd\n") == expected(LANGUAGE)["greedy"].rstrip("\ufffd\n")  # of a character cut short


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "seed must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": None}, "max_new_tokens must be a whole number"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"stop": ["a", ""]}, "none may be empty"),
        ({"stop": 7}, "stop must be a text"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"temperature": None}, "need temperature"),
        ({"prompt": "a\ud800"}, "not valid text"),
        ({"prompt": [{"role": "user", "content": "a\ud802"}]}, "not valid text"),
    ],
)
def test_a_programs_mistake_is_named_before_the_first_piece(options, cause):
    with pytest.raises(ValueError, match=cause):
        ExportedModel(LANGUAGE).stream(**options)


def test_any_whole_number_counts_and_a_translation_is_checked_alike():
    language, translation = ExportedModel(LANGUAGE), ExportedModel(TRANSLATION)
    assert language.generate("a", 5.0, top_k=3.0, seed=np.int8(1)) == language.generate("a", 5, top_k=3, seed=1)
    with pytest.raises(ValueError, match="not valid text"):
        translation.translate(["a\udcff"])
    with pytest.raises(ValueError, match="num_beams must be a whole number"):
        translation.translate(["a"], 1.5)

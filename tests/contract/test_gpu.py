"""The same answers on a GPU as on a CPU."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention import Shampoo
from modeling_tattention.models.mixers.t_attention import BASES
from tests.contract.models import (
    ADDITIONS,
    SEQ2SEQ_MODELS,
    build,
    build_seq2seq,
    every_model,
    every_variant,
    gradients,
    tokens,
)
from tests.models.t_attention.reference import assert_mixer_matches_reference
from tests.models.t_attention.test_compiled import fused
from tests.models.wiener.reference import assert_scores_match_reference
from tests.models.wiener.test_wiener import FORMS
from tests.support.command import run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MASK = torch.tensor([[1] * 9, [0, 0, 1, 1, 0, 1, 1, 1, 1], [0] * 9])
LAYOUTS = {
    "plain": {},
    "padded": {"attention_mask": MASK},
    "packed": {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]])},
}


@pytest.fixture(autouse=True)
def _real_gpu(monkeypatch):
    monkeypatch.setattr("modeling_tattention.training.devices.torch", torch)


@contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("basis", BASES)
def test_the_fused_mixer_follows_its_equations(basis):
    assert_mixer_matches_reference({"basis": basis}, 1e-4, torch.float32, "cuda", prepare=fused)


@every_variant
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.03)])
def test_logits_and_gradients_agree_with_float64(settings, layout, autocast, tolerance):
    is_real = layout.get("attention_mask", torch.ones(3, 9)).bool()

    def results(model):
        inputs = {name: value.to(model.device) for name, value in {"input_ids": tokens(3, 9), **layout}.items()}
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            logits = model(**inputs).logits.cpu()
        assert logits.isfinite().all()
        real = logits[is_real].double()
        return real, torch.cat([grad.flatten().cpu() for grad in gradients(model, real.square().mean()).values()])

    if settings.get("basis") == "morlet" and autocast is torch.bfloat16:
        # Its finest wavelets turn by 20 radians per unit of z, so the rounding of z itself moves their gradients.
        tolerance = 0.2
    exact = results(build(settings, dtype=torch.float64))
    for actual, expected in zip(results(build(settings).cuda()), exact, strict=True):
        assert (actual - expected).norm() / expected.norm() < tolerance


def full_step(dtype, device):
    """Returns a function that gives the gradients of a step of the default run's sizes, with many programs at once."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "sliding_window": 128, "match_reach": 32_768}
    model, ids = build(ADDITIONS | sizes, dtype=dtype, use_cache=False).to(device).train(), tokens(12, 32_768 + 128)
    earlier, own = (part.contiguous().to(device) for part in ids.split(32_768, dim=1))
    return lambda: gradients(model, model(own, labels=own, earlier_ids=earlier, skip_logits=True).loss)


def test_a_step_of_full_size_agrees_with_float64():
    actual, expected = full_step(torch.float32, "cuda")(), full_step(torch.float64, "cpu")()
    for name, exact in expected.items():
        assert (actual[name].cpu() - exact).norm() <= 1e-3 * exact.norm(), name


def test_a_step_never_makes_the_host_wait():
    step = full_step(torch.float32, "cuda")
    with torch.autocast("cuda", torch.float16):
        step()
        with waiting_forbidden():
            step()


@every_model
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generation_agrees_with_the_cpu(settings, options):
    """On a GPU, `generate` compiles the decoding step for a static cache by itself."""
    torch.compiler.reset()

    def logits(model):
        inputs = {"input_ids": tokens(2, 9).to(model.device), "attention_mask": MASK[:2].to(model.device)}
        output = model.generate(**inputs, **options, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
        return torch.stack(output.logits).cpu()

    model = build(settings, pad_token_id=0, tie_word_embeddings=False)
    assert_close(logits(model), logits(model.cuda()), atol=1e-4, rtol=1e-4)


def test_shampoo_takes_the_steps_that_it_takes_on_the_cpu():
    def trained(model):
        optimizer, ids = Shampoo(model), tokens(4, 24).to(model.device)
        for _ in range(3):
            gradients(model, model(ids, labels=ids).loss)
            optimizer.step()
        return model.cpu().state_dict()

    assert_close(trained(build(ADDITIONS).cuda()), trained(build(ADDITIONS)), atol=2e-4, rtol=0)


def test_shampoo_never_makes_the_host_wait():
    model = build(ADDITIONS).cuda()
    optimizer, ids = Shampoo(model), tokens(4, 24).cuda()
    gradients(model, model(ids, labels=ids).loss)
    optimizer.step()
    with waiting_forbidden():
        for _ in range(21):
            optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("layout", ["causal", "cross", "masked"])
def test_wiener_attention_matches_the_reference(form, layout):
    assert_scores_match_reference(form, layout, 1e-3, torch.float32, "cuda", length=130)


def test_default_wiener_attention_runs_on_the_flash_kernel():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert_scores_match_reference({}, "causal", 0.03, torch.bfloat16, "cuda", False, first_position=16_380)


@pytest.mark.parametrize("settings", SEQ2SEQ_MODELS.values(), ids=SEQ2SEQ_MODELS)
def test_translation_agrees_with_the_cpu(settings):
    torch.compiler.reset()

    def results(model):
        ids, mask = tokens(2, 9).to(model.device), MASK[:2].to(model.device)
        generated = [
            model.generate(ids, attention_mask=mask, max_new_tokens=5, **options).cpu()
            for options in ({"num_beams": 2}, {"cache_implementation": "static"})
        ]
        return generated, [grad.cpu() for grad in gradients(model, model(ids, mask, labels=ids).loss).values()]

    assert_close(results(build_seq2seq(settings).cuda()), results(build_seq2seq(settings)), atol=1e-4, rtol=1e-3)


def test_the_commands_train_compiled_evaluate_and_generate(corpus, tmp_path):
    options = "--device", "cuda", "--max-steps", 150, "--set", "data.context_length=32", "training.torch_compile=true"
    outcome = run("train", "lm", "--train", corpus, "--output", tmp_path, *options)
    assert "on cuda" in outcome.err
    assert "compiling the model" in outcome.err
    scores = json.loads(run("evaluate", tmp_path, "--data", corpus, "--json", "--device", "cuda").out)
    assert scores["bits_per_byte"] < 0.2
    greedy = "--prompt", "the cat", "--temperature", 0, "--device", "cuda"
    assert "the cat sat on the mat." in run("generate", tmp_path, *greedy).out


@pytest.mark.parametrize("length", [("--max-steps", 50), ("--max-time", "16s")], ids=["trial", "dial"])
def test_the_default_run_tries_both_devices_and_learns(length, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_tattention.training.placement.cached_assets_path", lambda *_: tmp_path)
    monkeypatch.setattr("modeling_tattention.training.placement.LONG_WORK", 0)
    outcome = run("train", "lm", "--train", corpus, "--output", tmp_path / "run", *length, "--json")
    assert "since in a trial" in outcome.err
    assert json.loads(outcome.out)["bits_per_byte"] < 0.5

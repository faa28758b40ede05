"""The shared model test's twelve lines, for the encoder-decoder."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    EncoderDecoderCache,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    StaticCache,
)

from modeling_tattention import WienerLoss, WienerModel, WienerSeq2Seq, wiener_similarity
from tests.contract.models import SEQ2SEQ_MODELS, SEQ2SEQ_VARIANTS, VOCAB, build_seq2seq, gradients, tokens
from tests.support.contract import STRATEGIES, assert_same, assert_same_generation, generate, padded_batch

every_model = pytest.mark.parametrize("settings", SEQ2SEQ_MODELS.values(), ids=SEQ2SEQ_MODELS)
ALL = SEQ2SEQ_MODELS | SEQ2SEQ_VARIANTS
every_variant = pytest.mark.parametrize("settings", ALL.values(), ids=ALL)

SOURCE, TARGET = tokens(8, 6), tokens(8, 7, seed=2)
MASK = (torch.arange(6) < torch.tensor([6, 3, 5, 2, 6, 6, 4, 1])[:, None]).long()
LABELS = TARGET.masked_fill(torch.arange(7) >= torch.tensor([7, 2, 5, 7, 3, 6, 4, 7])[:, None], -100)
EXAMPLES = [{"input_ids": i, "attention_mask": m, "labels": y} for i, m, y in zip(SOURCE, MASK, LABELS, strict=True)]


@pytest.fixture
def exact(settings):
    with torch.no_grad():
        yield build_seq2seq(settings, dtype=torch.float64)


def logits(model, source=SOURCE, target=TARGET, **inputs):
    return model(source, decoder_input_ids=target, **inputs).logits


def trainer_for(model, folder, compute_metrics=None, **options):
    args = Seq2SeqTrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **options)
    return Seq2SeqTrainer(model, args, train_dataset=EXAMPLES, compute_metrics=compute_metrics)


@every_variant
def test_logits_depend_on_the_whole_source_and_on_no_later_token_or_other_row(exact):
    before = logits(exact)
    for step in range(1, 7):
        after = logits(exact, target=TARGET.index_fill(1, torch.tensor(step), 0))
        assert_same(after[:, :step], before[:, :step])
    changed_source = SOURCE.index_fill(1, torch.tensor(5), 0)
    assert (logits(exact, changed_source) - before)[:, 0].abs().max() > 1e-3
    assert (exact.get_encoder()(changed_source)[0] - exact.get_encoder()(SOURCE)[0])[:, 0].abs().max() > 1e-3
    assert_same(logits(exact, SOURCE[2:3], TARGET[2:3]), before[2:3])


@every_variant
def test_one_pass_equals_any_split_with_a_warm_cache(exact):
    whole, config = logits(exact, attention_mask=MASK, use_cache=False), exact.config
    for cuts, static in itertools.product([range(1, 7), [1], [4], [2, 5]], [False, True]):
        cache = EncoderDecoderCache(*(StaticCache(config, 9) if static else DynamicCache() for _ in range(2)))
        parts = [
            logits(exact, target=part, attention_mask=MASK, cache=cache) for part in TARGET.tensor_split([*cuts], 1)
        ]
        assert cache.get_seq_length() == 7
        assert_same(torch.cat(parts, dim=1), whole)


@every_variant
@pytest.mark.parametrize("filler", [0, -100])
def test_padding_on_either_side_changes_nothing(exact, filler):
    text, padded, mask = padded_batch(filler)
    expected = logits(exact, text, text.flip(0))
    for rows in (slice(None), *(slice(row, row + 1) for row in range(len(mask)))):
        masks = {"attention_mask": mask[rows], "decoder_attention_mask": mask.flip(0)[rows]}
        actual = logits(exact, padded[rows], padded.flip(0)[rows], **masks)
        assert_same(actual[masks["decoder_attention_mask"].bool()], expected[rows].flatten(0, 1))


@every_variant
def test_a_fully_padded_row_gives_no_nan(settings):
    model, mask = build_seq2seq(settings), torch.tensor([[0] * 6, [1] * 6])
    output = logits(model, SOURCE[:2], SOURCE[:2], attention_mask=mask, decoder_attention_mask=mask)
    assert output.isfinite().all()
    assert all(gradient.isfinite().all() for gradient in gradients(model, output[1].sum()).values())


@torch.no_grad()
def test_a_single_step_treats_a_fully_padded_source_as_a_longer_pass_does():
    model, mask = build_seq2seq({}), torch.tensor([[0] * 6, [1] * 6])
    step, whole = (logits(model, SOURCE[:2], TARGET[:2, :length], attention_mask=mask) for length in (1, 3))
    assert_close(step, whole[:, :1], atol=1e-4, rtol=1e-4)


@every_variant
def test_packed_pairs_do_not_see_each_other(exact):
    pairs = zip(SOURCE.split([2, 1, 3], 1), TARGET.split([1, 4, 2], 1), strict=True)
    expected = torch.cat([exact(source, labels=target).logits for source, target in pairs], dim=1)
    positions = {
        "position_ids": torch.tensor([[0, 1, 0, 0, 1, 2]]),
        "decoder_position_ids": torch.tensor([[0, 0, 1, 2, 3, 0, 1]]),
    }
    assert_same(exact(SOURCE, labels=TARGET, **positions).logits, expected)
    assert_same(logits(exact, target=exact.prepare_decoder_input_ids_from_labels(TARGET), **positions), expected)
    for name, value in positions.items():
        with pytest.raises(ValueError, match="equally many packed documents"):
            logits(exact, **{name: value})


@every_model
@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
def test_cached_generation_equals_uncached(settings, strategy, cache_implementation):
    model = build_seq2seq(settings, dtype=torch.float64)
    options = {"attention_mask": MASK[:2], "output_scores": True, **strategy}
    cached = generate(model, SOURCE[:2], cache_implementation=cache_implementation, **options)
    assert cached.cache.get_seq_length() == 8
    assert_same_generation(cached, generate(model, SOURCE[:2], use_cache=False, **options))


@every_model
def test_assisted_decoding_and_generation_from_embeddings(settings):
    model, assistant = (build_seq2seq(settings, seed=seed, dtype=torch.float64) for seed in (0, 1))
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    expected = generate(model, SOURCE[:1], use_cache=False)
    assert_same_generation(generate(model, SOURCE[:1], assistant_model=assistant), expected)
    assert_same_generation(generate(model, inputs_embeds=model.get_input_embeddings()(SOURCE[:1])), expected)


@every_variant
@pytest.mark.parametrize(("auto_class", "head"), [(AutoModel, WienerModel), (AutoModelForSeq2SeqLM, WienerSeq2Seq)])
def test_save_and_load_restore_everything(settings, auto_class, head, tmp_path):
    model = build_seq2seq(settings, head)
    model.save_pretrained(tmp_path)
    backend = model.config._attn_implementation
    loaded, report = auto_class.from_pretrained(tmp_path, output_loading_info=True, attn_implementation=backend)
    assert not any(report.values())
    assert_close(dict(loaded.named_parameters()), dict(model.named_parameters()), atol=0, rtol=0)
    assert torch.equal(loaded(SOURCE, decoder_input_ids=TARGET)[0], model(SOURCE, decoder_input_ids=TARGET)[0])


@every_model
def test_accumulation_equals_one_large_batch(settings, tmp_path):
    def after_one_step(batch, accumulation):
        model = build_seq2seq(settings)
        options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "max_steps": 1}
        options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer_for(model, tmp_path, **options).train()
        return model.state_dict()

    whole = after_one_step(8, 1)
    assert not torch.allclose(whole["model.encoder.norm.weight"], build_seq2seq(settings).model.encoder.norm.weight)
    assert_close(after_one_step(2, 4), whole)


@every_variant
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_every_weight_gets_the_same_gradient_with_checkpointing_as_with_the_cache(settings, use_reentrant):
    model = build_seq2seq(settings, dtype=torch.float64).train()
    expected = gradients(model, model(SOURCE, MASK, labels=LABELS, use_cache=True).loss)
    assert all(gradient.abs().max() > 0 for gradient in expected.values())
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert all(block.gradient_checkpointing for block in (*model.model.encoder.layers, *model.model.decoder.layers))
    assert_close(gradients(model, model(SOURCE, MASK, labels=LABELS).loss), expected)


@every_variant
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.03)])
@pytest.mark.parametrize("scale", [1.0, 3e3])
@torch.no_grad()
def test_half_precision_stays_near_fp32(settings, dtype, tolerance, scale):
    half = build_seq2seq(settings, dtype=dtype)
    embeddings = half.get_input_embeddings()(tokens(1, 300)) * scale
    actual = half(inputs_embeds=embeddings, decoder_inputs_embeds=embeddings).logits
    expected = copy.deepcopy(half).float()(inputs_embeds=embeddings.float(), decoder_inputs_embeds=embeddings.float())
    assert actual.isfinite().all()
    assert (actual - expected.logits).norm() / expected.logits.norm() < tolerance


@pytest.mark.parametrize("settings", [*SEQ2SEQ_MODELS.values(), SEQ2SEQ_VARIANTS["untied"]], ids=str)
def test_resize_token_embeddings(settings, tmp_path):
    model = build_seq2seq(settings)
    before = logits(model)
    model.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    model.save_pretrained(tmp_path)
    for resized in (model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path)):
        assert (resized.lm_head.weight is resized.get_input_embeddings().weight) == model.config.tie_word_embeddings
        assert_close(logits(resized)[..., :VOCAB], before)
        assert resized(SOURCE + 5, labels=TARGET + 5).loss.isfinite()


@every_model
def test_hidden_states_and_attentions(settings):
    model = build_seq2seq(settings, dtype=torch.float64)
    expected = logits(model, attention_mask=MASK)
    model.set_attn_implementation("eager")
    output = model(SOURCE, MASK, TARGET, output_hidden_states=True, output_attentions=True)
    assert_close(output.logits, expected)
    assert (len(output.encoder_hidden_states), len(output.decoder_hidden_states)) == (2, 3)
    assert_close(output.encoder_hidden_states[-1], output.encoder_last_hidden_state)
    real_source, earlier = MASK.bool()[:, None, None], torch.ones(7, 7, dtype=torch.bool).tril()
    for kind, depth, allowed in (("encoder", 1, real_source), ("cross", 2, real_source), ("decoder", 2, earlier)):
        weights = torch.stack(output[f"{kind}_attentions"])
        assert len(weights) == depth
        assert_close(weights.sum(-1), torch.ones_like(weights[..., 0]))
        assert torch.equal(weights > 0, allowed.expand_as(weights))


@every_model
def test_a_training_step_traces_whole_and_agrees_with_eager(settings):
    torch.compiler.reset()
    model = build_seq2seq(settings | {"decoder_layers": 1}, dtype=torch.float64).train()
    expected = model(SOURCE, MASK, labels=LABELS)
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(SOURCE, MASK, labels=LABELS)
    assert_close(actual.logits, expected.logits)
    assert_close(gradients(model, actual.loss), gradients(model, expected.loss))


def test_new_batch_sizes_and_lengths_need_no_new_graph():
    torch.compiler.reset()
    model, graphs = build_seq2seq({"decoder_layers": 1, "use_cache": False}).train(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for batch, source_length, target_length in (2, 5, 6), (3, 9, 7), (4, 17, 17), (2, 3, 40), (7, 30, 2):
        source, labels = tokens(batch, source_length), tokens(batch, target_length)
        mask = (source > 5).long()
        assert_close(compiled(source, mask, labels=labels).loss, model(source, mask, labels=labels).loss)
    assert len(graphs) == 2  # the first shapes, and then one for all


@torch.no_grad()
def test_decoding_with_a_static_cache_compiles_once_and_agrees_with_eager():
    torch.compiler.reset()
    model, graphs = build_seq2seq({"decoder_layers": 1}), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache = EncoderDecoderCache(StaticCache(model.config, 9), StaticCache(model.config, 9))
    inputs = {"attention_mask": MASK, "encoder_outputs": model.get_encoder()(SOURCE, MASK), "cache": cache}
    steps = [
        logits(compiled if step else model, None, TARGET[:, step, None].clone(), **inputs)  # eager fills the cache
        for step in range(7)
    ]
    assert_close(torch.cat(steps, dim=1), logits(model, attention_mask=MASK), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@every_model
def test_autocast_trains_and_decodes_near_fp32(settings):
    model = build_seq2seq(settings)

    def results():
        loss = model(SOURCE, MASK, labels=LABELS).loss
        with torch.no_grad():
            step = logits(model, target=TARGET[:, :1], attention_mask=MASK)
        return step.float(), torch.cat([gradient.flatten() for gradient in gradients(model, loss).values()])

    with torch.autocast("cpu", torch.bfloat16):
        actual = results()
    for ours, expected in zip(actual, results(), strict=True):
        assert (ours - expected).norm() / expected.norm() < 0.08


@every_model
def test_trainer_evaluates_and_predicts_with_beams(settings, tmp_path):
    model = build_seq2seq(settings)
    options = {"predict_with_generate": True, "generation_num_beams": 2, "generation_max_length": 20, "use_cache": True}
    result = trainer_for(model, tmp_path, lambda found: {"rows": len(found.predictions)}, **options).predict(EXAMPLES)
    assert result.metrics["test_rows"] == 8
    assert result.metrics["test_loss"] == pytest.approx(model(SOURCE, MASK, labels=LABELS).loss.item(), abs=1e-5)
    assert (
        result.predictions.tolist() == model.generate(SOURCE, attention_mask=MASK, num_beams=2, max_length=20).tolist()
    )


def test_the_loss_has_no_shift_with_or_without_label_smoothing(tmp_path):
    model = build_seq2seq({})
    decoder_input_ids = model.prepare_decoder_input_ids_from_labels(LABELS)
    assert decoder_input_ids[0].tolist() == [0, *TARGET[0, :-1].tolist()]
    scores = logits(model, target=decoder_input_ids).transpose(1, 2)
    for smoothing in (0.0, 0.1):
        inputs = {"input_ids": SOURCE, "decoder_input_ids": decoder_input_ids, "labels": LABELS}
        loss = trainer_for(model, tmp_path, label_smoothing_factor=smoothing).compute_loss(model, inputs)
        assert_close(loss, torch.nn.functional.cross_entropy(scores, LABELS, label_smoothing=smoothing))


@pytest.mark.parametrize("objective", ["wiener", "both"])
def test_label_smoothing_cannot_replace_the_wiener_loss(objective, tmp_path):
    model = build_seq2seq({"objective": objective}).train()
    inputs = {"input_ids": SOURCE, "decoder_input_ids": TARGET, "labels": LABELS}
    loss = trainer_for(model, tmp_path, label_smoothing_factor=0.1).compute_loss(model, inputs)
    with pytest.raises(RuntimeError, match="label smoothing"):
        loss.backward()


def test_the_wiener_objectives_by_hand():
    plain, alone, both = (
        build_seq2seq({"objective": name, "wiener_loss_weight": 3}) for name in ("cross_entropy", "wiener", "both")
    )
    hidden = plain.model(SOURCE, None, plain.prepare_decoder_input_ids_from_labels(TARGET))[0]
    hidden, table = (x / x.square().mean(-1, keepdim=True).sqrt() for x in (hidden, plain.lm_head.weight))
    distance = WienerLoss(filter_scale=1, eps=32)(hidden, table[TARGET])
    output = alone(SOURCE, labels=TARGET)
    assert_close(output.loss, 3 * distance)
    assert_close(both(SOURCE, labels=TARGET).loss, plain(SOURCE, labels=TARGET).loss + 3 * distance)
    assert torch.equal(output.logits.argmax(-1), wiener_similarity(hidden, table, 32, filter_scale=1).argmin(-1))

    only_a_target = torch.full((8, 1), VOCAB - 1)
    pull = gradients(alone, alone(SOURCE % 5, labels=only_a_target).loss)["model.encoder.embed_tokens.weight"]
    assert not pull[VOCAB - 1].any(), "a target must not be pulled towards the output, or all would collapse"

"""The run that swaps layers: it chooses them, fits them one by one, and then distils the model as a whole."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments, set_seed

from modeling_tattention.data.tokenizer import load_tokenizer, pad_on_the_left
from modeling_tattention.models.mixers.t_attention import TAttentionMixer
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.tasks.conversion.distillation import DistillationTrainer, WindowBatches, compare
from modeling_tattention.tasks.conversion.fitting import fit_layers
from modeling_tattention.tasks.conversion.llama import load_llama, read_llama_config
from modeling_tattention.tasks.conversion.selection import cheapest_layers
from modeling_tattention.tasks.conversion.student import build_student, swapped_config
from modeling_tattention.tasks.lm.data import TextData, fingerprint
from modeling_tattention.tasks.lm.opening import with_opener
from modeling_tattention.tasks.lm.train import MAX_DEFAULT_EPOCHS
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.compilation import compiled_if_worthwhile
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run
from tattention_runtime.data.text.windows import TrainingWindows
from tattention_runtime.errors import InputError
from tattention_runtime.lm_scoring import encode_enough

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 512
# The samples, in tokens: two of the training text, and one of the validation text.
SELECTION_TOKENS = 2048
FITTING_TOKENS = 16_384
VALIDATION_TOKENS = 4096


@dataclass(kw_only=True)
class SwapData(TextData):
    """The `data` section of a conversion's recipe. It also records what is converted, so that a run can be resumed."""

    original: str
    mixer: str = TAttentionMixer.name
    layers: list[int] = field(default_factory=list)
    cheapest: int | None = None


def swap_layers(run: Run) -> dict[str, Any]:
    args, data = run.args, SwapData(**checked_options("data", run.recipe.data, SwapData))
    original = read_llama_config(data.original)
    _check_request(data, args, original, run.recipe.model)

    train_text, eval_text = data.read()
    run = run.on_data(fingerprint(train_text, eval_text))
    tokenizer = load_tokenizer(data.original)
    pad_on_the_left(tokenizer)
    length = data.context_length or min(DEFAULT_CONTEXT_LENGTH, original.max_position_embeddings)
    run, opener = with_opener(run, tokenizer)
    train_tokens = encode_enough(train_text, tokenizer, opener, at_least=length + 1)
    eval_tokens = encode_enough(eval_text, tokenizer, opener, at_least=1)
    if (highest := int(max(train_tokens.max(), eval_tokens.max()))) >= original.vocab_size:
        raise InputError(f"the tokenizer gives the id {highest}, but the model has only {original.vocab_size} tokens")
    batches = WindowBatches(tokenizer, length)
    validation = batches.sample(eval_tokens, VALIDATION_TOKENS)
    windows = TrainingWindows(
        train_tokens, length, args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    )
    run = run.planned(len(windows), MAX_DEFAULT_EPOCHS)

    # In fp32, since small updates vanish in 16-bit weights.
    teacher = load_llama(data.original, original).to(args.device, torch.float32).requires_grad_(False)
    # Cached casts would go stale, as fitting changes weights inside this context.
    precision = torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16, cache_enabled=False)
    layers = data.layers
    if data.cheapest and not layers:
        with precision:
            layers = sorted(cheapest_layers(teacher, batches.inputs(train_tokens, SELECTION_TOKENS), data.cheapest))
        run = run.amended(data={"layers": layers})
    set_seed(args.seed)
    student = build_student(teacher, swapped_config(teacher.config, layers, data.mixer, run.recipe.model), layers)
    with reported_as("training"):
        trainer = DistillationTrainer(
            teacher,
            student,
            run.args,
            data_collator=batches,
            train_dataset=windows,
            eval_dataset=validation,
            callbacks=[OnEpochBegin(windows.cut_for_epoch)],
        )
    logger.info(
        "%s: %s tokens; swapping layers %s to %s, with %s weights to train; %s steps on %s",
        *(train_text.name, f"{len(train_tokens):,}", layers, data.mixer),
        *(f"{student.num_parameters(only_trainable=True):,}", f"{run.steps:,}", args.device.type),
    )
    if run.checkpoint is None:
        with precision:
            fit_layers(teacher, student, layers, batches.inputs(train_tokens, FITTING_TOKENS))
    compiled = compiled_if_worthwhile(trainer, run.steps, run.recipe.training.get("torch_compile"))
    run.train(trainer, tokenizer, compiled)
    with precision:
        scores = compare(teacher, student, (batches([window]) for window in validation))
    return run.report({"layers": layers, "weights": student.num_parameters()} | scores)


def _check_request(
    data: SwapData, args: TrainingArguments, original: TAttentionConfig, fields: Mapping[str, Any]
) -> None:
    depth = original.num_hidden_layers
    if outside := [layer for layer in data.layers if not 0 <= layer < depth]:
        raise InputError(f"--layers {outside[0]}: the model's layers are 0 to {depth - 1}")
    if (data.cheapest or 0) > depth:
        raise InputError(f"--cheapest {data.cheapest}: the model has only {depth} layers")
    swapped_config(original, data.layers or [0], data.mixer, fields)
    if data.train is None:
        raise InputError("swapped layers must be distilled: name a text with --train")
    if data.tokenizer is not None:
        raise InputError("data.tokenizer cannot be set: a converted model keeps its own")
    if args.label_smoothing_factor:
        raise InputError("training.label_smoothing_factor does not apply: the targets are the original's predictions")

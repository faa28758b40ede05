"""The models of a comparison, each described by a complete recipe."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.models.t_attention.configuration import MIXERS, TAttentionConfig
from modeling_tattention.training.run import complete_recipe
from tattention_runtime.errors import InputError

REFERENCE, OURS, CONTROL = "llama", "tattention", "dot_product"
# Llama at these sizes ends equally well at the rates 1.5e-3 and 3e-3.
REFERENCE_RECIPE = Recipe(base="lm-adamw", training={"learning_rate": 2e-3, "bf16": False})
SHARED = ("vocab_size", "max_position_embeddings")  # unless a model has its own
SIZES = (*SHARED, "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SET_BY_THE_COMPARISON = ("max_steps", "num_train_epochs", "max_time", "patience", "seed", "torch_compile")


def contenders(ours: Recipe, reference: Recipe, mixers: Sequence[str], recipes: Sequence[str]) -> dict[str, Recipe]:
    """`ours` and `reference` are what the user changes in each. Of the reference's config, Llama takes the sizes."""
    shared = Recipe(model={name: ours.model[name] for name in SHARED if name in ours.model})
    plain = REFERENCE_RECIPE.overridden_by(reference)
    requested = {REFERENCE: shared.overridden_by(plain), OURS: ours}
    for mixer in (CONTROL, *mixers):
        # Attention with matrices gets the kernel that T-Attention has.
        kernel = {"temporal_kernel": 3} if mixer in MIXERS and MIXERS[mixer].default_temporal_kernel == 1 else {}
        requested[mixer] = Recipe(model=kernel).overridden_by(ours).overridden_by(Recipe(model={"mixers": mixer}))
    for source in recipes:
        name, recipe = Path(source).stem, load_recipe(source, "lm")
        if name in requested:
            raise InputError(f"--recipe {source}: there is already a model named {name}; rename the file")
        if (kind := recipe.data.get("tokenizer")) not in (None, ours.data.get("tokenizer")):
            raise InputError(f"{source} has its own tokenizer, but all models share one: pass --tokenizer {kind}")
        if length := recipe.data.get("context_length"):
            recipe = Recipe(model={"max_position_embeddings": length}).overridden_by(recipe)
        own = {field: value for field, value in recipe.training.items() if field not in SET_BY_THE_COMPARISON}
        requested[name] = shared.overridden_by(replace(recipe, data={}, training=own))
    for name, recipe in requested.items():
        if recipe.pretrained:
            raise InputError(f"{name} starts from {recipe.pretrained}, but a comparison trains new models")
        for field in recipe.training.keys() & SET_BY_THE_COMPARISON:
            raise InputError(f"training.{field} cannot be set in a comparison, which has --max-steps and --seeds")
    for field in reference.model.keys() - SIZES:
        raise InputError(f"--reference-set model.{field}: the reference takes only {', '.join(SIZES)}")
    if reference.data:
        raise InputError("--reference-set cannot change the data, which all models share: use --set")
    return {name: complete_recipe("lm", replace(recipe, data={})) for name, recipe in requested.items()}


def llama(config: TAttentionConfig) -> PreTrainedModel:
    taken = (*SIZES, "tie_word_embeddings", "bos_token_id", "eos_token_id")
    return LlamaForCausalLM(LlamaConfig(**{field: getattr(config, field) for field in taken}))

"""What someone without the package does with checkpoints: python stranger.py FOLDER..."""

import json
import sys
from pathlib import Path

sys.modules["modeling_tattention"] = None  # importing it now fails

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

REMOTE = {"trust_remote_code": True}
USES = {
    "t_attention": (transformers.AutoModelForCausalLM, "text-generation", "a red"),
    "wiener": (transformers.AutoModelForSeq2SeqLM, "text-translation", "a red cat"),
    "reservoir_attention": (transformers.AutoModelForSequenceClassification, "sequence-classification", [[1, 2]] * 3),
}


def same_logits(folder, auto, batch, expected):
    model, report = auto.from_pretrained(folder, output_loading_info=True, **REMOTE)
    assert not any(report.values()), (folder, report)
    assert type(model).__module__.startswith("transformers_modules")
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    return model


def use_in_full(folder, model, auto, task, example, batch):
    """Fine-tunes a subclass of the remote class, saves it, and runs the pipeline on what was saved."""
    subclass = type("Mine", (type(model),), {})
    tuned, rows = subclass.from_pretrained(folder), [{name: batch[name][i] for name in batch} for i in range(4)]
    preprocessor = transformers.AutoFeatureExtractor if "input_values" in batch else transformers.AutoTokenizer
    arguments = transformers.TrainingArguments(f"{folder}-tuned", max_steps=3, learning_rate=1e-3, use_cpu=True)
    trainer = transformers.Trainer(
        tuned,
        arguments,
        transformers.default_data_collator,
        rows,
        processing_class=preprocessor.from_pretrained(folder, **REMOTE),
    )
    trainer.train()
    trainer.save_model()
    output = tuned.eval()(**batch)
    assert output.loss < model(**batch).loss
    same_logits(arguments.output_dir, auto, batch, output.logits).save_pretrained(f"{folder}-again")
    assert {path.name for path in Path(f"{folder}-again").glob("*.py")} == {path.name for path in folder.glob("*.py")}
    options = {} if "input_values" in batch else {"max_new_tokens": 3, "do_sample": False}
    return transformers.pipeline(task, arguments.output_dir, device="cpu", **REMOTE)(example, **options)


if __name__ == "__main__":
    results = {}
    for folder in map(Path, sys.argv[1:]):
        batch = load_file(folder / "expected.safetensors")
        expected, base = batch.pop("logits"), transformers.AutoModel.from_pretrained(folder, **REMOTE)
        auto, task, example = USES[base.config.model_type]
        model = same_logits(folder, auto, batch, expected)
        torch.testing.assert_close(base.state_dict(), model.base_model.state_dict())
        if any(folder.glob("*or_config.json")) or any(folder.glob("tokenizer*")):
            results[str(folder)] = [task, example, use_in_full(folder, model, auto, task, example, batch)]
    print(json.dumps(results))

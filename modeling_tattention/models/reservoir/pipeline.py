"""The pipeline of the reservoir classifier, for series and for text."""

from typing import Any

import torch
from torch import Tensor
from transformers import Pipeline

from ..common.configuration import without_numpy

SEQUENCE_TASK = "sequence-classification"


def scores_from(logits: Tensor, config: Any) -> Tensor:
    """Probabilities, or for regression the numbers themselves."""
    if config.problem_type == "multi_label_classification":
        return logits.double().sigmoid()
    if config.problem_type == "regression" or config.num_labels == 1:
        return logits.double()
    return logits.double().softmax(-1)


class SequenceClassificationPipeline(Pipeline):
    """Series or texts → a result for each, {"label": ..., "score": ...}.

    With `top_k`, a result is a list of the best so many, or of all for None. With an output per step, it is a list
    with such an entry for each step. If the model has a "novelty", each entry holds that too.
    """

    # None: whichever of the two the model was saved with.
    _load_tokenizer: Any = None
    _load_feature_extractor: Any = None
    _load_processor: Any = False
    _load_image_processor = _load_video_processor = _load_processor

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A list of results even for a single input."""
        if self.model.config.vocab_size is not None and hasattr(inputs, "tolist"):  # an array or a column of texts
            inputs = inputs.tolist()
        if isinstance(inputs, list) and not inputs:
            return []
        if isinstance(inputs, str):
            inputs = [inputs]
        elif self.model.config.vocab_size is None and (isinstance(inputs, list | tuple) or hasattr(inputs, "ndim")):
            inputs = list(self._extractor().as_batch(inputs))
        kwargs["batch_size"] = kwargs.get("batch_size") or self._batch_size
        return super().__call__(inputs, *args, **without_numpy(kwargs))

    def _extractor(self) -> Any:
        if self.feature_extractor is None:
            raise ValueError("the model reads series, and needs the feature extractor that it was trained with")
        return self.feature_extractor

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        if unknown := options.keys() - {"top_k"}:
            raise TypeError(f"unknown option {min(unknown)!r}: the pipeline takes top_k")
        return {}, {}, options

    def preprocess(self, input_: Any, **_: Any) -> dict[str, Any]:
        if self.model.config.vocab_size is None:
            values = torch.from_numpy(self._extractor().standardize(input_))[None]
            return {"input_values": values, "attention_mask": torch.ones(values.shape[:2], dtype=torch.long)}
        if not isinstance(input_, str) or not input_.strip() or self.tokenizer is None:
            raise ValueError(f"the model needs its tokenizer, and text that is not blank, but got {input_!r:.40}")
        encoded = self.tokenizer(input_.strip(), split_special_tokens=True, verbose=False, return_tensors="pt")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _forward(self, input_tensors: dict[str, Any], **_: Any) -> Any:
        outputs = self.model(**input_tensors, use_cache=False)
        more = {} if outputs.novelty is None else {"novelty": outputs.novelty}
        return {"logits": outputs.logits, "attention_mask": input_tensors["attention_mask"], **more}

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        config: Any = self.model.config
        more = {"novelty": float(model_outputs["novelty"][0])} if "novelty" in model_outputs else {}

        def result(scores: Tensor) -> Any:
            best = scores.argsort(descending=True, stable=True)[: options.get("top_k", 1)].tolist()
            entries = [{"label": config.id2label[index], "score": float(scores[index]), **more} for index in best]
            return entries if "top_k" in options else entries[0]

        scores = scores_from(model_outputs["logits"][0], config)
        if config.output_per_step:
            return [result(step) for step in scores[model_outputs["attention_mask"][0].bool()]]
        return result(scores)

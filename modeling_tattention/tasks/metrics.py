"""The command's scores as modules of the `evaluate` package, whose own `load` needs the Hub."""

from typing import Any

import evaluate
from datasets import Features, Value
from sklearn.metrics import accuracy_score, f1_score

from tattention_runtime.data.parallel.scores import translation_scores


class Classification(evaluate.Metric):
    """From class numbers: `accuracy` and `macro_f1`."""

    def _info(self) -> evaluate.MetricInfo:
        return _info(self, "int64")

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        macro_f1 = f1_score(references, predictions, average="macro", zero_division=0)
        return {"accuracy": float(accuracy_score(references, predictions)), "macro_f1": float(macro_f1)}


class Translation(evaluate.Metric):
    """From texts, with one reference each: sacreBLEU's `bleu` and `chrf`, also for languages without spaces."""

    def _info(self) -> evaluate.MetricInfo:
        return _info(self, "string")

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, Any]:
        return translation_scores(predictions, references)


def load_metric(name: str, **options: Any) -> evaluate.Metric:
    """As `evaluate.load`, without a network. It serves in Trainer's `compute_metrics` and in `evaluate.combine`.

    Args:
        name: "classification" gives `accuracy` and `macro_f1` from class numbers. "translation" gives `bleu` and `chrf`
            from texts, as `tattention evaluate` does.
        options: Those of `evaluate.Metric`, such as `num_process`.
    """
    metrics = {"classification": Classification, "translation": Translation}
    if name not in metrics:
        raise ValueError(f"unknown metric {name!r}: choose from {', '.join(metrics)}, or use evaluate.load")
    return metrics[name](**{"keep_in_memory": options.get("num_process", 1) == 1} | options)


def _info(metric: evaluate.Metric, dtype: str) -> evaluate.MetricInfo:
    features = Features(predictions=Value(dtype), references=Value(dtype))
    return evaluate.MetricInfo(description=metric.__doc__, citation="", features=features)

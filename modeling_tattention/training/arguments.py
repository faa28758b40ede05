"""From a recipe's `training` section to checked `TrainingArguments`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks

from modeling_tattention.training import optimizer, relative_rates
from modeling_tattention.training.devices import trains_in_bf16
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.stopping import UNLIMITED_STEPS, Stopping
from tattention_runtime.errors import InputError, one_line

UNAVAILABLE = {
    "output_dir": "is set by --output",
    "resume_from_checkpoint": "is set by --resume",
    "push_to_hub": "is set by --push-to-hub",
    "dataloader_persistent_workers": "would keep the first epoch's order of the data for every epoch",
    "predict_with_generate": "is not needed: the command translates and scores the validation pairs at the end",
    "generation_max_length": "is not used: the limit follows the length of each source",
}
AT_LEAST_ONE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "generation_num_beams",
)
NOT_NEGATIVE = ("learning_rate", "weight_decay", "adam_epsilon", "dataloader_num_workers")
BELOW_ONE = ("adam_beta1", "adam_beta2", "label_smoothing_factor")
OUR_OPTIMIZERS = {optimizer.NAME: optimizer.Shampoo.for_trainer, relative_rates.NAME: relative_rates.for_trainer}


def training_arguments(
    options: Mapping[str, Any],
    output: str | Path,
    device: torch.device,
    steps: int | None = None,
    kind: type[TrainingArguments] = TrainingArguments,
) -> TrainingArguments:
    """Returns the arguments, with the default schedule filled in if the number of `steps` is known."""
    stopping = Stopping.among(options)
    options = {name: value for name, value in options.items() if name not in vars(stopping)}
    if options.get("bf16", False) is None:  # the device's default, without a trial
        del options["bf16"]
    options = checked_options("training", options, kind)
    if options.get("optim") in OUR_OPTIMIZERS:  # the task hands it to Trainer
        del options["optim"]
    _check_values(options)
    if device.index and torch.accelerator.device_count() > 1:
        raise InputError(
            f"--device {device}: Trainer takes the first GPU that it sees; "
            f"hide the others, as with CUDA_VISIBLE_DEVICES={device.index}, and pass --device {device.type}"
        )
    on_gpu = device.type == "cuda"
    defaults: dict[str, Any] = {
        "bf16": trains_in_bf16(device) and not options.get("fp16"),
        "dataloader_pin_memory": on_gpu,
        "remove_unused_columns": False,
        "disable_tqdm": False,
        "logging_nan_inf_filter": False,  # it reads the loss back in every step
    }
    if on_gpu and options.get("dataloader_pin_memory", True):  # a blocking copy would wait for the step before
        defaults["accelerator_config"] = {"non_blocking": True}
    if stopping.keep_best and options.get("eval_strategy", "no") != "no":
        defaults["metric_for_best_model"] = "loss"
    options.pop("torch_compile", None)  # see compilation.py
    if device.type == "mps":
        options |= {"torch_compile_backend": None, "torch_compile_mode": None}
    options["use_cpu"] = device.type == "cpu"  # without it, each CPU rank of torchrun would train alone
    with reported_as("training"):
        args = kind(output_dir=str(output), **(defaults | options))
        # Given several GPUs in one process, Trainer would multiply the batch and leave out autocast. This is how
        # Trainer itself switches that off.
        args._n_gpu = min(args.n_gpu, 1)
        _check_trackers(args.report_to)
        if stopping.patience and args.eval_strategy == "no":
            raise InputError("training.patience counts validations, but training.eval_strategy is no")
        if args.max_steps == UNLIMITED_STEPS:
            _check_schedule_is_in_shares(args)
        if steps is not None:
            args.lr_scheduler_kwargs = _tried_schedule(args, steps)
    return args


def _check_values(options: dict[str, Any]) -> None:
    for name, reason in UNAVAILABLE.items():
        if options.get(name):
            raise InputError(f"training.{name} {reason}")
    for names, low, high, rule in (
        (AT_LEAST_ONE, 1, math.inf, "at least 1"),
        (NOT_NEGATIVE, 0, math.inf, "at least 0"),
        (BELOW_ONE, 0, 1, "at least 0 and below 1"),
        (("seed",), 0, 2**32, "at least 0 and below 2**32"),
    ):
        for name in names:
            if options.get(name) is not None and not low <= options[name] < high:
                raise InputError(f"training.{name} must be {rule}, not {options[name]}")
    steps = options.get("max_steps", -1)
    if steps == 0 or steps < -1 or options.get("num_train_epochs", 1) <= 0:
        raise InputError("training.max_steps and training.num_train_epochs must be positive")
    if options.get("metric_for_best_model") not in (None, "loss", "eval_loss"):
        raise InputError("training.metric_for_best_model must be loss, the only metric taken during training")
    names_a_compiler = options.get("torch_compile_backend") or options.get("torch_compile_mode")
    if options.get("torch_compile") is False and names_a_compiler:
        raise InputError("training.torch_compile is false, but a torch_compile_backend or torch_compile_mode is set")


def _check_schedule_is_in_shares(args: TrainingArguments) -> None:
    if args.warmup_steps >= 1:
        raise InputError("with --max-time, give training.warmup_steps as a share of the run, such as 0.05")
    for name in ("num_decay_steps", "num_stable_steps"):
        if name in (args.lr_scheduler_kwargs or ()):
            raise InputError(f"with --max-time, the number of steps is not known: leave out {name}, or add --max-steps")


def _check_trackers(names: Any) -> None:
    for name, tracker in zip(names, get_reporting_integration_callbacks(names), strict=True):
        if name not in get_available_reporting_integrations():
            try:  # MLflow's callback, left half built, would print a traceback as it is deleted
                type(tracker.__name__, (tracker,), {"__del__": lambda self: None})()
            except (RuntimeError, ImportError) as error:
                raise InputError(f"training.report_to={name}: {one_line(error)}") from error


def _tried_schedule(args: TrainingArguments, steps: int) -> dict[str, Any]:
    """Returns the schedule's options, after trying it and the optimizer, which Trainer builds only when under way."""
    warmup_steps, options = args.get_warmup_steps(steps), args.lr_scheduler_kwargs or {}
    if not isinstance(options, dict):
        raise InputError(f"training.lr_scheduler_kwargs must be a mapping, not {options!r}")
    if args.lr_scheduler_type == "warmup_stable_decay":
        options = {"num_decay_steps": max(1, min(steps // 2, steps - warmup_steps)), "decay_type": "linear"} | options
    stand_in: Any = torch.nn.Linear(1, 1)
    Trainer.get_optimizer_cls_and_kwargs(args, stand_in)
    plain = torch.optim.SGD(stand_in.parameters(), lr=args.learning_rate)
    get_scheduler(args.lr_scheduler_type, plain, warmup_steps, steps, options)
    return options


def optimizer_of(options: Mapping[str, Any], args: TrainingArguments) -> tuple[Any, dict[str, Any]] | None:
    """Returns Trainer's `optimizer_cls_and_kwargs`."""
    return OUR_OPTIMIZERS[options["optim"]](args) if options.get("optim") in OUR_OPTIMIZERS else None

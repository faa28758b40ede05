"""The config field `update` hides the method `PreTrainedConfig.update`, which other libraries call. So it is both."""

from typing import Any

from transformers import PreTrainedConfig


class _UpdateRule(str):
    config: PreTrainedConfig

    def __call__(self, config_dict: dict[str, Any]) -> None:
        PreTrainedConfig.update(self.config, config_dict)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _get(config: PreTrainedConfig) -> _UpdateRule:
    rule = _UpdateRule(vars(config)["update"])
    rule.config = config
    return rule


def _set(config: PreTrainedConfig, rule: str) -> None:
    vars(config)["update"] = str(rule)


UPDATE_FIELD = property(_get, _set)

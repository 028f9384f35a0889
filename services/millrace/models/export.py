"""A version as a folder that `transformers`, `peft` and vLLM load."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from millrace.models.device import dtype_named
from millrace.models.loading import adapter_config, add_adapter, load_model, versioned
from millrace.vocabulary import ModelSpec


class Exporter:
    """Loading changes torch's global state, so it is done here; `write` may run in any thread."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model: Any = load_model(spec, dtype_named(spec.weights_dtype))
        self._prefix = "base_model.model." if spec.lora else ""
        if spec.lora:
            from peft import get_peft_model

            self._model = get_peft_model(self._model, adapter_config(self._model, spec.lora))
            config = self._model.peft_config["default"]
            config.base_model_name_or_path, config.revision = spec.name, spec.revision
        self._empty()

    def write(self, version: Mapping[str, Tensor], folder: Path) -> None:
        """The model, or under LoRA the adapter."""
        for name, tensor in version.items():
            parameter = self._model.get_parameter(self._prefix + name)
            parameter.data = tensor.to(parameter.dtype)
        options = {"save_embedding_layers": False} if self._prefix else {}
        self._model.save_pretrained(folder, **options)
        self._empty()

    def _empty(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)


def merge_adapter(spec: ModelSpec, adapter: Path, folder: Path) -> None:
    """Writes the model with the adapter in it, and the tokenizer that stands beside the adapter."""
    from peft import PeftModel

    shutil.copytree(adapter, folder, ignore=shutil.ignore_patterns("adapter_*", "README.md"))
    model = load_model(spec, dtype_named(spec.weights_dtype))
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(folder)


def starting_version(spec: ModelSpec) -> dict[str, Tensor]:
    """Version 0, without a trainer."""
    model = load_model(spec, dtype := dtype_named(spec.weights_dtype))
    if spec.lora:
        add_adapter(model, spec.lora)
    return {n: p.detach().to(dtype).contiguous() for n, p in versioned(model, spec).items()}

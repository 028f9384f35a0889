"""Models from disk, and their LoRA adapters."""

from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from millrace.errors import Refusal, describe
from millrace.vocabulary import Lora, ModelSpec

_ROUTERS = ("gate", "router")


def load_model(spec: ModelSpec, dtype: torch.dtype | Literal["auto"]) -> PreTrainedModel:
    """On the host. Weights that are stored in `dtype` are mapped, not read."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            spec.path,
            revision=spec.revision,
            dtype=dtype,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:
        raise Refusal(f"model {spec.name} does not load: {describe(error)}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        raise Refusal(f"model {spec.name} has no weights for {', '.join(missing[:5])}")
    return model


def tensor_shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    """The tensors of a version, without loading any."""
    trusted = {"trust_remote_code": spec.trust_remote_code}
    config = AutoConfig.from_pretrained(spec.path, revision=spec.revision, **trusted)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, **trusted)
    if spec.lora:
        add_adapter(model, spec.lora)
    return {name: parameter.shape for name, parameter in versioned(model, spec).items()}


def versioned(model: nn.Module, spec: ModelSpec) -> dict[str, nn.Parameter]:
    """The parameters that make up a version: under LoRA, the adapter alone."""
    return {name: p for name, p in model.named_parameters() if not spec.lora or ".lora_" in name}


def is_router(parameter: str) -> bool:
    """Whether the parameter chooses among the experts of a mixture."""
    return any(part in _ROUTERS for part in parameter.split("."))


def add_adapter(model: PreTrainedModel, lora: Lora) -> None:
    """In place. Every process that does so draws the same starting values."""
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(lora.seed)
        try:
            inject_adapter_in_model(adapter_config(model, lora), model)
        except ValueError as error:
            raise Refusal(f"model.lora: {error}") from error


def scale_adapter(model: nn.Module, scale: float) -> None:
    from peft.tuners.lora import LoraLayer

    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.set_scale("default", scale)


def adapter_config(model: PreTrainedModel, lora: Lora) -> Any:
    from peft import LoraConfig

    layers = {
        name: module
        for name, module in model.base_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not is_router(name)
    }
    known = sorted({name.rpartition(".")[2] for name in layers})
    if unknown := sorted(set(lora.targets or ()) - set(known)):
        raise Refusal(f"model.lora.targets: {', '.join(unknown)} is not among {', '.join(known)}")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets or known),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )

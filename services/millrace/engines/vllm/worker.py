"""Runs inside vLLM's worker processes: loads versions from the subscriber's host copy."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from millrace.engines.host_copy import HostCopy, Slot
from millrace.models.device import dtype_named

BACKEND = "millrace"


@dataclass
class Update(WeightTransferUpdateInfo):
    path: str = ""
    layout: list[Any] = field(default_factory=list)


class HostTransfer(WeightTransferEngine):
    """vLLM's own loader fuses the tensors, and cuts them for tensor parallelism."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = Update

    def init_transfer_engine(self, info: object) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update: Update) -> None:
        copy = HostCopy([Slot(*slot) for slot in update.layout], update.path)
        with torch.no_grad():
            self.model.load_weights(copy.tensors.items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


WeightTransferEngineFactory.register_engine(BACKEND, HostTransfer)


class Extension:
    """Mixed into vLLM's worker."""

    def millrace_round(self: Any, dtype: str) -> None:
        for parameter in self.get_model().parameters():
            if parameter.is_floating_point():
                parameter.data.copy_(parameter.data.to(dtype_named(dtype)))

    def millrace_temper(self: Any, temperature: float) -> None:
        """vLLM scores a prompt at temperature 1, whatever is asked; so the logits are divided."""
        model = self.get_model()
        plain = model.__dict__.setdefault("millrace_plain_logits", model.compute_logits)

        def tempered(*arguments: Any, **options: Any) -> Any:
            logits = plain(*arguments, **options)
            return logits if logits is None or temperature == 1 else logits.float() / temperature

        model.compute_logits = tempered

"""LoRA versions as vLLM takes them: each a folder, with a name and an id of its own."""

import json
import shutil
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from millrace.engines.protocol import Version
from millrace.vocabulary import Lora

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM's slots come in


class Adapters:
    """A name is never used again, so nothing that vLLM cached can be taken for a later version."""

    def __init__(self, lora: Lora) -> None:
        self._lora, self._folder, self._ids = lora, TemporaryDirectory(), count(1)
        self._stored: list[Any] = []

    @property
    def newest(self) -> Any:
        return self._stored[-1]

    def add(self, version: Version) -> None:
        number, tensors = next(self._ids), version.copy.tensors
        (folder := Path(self._folder.name, str(number))).mkdir()
        names = {name: f"base_model.model.{name.replace('.default.', '.')}" for name in tensors}
        save_file(
            {names[n]: t.clone() for n, t in tensors.items()}, folder / "adapter_model.safetensors"
        )
        targets = sorted({name.split(".")[-4] for name in tensors})
        config = {"r": self._lora.rank, "lora_alpha": self._lora.alpha, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        self._stored.append(LoRARequest(f"adapter-{number}", number, str(folder)))

    def prune(self, in_use: list[Any]) -> list[int]:
        """Deletes all but the newest and those in use, and returns their ids."""
        stale = [each for each in self._stored[:-1] if each not in in_use]
        for each in stale:
            self._stored.remove(each)
            shutil.rmtree(each.lora_path)
        return [each.lora_int_id for each in stale]

    def close(self) -> None:
        self._folder.cleanup()

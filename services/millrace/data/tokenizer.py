"""What a model's small files say: its tokenizer, stop tokens and context length."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from millrace.errors import Refusal, describe
from millrace.sizing import Shape
from millrace.vocabulary import Ids, ModelSpec

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stop_ids: frozenset[int]
    context: int
    shape: Shape

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches the text of any control token."""
        added = self.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(t.content) for t in added if t.special) or "(?!)")

    def decode(self, tokens: Sequence[int] | Ids, control: bool = False) -> str:
        """The text of sampled ids, less the stop token, unknown ids and usually control ids."""
        ids = np.asarray(tokens)  # `transformers` would check the type of each item of a list
        if len(ids) and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        text: str = self.tokenizer.decode(
            ids, skip_special_tokens=not control, clean_up_tokenization_spaces=False
        )
        return text


def pin_revision(path: str, revision: str | None) -> str | None:
    """The commit that a hub model is at, or None for a folder."""
    return None if Path(path).is_absolute() else _small_files(path, revision).name


def load_vocabulary(spec: ModelSpec) -> Vocabulary:
    """Runs none of a model's own code, even if the job trusts it."""
    path, folder = spec.name, _small_files(spec.path, spec.revision)
    generation = folder / "generation_config.json"
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        config: Any
        if "auto_map" not in stored or stored.get("model_type") in CONFIG_MAPPING:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        elif spec.trust_remote_code:
            config = SimpleNamespace(**stored)
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
        else:
            raise Refusal("it comes with code of its own; set trust_remote_code to let that run")
        listed = json.loads(generation.read_bytes()) if generation.exists() else {}
    except Exception as error:
        raise Refusal(f"model {path} does not load: {describe(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refusal(f"model {path} has no tokenizer files")
    # The cache of words outlives its tokenizer, so each job would leak it, and it saves no time.
    with suppress(AttributeError):
        tokenizer.backend_tokenizer.model._resize_cache(0)
    stops = [
        listed.get("eos_token_id"),
        getattr(config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ]
    ids = {each for entry in stops for each in (entry if isinstance(entry, list) else [entry])}
    context = getattr(config, "max_position_embeddings", None) or 2**31
    return Vocabulary(
        tokenizer, frozenset(each for each in ids if each is not None), context, Shape.of(config)
    )


def _small_files(path: str, revision: str | None) -> Path:
    if Path(path).is_absolute():
        if not (Path(path) / "config.json").is_file():
            raise Refusal(f"model {path} is not a folder with a config.json")
        return Path(path)
    try:
        return Path(snapshot_download(path, revision=revision, allow_patterns=_SMALL_FILES))
    except GatedRepoError as error:
        raise Refusal(
            f"model {path} is gated. Accept its terms on its page on the hub, and give every "
            "service a token of that account as HF_TOKEN."
        ) from error
    except Exception as error:
        reason = describe(error).strip().splitlines()[0]
        raise Refusal(
            f"model {path} is not a folder, and the hub does not give it ({reason}). "
            "Check the name; for a private model, set HF_TOKEN."
        ) from error

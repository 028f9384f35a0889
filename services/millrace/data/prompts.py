"""From rows to token ids: the one path for training, evaluation and SDPO's self-teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from millrace.data.rows import Row
from millrace.data.tokenizer import Vocabulary
from millrace.errors import Refusal, describe
from millrace.vocabulary import Ids

_MAX_TOKEN_CHARACTERS = 32  # on average, in any real text


class Overlong(Refusal):
    """A prompt leaves no room in the model's context."""


@dataclass(frozen=True)
class Renderer:
    vocabulary: Vocabulary
    system: str | None
    template_args: Mapping[str, Any]

    def text(self, row: Row) -> str:
        """Text becomes a user's message; a model with no chat template reads it as it is."""
        prompt, tokenizer = row.prompt, self.vocabulary.tokenizer
        if not tokenizer.chat_template:
            if not isinstance(prompt, str) or self.system or self.template_args or row.tools:
                raise Refusal(
                    f"{row.place}: the model has no chat template, so it takes plain-text prompts "
                    "only, without tools, prompt.system or prompt.template_args"
                )
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        try:
            rendered: str = tokenizer.apply_chat_template(
                messages,
                row.tools,
                add_generation_prompt=True,
                tokenize=False,
                **self.template_args,
            )
        except Exception as error:
            raise Refusal(f"{row.place}: the chat template fails: {describe(error)}") from error
        return rendered

    def encode(self, rows: Sequence[Row], room: int = 1) -> list[Ids]:
        """Refuses a prompt that leaves less than `room` tokens of the context."""
        tokenizer, context = self.vocabulary.tokenizer, self.vocabulary.context
        texts = [self.text(row) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            # Tokenizing takes a hundred times the text's size in memory.
            if len(text) > _MAX_TOKEN_CHARACTERS * context:
                raise Overlong(
                    f"{row.place}: field 'prompt' has {len(text)} characters, which leaves no "
                    f"room in the model's context of {context} tokens"
                )
            try:
                text.encode()
            except UnicodeEncodeError:
                raise Refusal(
                    f"{row.place}: field 'prompt' holds half of a surrogate pair"
                ) from None
        # A chat template writes its own BOS.
        encoded = tokenizer(
            texts,
            add_special_tokens=not tokenizer.chat_template,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        for row, tokens in zip(rows, encoded, strict=True):
            if not tokens:
                raise Refusal(f"{row.place}: field 'prompt' has no tokens")
            if len(tokens) + room > context:
                raise Overlong(
                    f"{row.place}: field 'prompt' has {len(tokens)} tokens after templating, "
                    f"which leaves no room in the model's context of {context}"
                )
        return [np.array(tokens, np.int32) for tokens in encoded]

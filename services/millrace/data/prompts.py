"""From rows to token ids: the one path for training, evaluation and SDPO's self-teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from millrace.data.chat import Chat
from millrace.data.rows import Row
from millrace.data.tokenizer import Vocabulary
from millrace.errors import Refusal
from millrace.vocabulary import Ids, Message, conversation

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
        try:
            return self.chat.text(self.messages(prompt), row.tools)
        except Refusal as error:
            raise Refusal(f"{row.place}: {error}") from error

    def messages(self, prompt: str | list[Message]) -> list[Message]:
        messages = conversation(prompt)
        if self.system is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @cached_property
    def verbatim(self) -> Renderer:
        """For messages that have all the system message that they are to have."""
        return replace(self, system=None)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.vocabulary, self.template_args)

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

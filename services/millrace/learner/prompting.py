"""The prompts that the learner issues, for training and for evaluation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from millrace.data.order import Order
from millrace.data.prompts import Renderer
from millrace.vocabulary import Prompt, Ticket


@dataclass(frozen=True)
class Prompter:
    order: Order
    renderer: Renderer
    samples: int
    max_tokens: int
    temperature: float
    first: int = 0  # the ticket of its first row; those of evaluation sets must not meet

    def prompts(
        self, numbers: Sequence[int], version: int, evaluation: int | None = None
    ) -> list[Prompt]:
        """The token limit shrinks to the room that each prompt leaves in the context."""
        rows = [self.order[number].row for number in numbers]
        encoded = self.renderer.encode(rows) if rows else []
        return [
            Prompt(
                ticket=Ticket(self.first + number, evaluation),
                agent=row.agent,
                row=row.json,
                tokens=tokens,
                samples=self.samples,
                max_tokens=min(self.max_tokens, self.renderer.vocabulary.context - len(tokens)),
                temperature=self.temperature,
                oldest_version=version,
                chat=json.dumps({"prompt": row.prompt, "tools": row.tools}),
            )
            for number, row, tokens in zip(numbers, rows, encoded, strict=True)
        ]

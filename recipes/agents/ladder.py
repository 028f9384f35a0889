import re


class Ladder:
    """The larger number meets the next one. A wrong answer ends the game."""

    def reset(self, row: dict) -> str:
        self.champion, *self.rivals = row["numbers"]
        self.rounds = len(self.rivals)
        return self.question()

    def step(self, action: str) -> tuple[str, float, bool]:
        self.champion = max(self.champion, self.rivals.pop(0))
        if re.findall(r"\d+", action)[:1] != [str(self.champion)]:
            return "Wrong.", 0, True
        return self.question() if self.rivals else "You win.", 1 / self.rounds, not self.rivals

    def question(self) -> str:
        first, second = sorted([self.champion, self.rivals[0]], key=lambda number: number % 7)
        return f"Which number is larger, {first} or {second}?"

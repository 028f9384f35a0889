import roman


def score(completion: str, row: dict) -> float:
    return float(roman.toRoman(row["answer"]) in completion.replace(".", " ").split())

from digits import last_number


def correct(completions, total, **kwargs):
    return [float(last_number(text) == each) for text, each in zip(completions, total, strict=True)]


def brief(completions, completion_ids, **kwargs):
    longest = max(map(len, completion_ids))
    return [1 - len(ids) / longest for ids in completion_ids]

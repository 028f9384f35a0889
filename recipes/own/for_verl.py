from digits import last_number


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    found = last_number(solution_str)
    return {"score": float(found == ground_truth), "answered": found is not None}

import pytest

from millrace.errors import Refusal
from millrace.launch.layout import Wishes, arrange

ONE = [(None, 1)]


def layout(count, teachers=(), rollout_size=1, **wishes):
    return " ".join(
        map(str, arrange(list(map(str, range(count))), Wishes(**wishes), teachers, rollout_size))
    )


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (0, {"teachers": ONE * 3, "rollout_replicas": 2}, "learner= rollout= rollout= teacher="),
        (0, {"teachers": [("a", 1), ("b", 1)]}, "learner= rollout= teacher:a= teacher:b="),
        (1, {"teachers": ONE * 2}, "learner=0 rollout=0 teacher=0"),
        (2, {}, "learner=1 rollout=0"),
        (2, {"teachers": ONE}, "learner=1 rollout=0 teacher=0"),
        (2, {"learner_ranks": 2}, "learner=0,1 rollout=0"),
        (4, {}, "learner=2,3 rollout=0 rollout=1"),
        (4, {"teachers": ONE}, "learner=2,3 rollout=0 teacher=1"),
        (8, {"rollout_size": 2}, "learner=4,5,6,7 rollout=0,1 rollout=2,3"),
        (
            8,
            {"teachers": ONE * 2, "learner_ranks": 4},
            "learner=4,5,6,7 rollout=0 rollout=1 teacher=2 teacher=3",
        ),
        (
            8,
            {"teachers": [(None, 2)] * 2},
            "learner=6,7 rollout=0 rollout=1 teacher=2,3 teacher=4,5",
        ),
        (
            4,
            {"gpus": ["learner=0,1", "rollout=1", "teacher:big=2,3"]},
            "learner=0,1 rollout=1 teacher:big=2,3",
        ),
    ],
)
def test_gpus_are_divided_among_the_services(count, options, expected):
    assert layout(count, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner_ranks": 3}, "is to have 3 GPUs, but this machine has 2"),
        ({"gpus": ["learner=0", "rollout=2"]}, "2 is not among the GPUs"),
        ({"gpus": ["learner=0"]}, "must name one learner, a rollout worker"),
        ({"gpus": ["trainer=0"]}, "write it as"),
        ({"gpus": ["learner=0"], "learner_ranks": 1}, "takes no counts"),
    ],
)
def test_an_impossible_division_is_refused(options, message):
    with pytest.raises(Refusal, match=message):
        layout(2, **options)

import pytest

from millrace.job.sections import Train
from millrace.learner.placement import place
from millrace.learner.schedule import learning_rate


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 1, "min_learning_rate": 0.2}, [1, 1, 0.8, 0.4]),
    ],
)
def test_the_learning_rate_follows_its_schedule(settings, rates):
    train = Train(learning_rate=1, **settings)
    assert [learning_rate(train, step, 4) for step in range(1, 5)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("workers", "before", "after"),
    [
        ("", {}, {"a": "", "b": ""}),
        ("1", {}, {"a": "1", "b": "1"}),
        ("12", {"a": "1", "b": "1"}, {"a": "1", "b": "2"}),
        ("12345", {}, {"a": "135", "b": "24"}),
        ("13", {"a": "13", "b": "2"}, {"a": "1", "b": "3"}),
        ("012", {"a": "2", "b": "1"}, {"a": "20", "b": "1"}),
    ],
)
def test_teachers_spread_over_the_workers_and_move_only_when_they_must(workers, before, after):
    placed = place(["a", "b"], list(workers), before)
    assert placed == {name: list(hosts) for name, hosts in after.items()}
    assert place(["a", "b"], list(workers), placed) == placed

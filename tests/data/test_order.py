from collections import Counter

import pytest

from millrace.errors import Refusal
from tests.support import job_with, tables_of, write_lines


@pytest.fixture
def tables(tmp_path):
    for name, size in (("a", 12), ("b", 5)):
        write_lines(tmp_path / name, [{"prompt": f"{name}{n}"} for n in range(size)])
    return lambda data=("a", "b"), **more: tables_of(job_with(data=list(data), **more), tmp_path)


def prompts(order, numbers=None):
    return [order[number].row.prompt for number in numbers or range(len(order))]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(tables):
    in_order = [f"a{n}" for n in range(12)] + [f"b{n}" for n in range(5)]
    assert prompts(tables(train={"shuffle": False}).training, range(17, 34)) == in_order
    first, other = tables().training, tables(seed=1).training
    shuffled = [prompts(first), prompts(first, range(17, 34)), prompts(other)]
    assert all(sorted(each) == sorted(in_order) for each in shuffled)
    assert len({tuple(each) for each in [in_order, *shuffled]}) == 4
    assert [first[number].epoch for number in (16, 17)] == [0, 1]
    assert all(
        d.row.prompt == f"{d.row.source}{d.position}" for d in map(first.__getitem__, range(17))
    )


@pytest.mark.parametrize("weight", [2, 0.3, 7.5])
def test_weights_are_shares_and_each_source_has_its_own_epochs(tables, weight):
    order = tables(["a", {"path": "b", "weight": weight}]).training
    draws = [order[number] for number in range(order.draws(2))]
    assert max(Counter((d.row.prompt, d.epoch) for d in draws).values()) == 1
    assert sum(draw.epoch < 2 for draw in draws) == 2 * 17
    assert draws[-1].epoch == 1
    for count in range(1, len(draws)):
        share = sum(draw.row.source == "b" for draw in draws[:count])
        assert abs(share - count * weight / (1 + weight)) <= 1


@pytest.mark.parametrize("weight", [None, 2])
def test_held_out_rows_are_never_trained_and_do_not_depend_on_the_seed(tables, weight):
    sets = {"holdout": 3, "sets": {"more": {"holdout": 2}, "own": {"data": "a", "rows": 4}}}
    found = tables(["a", {"path": "b", "weight": weight}], eval=sets)
    held = prompts(found.evaluations["default"]) + prompts(found.evaluations["more"])
    trained = set(prompts(found.training, range(200)))
    assert (len(set(held)), len(trained), trained & set(held)) == (5, 12, set())
    assert len(found.evaluations["own"]) == 4
    assert prompts(tables(eval=sets, seed=5).evaluations["default"]) == held[:3]
    with pytest.raises(Refusal, match=r"eval.holdout: takes 17 rows"):
        tables(eval={"holdout": 17})


def test_a_generator_is_not_evaluated_on_its_training_rows(tables):
    pytest.importorskip("reasoning_gym")
    task = {"reasoning_gym": "chain_sum", "size": 10}
    with pytest.raises(Refusal, match="would repeat training rows"):
        tables([task], eval={"data": task | {"seed": 1}})
    found = tables([task], eval={"data": task | {"seed": 10}})
    assert not set(prompts(found.training)) & set(prompts(found.evaluations["default"]))
    with pytest.raises(Refusal, match="reasoning-gym does not make chain_sum"):
        tables([task | {"options": {"unknown": 1}}])

import numpy as np
import pytest
import torch
from peft import PeftModel

from millrace.errors import Refusal
from millrace.models.export import Exporter, merge_adapter
from millrace.vocabulary import Lora
from tests import tiny
from tests.learner.lessons import TEMPERATURE, lessons_for, trainer_for
from tests.support import algorithm_of

LORA = Lora(rank=4, alpha=8)


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind != "mamba"])
def test_only_the_adapter_trains_and_travels_and_both_exports_agree(models, tmp_path, kind):
    algorithms = [algorithm_of({"kl": {}})]
    trainer = trainer_for(models(kind), algorithms, LORA)
    lessons = lessons_for(models(), algorithms)
    for _ in range(2):
        trainer.train(lessons, 0.05)
    assert all(".lora_" in name for name in trainer.gather())
    assert trainer.companions.models == [trainer.policy]
    samples = [sample.traces for sample in lessons[0].group.samples]

    def assert_scores(policy, model):
        direct = torch.cat([tiny.plain_logprobs(model, *each, TEMPERATURE) for each in samples])
        scores = np.concatenate(policy.score(samples, TEMPERATURE))
        np.testing.assert_allclose(scores, direct.detach(), atol=1e-4)
        return scores

    with trainer.companions.reference() as reference:
        start = assert_scores(reference, tiny.plain_model(models(kind)))
    spec = trainer.policy.spec
    Exporter(spec).write(trainer.gather(), tmp_path / "adapter")
    merge_adapter(spec, tmp_path / "adapter", tmp_path / "model")
    trained = assert_scores(trainer.policy, tiny.plain_model(tmp_path / "model"))
    assert_scores(
        trainer.policy,
        PeftModel.from_pretrained(tiny.plain_model(models(kind)), tmp_path / "adapter"),
    )
    assert np.abs(trained - start).max() > 0.01


def test_an_unknown_target_is_refused_with_those_that_exist(models):
    with pytest.raises(Refusal, match=r"targets: query is not among down_proj, gate_proj"):
        trainer_for(models(), [algorithm_of("grpo")], Lora(4, 8, ("q_proj", "query")))

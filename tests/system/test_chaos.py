from tests.faults.chaos import run_schedule
from tests.faults.rig import Rig


def test_a_short_schedule_of_faults_loses_nothing(models, tmp_path):
    faults = ["kill redis", "freeze learner", "kill rollout", "wipe redis", "kill learner"]
    faults += ["kill api", "kill teacher"]
    rig = Rig(tmp_path, models(), models(seed=1), lapse_seconds=2)
    assert list(run_schedule(rig, 0, faults, lapse=2)) == faults

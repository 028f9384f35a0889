"""Records of runs that never were, for the tests of reports."""

import json

import numpy as np

from tests.support import job_with, write_lines

MARKUP = "</pre><script>document.title = 'ran'</script><img src=x onerror=alert(1)><b>bold</b>"
FORMULA = '=HYPERLINK("x","<i>a|b</i>")'


def record(folder, name="grpo", seed=0, steps=20, state="done", metrics=None, **settings):
    """`metrics` gives, for a step, the figures that differ from a plain learning curve."""
    folder.mkdir(parents=True)
    settings = {"train": {"steps": steps, "groups_per_step": 4}} | settings
    job = job_with(name=name, seed=seed, **settings)
    (folder / "job.yaml").write_text(job.model_dump_json())
    (folder / "status.json").write_text(json.dumps({"state": state, "steps": job.train.steps}))
    noise = np.random.default_rng([seed, len(name)]).normal(1, 0.1, (steps + 1, 5))
    keys = ("reward", "loss", "grad_norm", "sampler_kl", "clip_fraction")
    lines = [
        {"step": step, "seconds": 2.0, "tokens": 900, "trained_groups": 4, "unscored_samples": 0}
        | dict(zip(keys, noise[step] * [step / (step + 6), 0.02, 3, 4e-4, 0.01], strict=True))
        | (metrics(step) if metrics else {})
        for step in range(1, steps + 1)
    ]
    write_lines(folder / "metrics.jsonl", lines)
    evaluated = [{"step": 0, "reward": 0.1}, *lines[9::10]]
    write_lines(folder / "evals.jsonl", [{k: e[k] for k in ("step", "reward")} for e in evaluated])
    sample = {"agent": "default", "prompt": [{"role": "user", "content": "Say <u>it</u>"}]}
    samples = [
        sample | {"step": step, "completion": f"{MARKUP} \x1b[2J\ud800 at {step}.", "reward": 1}
        for step in range(1, steps + 1)
    ]
    write_lines(folder / "samples.jsonl", samples)
    return folder


def arm(root, name, rewards, **settings):
    """A run for each reward, which it earns at every step."""
    return [
        record(
            root / f"{len(list(root.iterdir()))}",
            name,
            seed,
            metrics=lambda _, r=r: {"reward": r},
            **settings,
        )
        for seed, r in enumerate(rewards)
    ]

"""Installs the package outside the checkout, as users do. `make test-install` runs these."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import read_lines, write_lines

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_a_pip_install_trains_a_job_with_no_redis_on_path(models, tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    scripts = tmp_path / "env/bin"
    subprocess.run([scripts / "pip", "install", "--quiet", source(tmp_path)], check=True)
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "1 and 1", "answer": 2}] * 16)
    job = f"model: {models()}\ndata: rows.jsonl\nreward: math\nsampling: {{max_tokens: 4}}"
    (tmp_path / "job.yaml").write_text(job)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"PATH": str(scripts), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [scripts / "millrace", "run", "job.yaml"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "installing conda-forge's valkey-server" in done.stderr
    assert [line["unscored"] for line in read_lines(tmp_path / "runs/job/metrics.jsonl")] == [0, 0]
    assert (tmp_path / "runs/job/model/model.safetensors").is_file()

"""`millrace export`."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from millrace.errors import Refusal
from millrace.job.folder import JobFolder
from millrace.job.inputs import Inputs
from millrace.launch.process import quieten_libraries
from millrace_client.commands import chosen_step
from millrace_client.terminal import say


def export_checkpoint(path: Path, step: str | None, output: Path) -> None:
    if not (folder := JobFolder(path)).holds_job:
        raise Refusal(f"{path} is not a job folder")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"{output} is not an empty folder")
    manifest = folder.manifest()
    number = chosen_step(step or "last", list(folder.checkpoints()), folder.status().best)
    source = folder.weights(number)
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output.parent) as name:
        scratch = Path(name)
        shutil.copytree(source, model := scratch / source.name)
        if source.name == "adapter":
            quieten_libraries(with_torch=True)
            from millrace.models.export import merge_adapter

            spec = Inputs(manifest.files, folder.input, scratch).model(folder.job().spec())
            merge_adapter(spec, scratch / "adapter", model := scratch / "model")
        model.replace(output)
    say(f"The model of step {number} is in {output}")

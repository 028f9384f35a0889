"""Takes a study's runs through a server one at a time, and leaves nothing there."""

from dataclasses import dataclass

from ruamel.yaml import YAML

from millrace.errors import Failure, Refusal
from millrace.study.plan import Study, Trial
from millrace.study.results import Results
from millrace_client import Client, JobInfo
from millrace_client.terminal import say
from millrace_client.trackers import Tracking
from millrace_client.watching import uploading, watch


@dataclass(frozen=True)
class Runner:
    client: Client
    study: Study
    results: Results
    keep_models: bool

    def run(self) -> None:
        """A run that fails is recorded as such, and those that need its model are passed over."""
        wanted, failed = self._wanted(), set[str]()
        for number, trial in enumerate(self.study.trials, 1):
            if trial.key not in wanted:
                continue
            say(f"== {trial.key}: run {number} of {len(self.study.trials)}")
            if lacking := [each.key for each in trial.needs.values() if each.key in failed]:
                say(f"passed over, since it needs the model of {lacking[0]}", error=True)
            if lacking or not self._train(trial):
                failed.add(trial.key)
        self._tidy()

    def _wanted(self) -> set[str]:
        """The unfinished runs, and finished ones whose model those need but the server lacks."""
        held = {job.id for job in self.client.jobs() if job.state == "done"}
        wanted = {trial.key for trial in self.results.unfinished()}
        for trial in reversed(self.study.trials):
            for each in trial.needs.values() if trial.key in wanted else ():
                if each.key not in wanted and self._id(each) not in held:
                    say(f"note: {each.key} is run again, since {trial.key} needs its model")
                    wanted.add(each.key)
        return wanted

    def _train(self, trial: Trial) -> bool:
        client, job_id = self.client, self._id(trial)
        if (job := self._jobs().get(job_id)) is None:
            models = {name: {"path": f"job:{self._id(t)}"} for name, t in trial.needs.items()}
            with uploading() as progress:
                client.submit(trial.using(models), job_id, progress=progress)
        elif job.state in ("paused", "cancelled"):
            client.resume(job_id)
        self._tidy()  # only now, so that uploads stay in use and are not sent again
        job = watch(client, job_id, Tracking())
        if job.state in ("paused", "cancelled"):
            raise Failure(f"{trial.key} was {job.state}. The same command resumes it.")
        if job.state != "refused":
            self._record(trial, job)
        if job.state != "done":
            client.delete(job_id)
        if job.state == "refused":
            raise Refusal(f"arm {trial.job.name}: {job.error}")
        return job.state == "done"

    def _record(self, trial: Trial, job: JobInfo) -> None:
        with self.results.recording(trial) as folder:
            self.client.download_record(job.id, folder)
            if self.keep_models and job.state == "done" and trial.job.trains:
                self.client.download(job.id, folder / "model")
            # By their arms and not their ids, so that the seeds of an arm have the same settings.
            names = {f"job:{self._id(each)}": name for name, each in trial.needs.items()}
            settings = YAML().load(folder / "job.yaml")
            for model in (settings["model"], *settings["teachers"].values()):
                model["path"] = names.get(model["path"], model["path"])
            YAML().dump(settings, folder / "job.yaml")

    def _tidy(self) -> None:
        """Deletes this study's jobs, checkpoints and all, once no unfinished run needs them."""
        unfinished = self.results.unfinished()
        needed = {self._id(each) for trial in unfinished for each in trial.lineage}
        for job in (job for job in self._jobs().values() if job.id not in needed):
            if not job.ended:
                self.client.cancel(job.id)
            self.client.delete(job.id)

    def _jobs(self) -> dict[str, JobInfo]:
        prefix = f"study-{self.results.token}-"
        return {job.id: job for job in self.client.jobs() if job.id.startswith(prefix)}

    def _id(self, trial: Trial) -> str:
        return f"study-{self.results.token}-{trial.fingerprint[:12]}"

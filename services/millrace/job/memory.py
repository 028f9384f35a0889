"""Estimates of the memory that each service needs on each of its devices, in bytes."""

from dataclasses import dataclass

from pydantic import BaseModel

from millrace.job.schema import Job
from millrace.sizing import Shape
from millrace.vocabulary import GPU_PACK_TOKENS, EngineSpec, ModelSpec

GIB = 2**30
_RUNTIME = GIB  # the CUDA context, kernels and workspaces
_LOGITS = 3 * GIB // 2  # a chunk of them in float32, its softmax and its gradient
_UNBUDGETED_CACHE = 4 * GIB


class Sizes(BaseModel):
    """What submission learnt about a job's models and data."""

    steps: int
    agents: list[str]  # of the training rows
    longest_prompt: int
    longest_sample: int
    context: int
    student: Shape
    teachers: dict[str, Shape]  # the instances that some row needs
    teacher_lengths: dict[str, int]  # the longest sample that each may be sent


@dataclass(frozen=True)
class Needs:
    """The least with which each service runs on a GPU."""

    job: Job
    sizes: Sizes

    def checkpoint(self) -> int:
        """On disk: master weights, Adam's moments, EMA teachers and the version."""
        return self._trained * (12 + 4 * self._averages + _width(self.job.spec()))

    def export(self) -> int:
        return self.sizes.student.parameters * _width(self.job.spec())

    def learner(self, ranks: int) -> int:
        if not self.job.trains:
            return _RUNTIME
        return self.learner_without_activations(ranks) + self._activations(self.sizes.student)

    def learner_without_activations(self, ranks: int) -> int:
        job, shape, width = self.job, self.sizes.student, _width(self.job.spec())
        algorithms, lora = job.algorithms.values(), job.model.lora
        trained, averages = self._trained, self._averages
        reference = not lora and any(a.needs_reference or a.teacher == "frozen" for a in algorithms)
        models = 1 + reference + averages
        # Master weights, gradients and Adam's two moments are float32, as is each EMA teacher.
        held = models * shape.parameters * width + trained * (16 + 4 * averages)
        passing = 0 if lora else 2 * shape.vocabulary * shape.hidden * width
        if ranks > 1:
            gathered = models * shape.embedding_parameters + 3 * shape.layer_parameters
            passing += gathered * width
            passing += (
                0 if lora else 4 * shape.embedding_parameters + shape.parameters * width // ranks
            )
        return held // ranks + passing + _LOGITS + _RUNTIME

    def rollout(self) -> int:
        sampling, shape = self.job.sampling, self.sizes.student
        group = self.sizes.longest_prompt + sampling.group_size * sampling.max_tokens
        # The torch engine makes room for a whole group; vLLM can take a sample at a time.
        whole = self.job.rollout.engine == "torch"
        return self._engine(None, shape, group if whole else self.sizes.longest_sample)

    def teacher(self, alias: str) -> int:
        return self._engine(alias, self.sizes.teachers[alias], self.sizes.teacher_lengths[alias])

    def engine(self, teacher: str | None, budget: int | None, memory: int) -> EngineSpec:
        """How to load the policy or a teacher, within `budget` of a device that has `memory`."""
        job = self.job
        settings = job.rollout if teacher is None else job.teachers[teacher]
        cache = (
            _UNBUDGETED_CACHE
            if budget is None
            else budget - self._engine(None, self.sizes.student, 0)
        )
        if job.rollout.cache_gb:
            cache = round(job.rollout.cache_gb * GIB)
        # Rounded up, so that a loaded engine suits the next job more often.
        length = min(self.sizes.context, 1 << (self.sizes.longest_sample - 1).bit_length())
        return EngineSpec(
            model=job.spec(teacher),
            kind=settings.engine,
            tensor_parallel=settings.tensor_parallel,
            max_length=length if teacher is None else self.sizes.teacher_lengths[teacher],
            max_samples=job.rollout.max_samples,
            cache_bytes=0 if teacher else cache,
            memory_share=None if budget is None else (budget - _RUNTIME // 2) / memory,
        )

    @property
    def _trained(self) -> int:
        shape, lora = self.sizes.student, self.job.model.lora
        return shape.adapter_parameters(lora.rank) if lora else shape.parameters

    @property
    def _averages(self) -> int:
        return len({a.ema_rate for a in self.job.algorithms.values() if a.teacher == "ema"})

    def _engine(self, teacher: str | None, shape: Shape, tokens: int) -> int:
        settings = self.job.rollout if teacher is None else self.job.teachers[teacher]
        values = shape.parameters + shape.cache_values(tokens)
        return (
            values * _width(self.job.spec(teacher)) // settings.tensor_parallel + _LOGITS + _RUNTIME
        )

    def _activations(self, shape: Shape) -> int:
        train, longest = self.job.train, self.sizes.longest_sample
        tokens = max(
            longest, train.pack_tokens or max(GPU_PACK_TOKENS, longest + GPU_PACK_TOKENS // 2)
        )
        recomputed = train.activation_checkpointing != "never"
        return shape.activation_values(tokens, recomputed) * _width(self.job.spec())


def _width(spec: ModelSpec) -> int:
    return 4 if "float32" in (spec.weights_dtype, spec.compute_dtype) else 2

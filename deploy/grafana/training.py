"""Is the model learning? Each figure is that of the latest step, and ends with its job."""

from deploy.grafana.panels import Panel, chart


def _scoped(
    title: str,
    about: str,
    key: str,
    unit: str = "short",
    scopes: tuple[str, ...] = ("agent", "teacher"),
) -> Panel:
    queries = {"all": f"max(millrace_step_{key})"} | {
        f"{scope} {{{{{scope}}}}}": f"max by ({scope}) (millrace_by_{scope}_{key})"
        for scope in scopes
    }
    return chart(title, about, unit, queries)


def _whole(title: str, about: str, key: str) -> Panel:
    return chart(title, about, "short", {key: f"max(millrace_step_{key})"})


def panels() -> list[Panel]:
    return [
        _scoped("Reward", "The mean over samples, before filtering.", "reward"),
        chart(
            "Evaluation",
            "The mean reward on each set, at the latest evaluation.",
            "short",
            {"{{set}}": "max by (set) (millrace_eval_reward)"},
        ),
        _scoped("Entropy", "Nats a sampled token.", "entropy"),
        _scoped("KL to the teacher", "Student minus teacher log-prob, a token.", "teacher_kl"),
        _scoped("KL to the reference", "Only with a KL term.", "reference_kl"),
        _scoped("Sampler gap", "How far sampler and learner log-probs differ.", "sampler_gap"),
        _scoped("Length", "Sampled tokens an episode.", "length"),
        _scoped("Truncated", "Samples that reached the token limit.", "truncated", "percentunit"),
        _scoped("Turns", "Of the policy, in an episode.", "turns", scopes=("agent",)),
        _scoped("Tool calls", "In an episode.", "tool_calls", scopes=("agent",)),
        _scoped(
            "Tool errors",
            "Malformed or failed calls, an episode.",
            "tool_errors",
            scopes=("agent",),
        ),
        _scoped(
            "Tool time", "Of tools and environments, an episode.", "tool_seconds", "s", ("agent",)
        ),
        _whole("Step", "Steps finished in this job.", "number"),
        _whole("Loss", "The objective of the step.", "loss"),
        _whole("Gradient norm", "Before clipping.", "grad_norm"),
    ]

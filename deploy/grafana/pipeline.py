"""Where does the time go, and what would more hardware help?"""

from grafana_foundation_sdk.models.dashboard import DynamicConfigValue

from deploy.grafana.panels import Panel, answer, chart, rate


def panels() -> list[Panel]:
    return [
        answer(
            "Which service should I add a GPU to?",
            "What steps waited for most in the last five minutes; `millrace status` says the same.",
            "{{stage}}",
            "max by (stage) (millrace_bottleneck) == 1",
            otherwise="No job is training",
        ).override_by_name("reward", [DynamicConfigValue("displayName", "None: rewards or tools")]),
        chart(
            "Where the time goes",
            "The share of time in which a step waited for each stage.",
            "percentunit",
            {"{{stage}}": rate("millrace_step_wait_seconds_total", "stage")},
        ),
        chart(
            "Backlog",
            "Groups that wait for a stage or are in it.",
            "short",
            {"{{stage}}": "max by (stage) (millrace_backlog_groups)"},
        ),
        chart(
            "Step time",
            "From one step to the next.",
            "s",
            {"step": "max(millrace_step_seconds)"},
        ),
        chart(
            "Tokens a second",
            "Trained tokens include the prompts.",
            "short",
            {
                verb: rate(f"millrace_{verb}_tokens_total")
                for verb in ("generated", "scored", "trained")
            },
        ),
        chart(
            "Staleness",
            "How many versions old a step's samples were.",
            "short",
            {"mean": "max(millrace_step_staleness)", "most": "max(millrace_step_max_staleness)"},
        ),
        chart(
            "Weight transfer",
            "Sent to all rollout workers. A snapshot means that one joined or fell behind.",
            "Bps",
            {"{{kind}}": rate("millrace_weight_bytes_total", "kind")},
        ),
        chart(
            "Delta size",
            "What one worker needs to follow one step.",
            "bytes",
            {"delta": "max(millrace_step_delta_bytes)"},
        ),
        chart(
            "Weight version",
            "The newest that each rollout worker holds.",
            "short",
            {"{{instance}}": 'max by (instance) (millrace_weight_version{component="rollout"})'},
        ),
        chart(
            "Workers",
            "Those with a heartbeat. Each rank of the learner counts.",
            "short",
            {"{{role}}": "max by (role) (millrace_workers)"},
        ),
        chart(
            "Turns on devices",
            "Devices in use, and awaited because another service has them.",
            "short",
            {"{{component}} {{state}}": rate("millrace_device_seconds_total", "component, state")},
        ),
        chart(
            "GPU memory",
            "Used on each GPU, by all processes.",
            "bytes",
            {"{{gpu}}": "max by (gpu) (millrace_gpu_memory_used_bytes)"},
        ),
        chart(
            "Groups a second",
            "By their fate in the ledger.",
            "short",
            {"{{fate}}": rate("millrace_groups_total", "fate")},
        ),
        chart(
            "Errors a second",
            "Rewards that failed or timed out, and failed calls to a teacher.",
            "short",
            {
                "reward {{kind}}": rate("millrace_reward_mishaps_total", "kind"),
                "teacher": rate("millrace_scoring_errors_total"),
            },
        ),
        chart(
            "Jobs",
            "Those that have not ended.",
            "short",
            {"{{state}}": 'max by (state) (millrace_jobs{state=~"queued|running|paused"})'},
        ),
        chart(
            "Free storage",
            "On the disk that holds jobs and checkpoints.",
            "bytes",
            {"free": "min(millrace_storage_free_bytes)"},
        ),
    ]

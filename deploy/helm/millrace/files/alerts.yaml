# For Compose and the chart, which narrows each stack!="" to its own release.
# docs/deploy.md says what to do about each.
groups:
  - name: millrace
    rules:
      - alert: MillraceJobStalled
        # Loading a large model also counts as no progress, hence the long wait.
        expr: max by (stack) (millrace_job_stalled{stack!=""}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The job makes no progress. `millrace status` says why.

      - alert: MillraceStageDown
        # A stack may have no teacher, so one is missed only if there was one in the last day.
        expr: |
          max by (stack, role) (millrace_workers{stack!=""}) == 0
          unless
          max by (stack, role) (max_over_time(millrace_workers{stack!="", role="teacher"}[1d])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.role }} worker is alive.

      - alert: MillraceApiDown
        # On Kubernetes the target goes with its pod, so `up` may be absent and not 0.
        expr: |
          group by (stack) (last_over_time(up{stack!="", component="api"}[1d]))
          unless on (stack) up{stack!="", component="api"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The api does not answer, so nothing reports on jobs, workers or the disk.

      - alert: MillraceRedisDown
        expr: max by (stack) (millrace_redis_up{stack!=""}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The api cannot use Redis.

      # In the next two, a step number that fell means another job, whose past says nothing.
      - alert: MillraceSamplerGapGrowing
        expr: |
          max by (stack) (
            millrace_step_sampler_gap{stack!=""} > 0.2
            or
            millrace_step_sampler_gap{stack!=""} > 0.05
              and millrace_step_sampler_gap{stack!=""}
                > 2 * quantile_over_time(0.1, millrace_step_sampler_gap{stack!=""}[2h])
              and resets(millrace_step_number{stack!=""}[2h]) == 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sampler and learner differ by {{ $value | printf "%.2f" }} nats a token.

      - alert: MillraceEntropyCollapsing
        expr: |
          min by (stack) (
            millrace_step_entropy{stack!=""} < 0.01
            or
            millrace_step_entropy{stack!=""}
                < quantile_over_time(0.9, millrace_step_entropy{stack!=""}[2h]) / 4
              and resets(millrace_step_number{stack!=""}[2h]) == 0
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Entropy has fallen to {{ $value | printf "%.3f" }} nats a token.

      - alert: MillraceGroupsFailing
        expr: |
          sum by (stack) (rate(millrace_groups_total{stack!="", fate="failed"}[30m]))
            / sum by (stack) (rate(millrace_groups_total{stack!=""}[30m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of groups fail."

      - alert: MillraceDiskFull
        expr: |
          min by (stack) (
            millrace_storage_free_bytes{stack!=""} / millrace_storage_size_bytes{stack!=""}
          ) < 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the storage folder's disk is free.

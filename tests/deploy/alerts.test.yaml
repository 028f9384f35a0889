# For `promtool test rules`. In each test, one stack is ill and those that only look so stay quiet.
rule_files: [../../deploy/helm/millrace/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'millrace_job_stalled{stack="ill"}', values: 1x30}
      - {series: 'millrace_job_stalled{stack="loading"}', values: 1x10 0x20}
    alert_rule_test:
      - {alertname: MillraceJobStalled, eval_time: 9m}
      - alertname: MillraceJobStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: &critical {stack: ill, severity: critical}
            exp_annotations: {summary: The job makes no progress. `millrace status` says why.}

  - interval: 1m
    input_series:
      - {series: 'millrace_workers{stack="ill", role="rollout"}', values: 0x30}
      - {series: 'millrace_workers{stack="ill", role="teacher"}', values: 1x5 0x25}
      - {series: 'millrace_workers{stack="ill", role="learner"}', values: 1x30}
      - {series: 'millrace_workers{stack="untaught", role="teacher"}', values: 0x30}
      - {series: 'millrace_workers{stack="restarted", role="learner"}', values: 1x15 0x5 1x10}
    alert_rule_test:
      - alertname: MillraceStageDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {stack: ill, severity: critical, role: rollout}
            exp_annotations: {summary: No rollout worker is alive.}
          - exp_labels: {stack: ill, severity: critical, role: teacher}
            exp_annotations: {summary: No teacher worker is alive.}

  - interval: 1m
    input_series:
      - {series: 'up{stack="ill", component="api"}', values: 1x5 0x25}
      - {series: 'up{stack="gone", component="api"}', values: 1x5 stale}
      - {series: 'up{stack="moved", component="api", instance="old"}', values: 1x5 stale}
      - {series: 'up{stack="moved", component="api", instance="new"}', values: _x6 1x25}
      - {series: 'up{stack="moved", component="rollout"}', values: 0x30}
    alert_rule_test:
      - alertname: MillraceApiDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: &silent
              summary: The api does not answer, so nothing reports on jobs, workers or the disk.
          - {exp_labels: {stack: gone, severity: critical}, exp_annotations: *silent}

  - interval: 1m
    input_series:
      - {series: 'millrace_redis_up{stack="ill"}', values: 0x10}
      - {series: 'millrace_redis_up{stack="restarted"}', values: 1x4 0 1x5}
    alert_rule_test:
      - alertname: MillraceRedisDown
        eval_time: 5m
        exp_alerts:
          - {exp_labels: *critical, exp_annotations: {summary: The api cannot use Redis.}}

  - interval: 1m
    input_series:
      - {series: 'millrace_step_number{stack="ill"}', values: 0+1x90}
      - {series: 'millrace_step_number{stack="steady"}', values: 0+1x90}
      - {series: 'millrace_step_number{stack="next-job"}', values: 0+1x59 0+1x30}
      - {series: 'millrace_step_sampler_gap{stack="ill"}', values: 0.02x59 0.08x30}
      - {series: 'millrace_step_sampler_gap{stack="steady"}', values: 0.08x90}
      - {series: 'millrace_step_sampler_gap{stack="next-job"}', values: 0.02x59 0.08x30}
      - {series: 'millrace_step_sampler_gap{stack="from-the-start"}', values: 0.5x90}
      - {series: 'millrace_step_entropy{stack="ill"}', values: 1x59 0.2x30}
      - {series: 'millrace_step_entropy{stack="steady"}', values: 0.3-0.001x90}
      - {series: 'millrace_step_entropy{stack="next-job"}', values: 1x59 0.2x30}
      - {series: 'millrace_step_entropy{stack="from-the-start"}', values: 0.005x90}
    alert_rule_test:
      - alertname: MillraceSamplerGapGrowing
        eval_time: 80m
        exp_alerts:
          - exp_labels: &warning {stack: ill, severity: warning}
            exp_annotations: {summary: Sampler and learner differ by 0.08 nats a token.}
          - exp_labels: {stack: from-the-start, severity: warning}
            exp_annotations: {summary: Sampler and learner differ by 0.50 nats a token.}
      - alertname: MillraceEntropyCollapsing
        eval_time: 80m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: {summary: Entropy has fallen to 0.200 nats a token.}
          - exp_labels: {stack: from-the-start, severity: warning}
            exp_annotations: {summary: Entropy has fallen to 0.005 nats a token.}

  - interval: 1m
    input_series:
      - {series: 'millrace_groups_total{stack="ill", fate="failed"}', values: 0+10x60}
      - {series: 'millrace_groups_total{stack="ill", fate="trained"}', values: 0+30x60}
      - {series: 'millrace_groups_total{stack="well", fate="failed"}', values: 0+1x60}
      - {series: 'millrace_groups_total{stack="well", fate="trained"}', values: 0+30x60}
      - {series: 'millrace_groups_total{stack="idle", fate="failed"}', values: 50x60}
    alert_rule_test:
      - alertname: MillraceGroupsFailing
        eval_time: 45m
        exp_alerts:
          - {exp_labels: *warning, exp_annotations: {summary: 25% of groups fail.}}

  - interval: 1m
    input_series:
      - {series: 'millrace_storage_free_bytes{stack="ill"}', values: 5x10}
      - {series: 'millrace_storage_size_bytes{stack="ill"}', values: 100x10}
      - {series: 'millrace_storage_free_bytes{stack="well"}', values: 20x10}
      - {series: 'millrace_storage_size_bytes{stack="well"}', values: 100x10}
    alert_rule_test:
      - alertname: MillraceDiskFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: {summary: Only 5% of the storage folder's disk is free.}

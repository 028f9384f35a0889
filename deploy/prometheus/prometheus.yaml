# For Compose. Alerts and dashboards rely on two target labels, `stack` and `component`, which the
# chart's ServiceMonitor sets too.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: millrace
    static_configs:
      - labels: {stack: millrace}
        targets:
          - api:8000
          - learner:8000
          - rollout:8000
          - teacher:8000
          # These are down unless .env asks for them, which raises no alert.
          - sandbox:8000
          - rollout-2:8000
          - rollout-3:8000
          - rollout-4:8000
          - teacher-2:8000
          - teacher-3:8000
    relabel_configs:
      - {source_labels: [__address__], regex: "([a-z]+).*", target_label: component}
      - {source_labels: [__address__], regex: "(.+):.*", target_label: instance}

{{- $values := .Values.rollout }}
{{- $scaling := $values.autoscaling }}
{{- $env := dict "MILLRACE_RELAY_PORT" 50051 }}
{{- $peers := dict "podSelector" (include "millrace.selector" (list . "rollout") | fromYaml) }}
{{- $secrets := list "worker_secret" "redis_password" }}
{{- if .Values.sandbox.replicas }}
{{- $_ := set $env "MILLRACE_SANDBOX_URL" (printf "http://%s-sandbox:8000" (include "millrace.name" .)) }}
{{- $secrets = append $secrets "sandbox_secret" }}
{{- end }}
{{- include "millrace.service" (dict
  "root" . "component" "rollout" "values" $values "env" $env "secrets" $secrets
  "replicas" (ternary "auto" $values.replicas $scaling.enabled)
  "ingress" (list (dict "from" (list $peers) "ports" (list (dict "port" 50051))))
  "envSecrets" (dict "MILLRACE_SECRET_" .Values.secrets.jobs)
) }}
{{- if $scaling.enabled }}
{{- if or (lt (int $values.replicas) 1) (gt (int $values.replicas) (int $scaling.maxReplicas)) }}
{{- fail "rollout.replicas: with autoscaling, it must be from 1 to rollout.autoscaling.maxReplicas" }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "millrace.metadata" (list . "rollout") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "millrace.name" . }}-rollout}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: millrace_backlog_groups
          selector:
            matchLabels: {stack: {{ include "millrace.stack" . | quote }}, stage: rollout}
        target: {type: AverageValue, averageValue: {{ quote $scaling.groupsPerReplica }}}
  # The backlog swings with every step, and a new worker takes minutes to load.
  behavior:
    scaleUp: {stabilizationWindowSeconds: 60}
    scaleDown: {stabilizationWindowSeconds: 900}
{{- end }}

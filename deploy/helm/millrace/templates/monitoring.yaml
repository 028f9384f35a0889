{{- $stack := include "millrace.stack" . }}
{{- if .Values.monitoring.operator }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "millrace.metadata" (list . "metrics" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    {{- include "millrace.selector" (list .) | nindent 4 }}
  endpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: stack, replacement: {{ quote $stack }}}
        - action: replace
          targetLabel: component
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "millrace.metadata" (list . "alerts" .Values.monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `stack!=""` (printf "stack=%q" $stack) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "millrace.metadata" (list . "dashboards" .Values.monitoring.dashboardLabels) | nindent 2 }}
data:
  {{- /* Grafana wants each release's copy to have a file name, uid and title of its own. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  {{- $board := $.Files.Get $path | replace "label_values(millrace_redis_up," (printf `label_values(millrace_redis_up{stack=\"%s\"},` $stack) | fromJson }}
  {{- $_ := set $board "uid" (printf "%s-%s" $board.uid (sha256sum $stack | trunc 8)) }}
  {{- $_ := set $board "title" (printf "%s (%s)" $board.title $stack) }}
  {{ $stack }}.{{ base $path }}: {{ toJson $board | quote }}
  {{- end }}
{{- end }}

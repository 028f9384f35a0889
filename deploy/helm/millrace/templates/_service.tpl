{{/*
One service: its workload, Service and NetworkPolicy. It takes a dict of

  root        the chart's context
  component   what it is; by default it runs `millrace serve COMPONENT`
  values      its block of values.yaml

and optionally

  name        if the component has several workloads
  target      the image's target, if not gpu or cpu
  command
  env         further variables, each a value or a valueFrom
  envSecrets  Secrets whose keys become variables, by their prefix
  secrets     which keys of the release's Secret it can read; worker_secret and redis_password by default.
              Without worker_secret it also gets no hub token, cache or models
  storage     whether it mounts the jobs' folder
  ports       by name, with the one to probe as `http`
  callers     the components that may reach it
  ingress     further NetworkPolicy rules
  affinity    terms that it requires of its node's pods
  statefulSet the name of one, in place of a Deployment
  replicas    in place of values.replicas; "auto" leaves it to an autoscaler
  bare        for a program that is not Millrace: no common variables or HTTP probes
*/}}
{{- define "millrace.service" -}}
{{- $root := .root -}}
{{- $name := .name | default .component -}}
{{- $ports := .ports | default (dict "http" 8000) -}}
{{- $own := dict "app.kubernetes.io/component" .component "millrace/workload" $name -}}
{{- $labels := merge (include "millrace.labels" $root | fromYaml) $own -}}
{{- $replicas := dig "replicas" (dig "replicas" 1 .values) . | toString -}}
apiVersion: apps/v1
kind: {{ if .statefulSet }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "millrace.metadata" (list $root (.statefulSet | default $name) $own) | nindent 2 }}
spec:
  {{- if ne $replicas "auto" }}
  replicas: {{ $replicas }}
  {{- end }}
  {{- if .statefulSet }}
  serviceName: {{ include "millrace.name" $root }}-{{ $name }}
  podManagementPolicy: Parallel
  {{- else }}
  # A new pod may need the old one's GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
      {{- with .values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "millrace.pod" (set (omit . "ports") "ports" $ports) | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "millrace.metadata" (list $root $name $own) | nindent 2 }}
spec:
  {{- if .statefulSet }}
  # Ranks find each other by name before any of them is ready.
  clusterIP: None
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{ toJson $labels }}
  ports:
    {{- range $port, $number := $ports }}
    - {name: {{ $port }}, port: {{ $number }}, targetPort: {{ $port }}}
    {{- end }}
{{- if $root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "millrace.metadata" (list $root $name $own) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ toJson $labels }}
  policyTypes: [Ingress]
  ingress:
    {{- with .callers }}
    - from:
        - podSelector: {{ include "millrace.selector" (prepend . $root) | fromYaml | toJson }}
      ports:
        {{- range $ports }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
    {{- if and $ports.http $root.Values.networkPolicy.monitoring }}
    - from: {{ toJson $root.Values.networkPolicy.monitoring }}
      ports: [{port: {{ $ports.http }}}]
    {{- end }}
    {{- range .ingress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}

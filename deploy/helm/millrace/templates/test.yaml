{{- $teachers := .Values.teacher.replicas }}
{{- range .Values.teacherPools }}{{ $teachers = add $teachers (dig "replicas" 1 .) }}{{ end }}
{{- $ranks := mul .Values.learner.hosts (max 1 .Values.learner.gpus) -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "millrace.metadata" (list . "test" (dict "app.kubernetes.io/component" "test")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "millrace.podDefaults" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      image: {{ .Values.api.image | default (include "millrace.image" (list . "api")) | quote }}
      {{- include "millrace.containerDefaults" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/check.py" | quote }}]
      env:
        - {name: MILLRACE_URL, value: {{ include "millrace.url" . | quote }}}
        - {name: PATIENCE_SECONDS, value: "240"}
        - name: WORKERS
          value: {{ dict "learner" $ranks "rollout" .Values.rollout.replicas "teacher" $teachers | toJson | quote }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}

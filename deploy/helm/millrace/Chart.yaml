apiVersion: v2
name: millrace
description: Asynchronous post-training of language models with RL and on-policy distillation
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

apiVersion: v2
name: modelserver
description: Runs language models on Kubernetes, behind the OpenAI and Anthropic APIs.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"

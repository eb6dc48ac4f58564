groups:
  - name: modelserver
    rules:
      - alert: ModelServerDown
        expr: max by (model) (modelserver_model_ready_replicas) == 0 and max by (model) (modelserver_model_wanted_replicas) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model }} has had no ready replica for 15 minutes. See `modelserver status`."}
      - alert: ModelServerDegraded
        expr: max by (model) (modelserver_model_degraded) == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} needs attention. See `modelserver status`."}
      - alert: ModelServerEngineRestarting
        expr: sum by (model) (increase(modelserver_engine_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations: {summary: "The engine of {{ $labels.model }} keeps being restarted. Its pods' logs say why."}
      - alert: ModelServerQueueing
        expr: sum by (model) (modelserver_requests_waiting) > sum by (model) (modelserver_requests_running)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More requests wait for {{ $labels.model }} than it is answering. Give it more replicas."}
      - alert: ModelServerLosingAnswers
        expr: >-
          sum by (model) (increase(modelserver_gateway_streams_cut_total[10m])) > 0
          or sum by (model) (increase(modelserver_gateway_requests_total{status="502"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The gateway could not finish some answers of {{ $labels.model }}."}
      - alert: ModelServerOperatorAbsent
        expr: absent(modelserver_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No operator leads. Models go on serving, but none is changed, healed or woken."}

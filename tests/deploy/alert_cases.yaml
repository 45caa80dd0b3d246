# For `promtool test rules`.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: a spool that rises and falls with each flush raises nothing
    interval: 1m
    input_series:
      - {series: forebay_spool_used_bytes, values: 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60 0 60}
      - {series: forebay_spool_limit_bytes, values: 1000x17}
    alert_rule_test:
      - {eval_time: 17m, alertname: ForebaySpoolFilling}
  - name: a sink that hangs and then is late is announced long before the spool is full
    interval: 1m
    input_series:
      - {series: forebay_spool_used_bytes, values: 0+20x17}
      - {series: forebay_spool_limit_bytes, values: 1000x17}
      - {series: 'forebay_problem{kind="sink_stalled",subject="lake",severity="warning"}', values: 1x9 stale}
      - {series: 'forebay_problem{kind="sink_late",subject="lake",severity="warning"}', values: _x10 1x7}
    alert_rule_test:
      - eval_time: 15m
        alertname: ForebaySpoolFilling
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The spool is 30% full, and room is running out."}
      - eval_time: 15m
        alertname: ForebaySinkStalled
        exp_alerts:
          - exp_labels: {severity: warning, subject: lake}
            exp_annotations: {summary: "Sink lake does not answer, or is behind."}
  - name: a spool that stays nearly full is announced
    interval: 1m
    input_series:
      - {series: forebay_spool_used_bytes, values: 900x7}
      - {series: forebay_spool_limit_bytes, values: 1000x7}
      - {series: 'forebay_problem{kind="spool_filling",severity="warning"}', values: 1x7}
    alert_rule_test:
      - eval_time: 6m
        alertname: ForebaySpoolFilling
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The spool is 90% full, and room is running out."}
  - name: misfits are announced while they are more than a notice
    interval: 1m
    input_series:
      - {series: 'forebay_problem{kind="misfits",subject="events",severity="warning"}', values: 1x5 stale}
      - {series: 'forebay_problem{kind="misfits",subject="events",severity="notice"}', values: _x6 1x9}
    alert_rule_test:
      - eval_time: 1m
        alertname: ForebayValuesDoNotFit
        exp_alerts:
          - exp_labels: {severity: warning, subject: events, kind: misfits}
            exp_annotations:
              summary: "Values of the stream events don't fit. `forebay status` shows an example."
      - {eval_time: 8m, alertname: ForebayValuesDoNotFit}
  - name: refusals and a stuck stream are announced once they last, until they end
    interval: 1m
    input_series:
      - {series: 'forebay_sink_stuck_events{sink="db",stream="orders",reason="access_denied"}', values: 7x12 stale}
      - {series: 'forebay_problem{kind="refusals",severity="warning"}', values: 1x12 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: ForebayStreamStuck}
      - {eval_time: 1m, alertname: ForebayRequestsRefused}
      - eval_time: 11m
        alertname: ForebayStreamStuck
        exp_alerts:
          - exp_labels: {severity: warning, sink: db, stream: orders, reason: access_denied}
            exp_annotations: {summary: "Sink db fails to take the stream orders: access_denied."}
      - eval_time: 11m
        alertname: ForebayRequestsRefused
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Clients' requests are refused. `forebay status` says whose, and why."}
      - {eval_time: 15m, alertname: ForebayStreamStuck}
      - {eval_time: 15m, alertname: ForebayRequestsRefused}
  - name: a takeover raises nothing unless it is stuck
    interval: 1m
    input_series:
      - {series: 'forebay_problem{kind="takeover_stuck",subject="a1",severity="notice"}', values: _ 1 stale 1x4 stale}
      - {series: 'forebay_problem{kind="takeover_stuck",subject="a1",severity="warning"}', values: _x8 1x9}
    alert_rule_test:
      - {eval_time: 1m, alertname: ForebayTakeoverStuck}
      - eval_time: 15m
        alertname: ForebayTakeoverStuck
        exp_alerts:
          - exp_labels: {severity: warning, kind: takeover_stuck, subject: a1}
            exp_annotations: {summary: "The events of a collector that is gone wait in the spool's bucket."}

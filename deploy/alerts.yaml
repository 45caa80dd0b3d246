# Prometheus alert rules. docs/runbook.md says what to do about each.
# forebay_problem is the collector's own judgement, as `forebay status` and the console show it.
# These rules say how long each kind of problem may last.
groups:
  - name: forebay
    rules:
      - alert: ForebayNotReady
        expr: forebay_problem{kind="not_ready"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The collector is refusing events."
      - alert: ForebayProcessDown
        expr: forebay_problem{kind="process_down"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.subject }} process does not answer."
      - alert: ForebayDeliveryHeldUp
        expr: forebay_problem{kind="delivery_held_up"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Delivery can't use the spool."
      - alert: ForebaySpoolDamaged
        # It lasts until SPOOL/damaged is removed. A torn write is no loss, and doesn't count.
        expr: forebay_problem{kind="spool_damaged"}
        labels: {severity: critical}
        annotations:
          summary: "Acknowledged events were lost to damage in the spool. Keep its disk."
      - alert: ForebaySpoolFilling
        # Also ahead of time, if the spool or its disk is going to be full within an hour.
        expr: |
          forebay_spool_used_bytes / forebay_spool_limit_bytes
            and ignoring (kind, severity) (
              forebay_problem{kind="spool_filling"}
              or predict_linear(forebay_spool_used_bytes[15m], 3600) > forebay_spool_limit_bytes
              or predict_linear(forebay_spool_disk_free_bytes[15m], 3600) < 0
            )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The spool is {{ $value | humanizePercentage }} full, and room is running out."
      - alert: ForebaySinkFailing
        expr: forebay_problem{kind="sink_failing"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.subject }} fails. Its events wait in the spool."
      - alert: ForebaySinkStalled
        expr: max without (kind) (forebay_problem{kind=~"sink_stalled|sink_late"})
        for: 8m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.subject }} does not answer, or is behind."
      - alert: ForebayStreamStuck
        # Which streams a failing or stalled sink holds up.
        expr: forebay_sink_stuck_events > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.sink }} fails to take the stream {{ $labels.stream }}: {{ $labels.reason }}."
      - alert: ForebaySinkRefusing
        expr: forebay_problem{kind="sink_refusing"}
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Sink {{ $labels.subject }} makes dead letters of all of a stream's events."
      - alert: ForebayTakeoverStuck
        # Keep it well above --takeover-after.
        expr: max without (severity) (forebay_problem{kind="takeover_stuck"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The events of a collector that is gone wait in the spool's bucket."
      - alert: ForebayUpkeepFailing
        expr: forebay_problem{kind="upkeep_failing"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Upkeep of sink {{ $labels.subject }} fails, so old rows may outlast retention."
      - alert: ForebaySourceFailing
        expr: forebay_problem{kind="source_failing"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.subject }} fails."
      - alert: ForebaySourceBehind
        expr: forebay_problem{kind="source_behind"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.subject }} is over 100,000 messages behind."
      - alert: ForebaySourceMissedMessages
        expr: forebay_problem{kind="source_missed"}
        labels: {severity: critical}
        annotations:
          summary: "The broker removed messages before source {{ $labels.subject }} read them."
      - alert: ForebayRequestsRefused
        expr: max without (kind) (forebay_problem{kind=~"refusals|token_refused", severity="warning"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Clients' requests are refused. `forebay status` says whose, and why."
      - alert: ForebayManyDeadLetters
        expr: forebay_problem{kind="dead_letters", severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: "A large share of the events are becoming dead letters."
      - alert: ForebayDeadLetters
        expr: forebay_problem{kind="dead_letters", severity="notice"}
        labels: {severity: info}
        annotations:
          summary: "Events are becoming dead letters."
      - alert: ForebayValuesDoNotFit
        expr: forebay_problem{kind="misfits", severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: "Values of the stream {{ $labels.subject }} don't fit. `forebay status` shows an example."

# For one installation. Each alert has an entry in docs/operating/runbook.md.
groups:
  - name: tollbook
    rules:
      # A target that leaves DNS or Kubernetes discovery has no `up` at all. It counts as down
      # while its job has fewer targets than it had for 10 minutes of the last hour, so the
      # pods that a rolling update has replaced do not.
      - alert: TollbookDown
        expr: |
          up{job=~".*tollbook.*"} == 0
          or (
            last_over_time(up{job=~".*tollbook.*"}[1h])
            unless up{job=~".*tollbook.*"}
            unless on (job) count by (job) (up{job=~".*tollbook.*"})
              >= max_over_time(min_over_time(count by (job) (up{job=~".*tollbook.*"})[10m:1m])[1h:1m])
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or is gone"
          runbook: docs/operating/runbook.md#tollbookdown

      - alert: TollbookNoControl
        expr: absent(tollbook_role{role="control"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No process has the control role, so no spool is freed"
          runbook: docs/operating/runbook.md#tollbooknocontrol

      - alert: TollbookNotReady
        expr: tollbook_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          runbook: docs/operating/runbook.md#tollbooknotready

      - alert: TollbookTaskFailing
        expr: tollbook_task_failing{task!="reading the hot tenants"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} fails on {{ $labels.instance }}"
          runbook: docs/operating/runbook.md#tollbooktaskfailing

      # One failure is not enough, since any client can cause it by sending gRPC to a server that speaks only HTTP.
      - alert: TollbookUpstreamDead
        expr: tollbook_upstream_up == 0 and increase(tollbook_upstream_failures_total[3m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }}, an upstream of {{ $labels.service }}, does not answer {{ $labels.instance }}"
          runbook: docs/operating/runbook.md#tollbookupstreamdead

      - alert: TollbookSecretUnreadable
        expr: tollbook_services_lacking_secrets > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers 502 because it cannot read a secret in upstream_headers"
          runbook: docs/operating/runbook.md#tollbooksecretunreadable

      - alert: TollbookDeliveryStalled
        expr: tollbook_spool_age_seconds > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Records of {{ $labels.instance }} have waited {{ $value | humanizeDuration }} to be verified"
          runbook: docs/operating/runbook.md#tollbookdeliverystalled

      - alert: TollbookSpoolFilling
        expr: max(tollbook_spool_used_bytes / tollbook_spool_full_bytes or tollbook_fullest_spool_ratio) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A spool is {{ $value | humanizePercentage }} full"
          runbook: docs/operating/runbook.md#tollbookspoolfilling

      - alert: TollbookRequestsRefused
        expr: increase(tollbook_requests_without_record_total{cause="refused"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers 503 because it cannot record"
          runbook: docs/operating/runbook.md#tollbookrequestsrefused

      - alert: TollbookRequestsUnrecorded
        expr: increase(tollbook_requests_without_record_total{cause="unrecorded"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has served requests without a record"
          runbook: docs/operating/runbook.md#tollbookrequestsunrecorded

      # Long streams are overdue too, but they end, and a client that leaves during the question has no
      # outcome. So this looks for a pile that keeps growing.
      - alert: TollbookOutcomesMissing
        expr: >-
          delta(tollbook_outcomes_overdue[15m]) + increase(tollbook_outcomes_lost_total[15m])
          > 0.01 * increase(tollbook_outcomes_received_total[15m])
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "A proxy serves requests whose outcomes do not reach {{ $labels.instance }}, so they are not billed"
          runbook: docs/operating/runbook.md#tollbookoutcomesmissing

      - alert: TollbookEventsStalled
        expr: tollbook_events_spool_age_seconds > 120 or tollbook_events_spool_ratio > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The events that {{ $labels.instance }} has accepted are not being verified"
          runbook: docs/operating/runbook.md#tollbookeventsstalled

      - alert: TollbookEventsRefused
        expr: sum(increase(tollbook_events_refused_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events are being refused, and are not billed"
          runbook: docs/operating/runbook.md#tollbookeventsrefused

      - alert: TollbookEventsTopicBehind
        expr: max(tollbook_events_topic_lag_messages) > 300 * sum(rate(tollbook_events_written_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5 minutes of events wait in their topic"
          runbook: docs/operating/runbook.md#tollbookeventstopicbehind

      - alert: TollbookConsumersBehind
        expr: sum(max by (topic) (tollbook_consumer_lag_messages)) > 60 * (sum(rate(tollbook_consumed_messages_total[5m])) or vector(0))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over a minute of messages waits in Kafka"
          runbook: docs/operating/runbook.md#tollbookconsumersbehind

      - alert: TollbookShardDown
        expr: max by (shard) (tollbook_warehouse_shard_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of the warehouse is down or refused, so no total can be read"
          runbook: docs/operating/runbook.md#tollbooksharddown

      - alert: TollbookProofBehind
        expr: max(tollbook_proof_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nothing can be proven for the last {{ $value | humanizeDuration }}"
          runbook: docs/operating/runbook.md#tollbookproofbehind

      - alert: TollbookStreamsLost
        expr: max(tollbook_lost_streams{waiver="operator"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} streams have fallen silent, and the policy will not waive them"
          runbook: docs/operating/runbook.md#tollbookstreamslost

      # The series is absent while a control process that has just started audits every day.
      - alert: TollbookRecordsLost
        expr: max(tollbook_dates_with_lost_records) > 0
        for: 5m
        keep_firing_for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The warehouse has lost or altered verified records of {{ $value }} days"
          runbook: docs/operating/runbook.md#tollbookrecordslost

      - alert: TollbookDeadLetters
        expr: max by (cause) (delta(tollbook_dead_letters[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "There are new {{ $labels.cause }} messages"
          runbook: docs/operating/runbook.md#tollbookdeadletters

      - alert: TollbookSnapshotStale
        expr: tollbook_snapshot_age_seconds > 60 unless tollbook_snapshot_rejected == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} may lack changes and revocations"
          runbook: docs/operating/runbook.md#tollbooksnapshotstale

      - alert: TollbookSnapshotRejected
        expr: tollbook_snapshot_rejected == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} rejects the configuration, and takes no revocation"
          runbook: docs/operating/runbook.md#tollbooksnapshotrejected

      - alert: TollbookDegraded
        expr: tollbook_lease_shards_down > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the allocator of {{ $value }} shards"
          runbook: docs/operating/runbook.md#tollbookdegraded

      - alert: TollbookCeilingsUnknown
        expr: sum(increase(tollbook_decisions_total{scope="outage"}[2m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests get 503 because gateways cannot check their ceilings"
          runbook: docs/operating/runbook.md#tollbookceilingsunknown

      - alert: TollbookNoStandby
        expr: tollbook_standby_ratio == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could serve no ceiling in an outage"
          runbook: docs/operating/runbook.md#tollbooknostandby

      - alert: TollbookAllocatorSlow
        expr: sum(rate(tollbook_lease_timeouts_total[5m])) / sum(rate(tollbook_lease_decisions_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests wait for an allocator in vain"
          runbook: docs/operating/runbook.md#tollbookallocatorslow

      - alert: TollbookSheddingPaid
        expr: sum by (tier) (rate(tollbook_decisions_total{scope="overload", tier!="free"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Requests of the {{ $labels.tier }} tier are being shed"
          runbook: docs/operating/runbook.md#tollbooksheddingpaid

      # Each control process does all of this work, so it has stalled only if none keeps up.
      - alert: TollbookBalancesStalled
        expr: min(tollbook_adjustments_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Balances and spend limits have not followed the books for {{ $value | humanizeDuration }}"
          runbook: docs/operating/runbook.md#tollbookbalancesstalled

      - alert: TollbookWebhooksFailed
        expr: max(tollbook_webhook_events{state="failed"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} webhook events were given up on"
          runbook: docs/operating/runbook.md#tollbookwebhooksfailed

      - alert: TollbookStripeStalled
        expr: max(tollbook_stripe_waiting) > 0 and max(delta(tollbook_stripe_waiting[15m])) >= 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} documents are waiting for Stripe"
          runbook: docs/operating/runbook.md#tollbookstripestalled

      - alert: TollbookCloseFailing
        expr: sum(increase(tollbook_closes_total{result!="done"}[2h])) > 0 unless sum(increase(tollbook_closes_total{result="done"}[2h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Closes fail, or find the books incomplete"
          runbook: docs/operating/runbook.md#tollbookclosefailing

      - alert: TollbookCloseOverdue
        expr: time() - max(tollbook_last_close_timestamp_seconds) > 35 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No period has been closed for {{ $value | humanizeDuration }}"
          runbook: docs/operating/runbook.md#tollbookcloseoverdue

      - alert: TollbookCertificateExpiring
        expr: tollbook_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within a week"
          runbook: docs/operating/runbook.md#tollbookcertificateexpiring

# promtool test rules alerts_test.yml
#
# Every series is sound for 20 minutes, and then goes wrong. No alert may fire before, and each must after.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tollbook", instance="a"}', values: 1x20 0x70}
      - {series: 'up{job="other", instance="b"}', values: 0x90}
      - {series: 'tollbook_role{role="control"}', values: 1x20 stale}
      - {series: tollbook_ready, values: 0x2 1x17 0x70} # a start is no fault
      - {series: 'tollbook_task_failing{task="consuming"}', values: 0x20 1x70}
      - {series: 'tollbook_task_failing{task="reading the hot tenants"}', values: 1x90}
      - {series: 'tollbook_upstream_up{protocol="http"}', values: 1x20 0x70}
      - {series: 'tollbook_upstream_failures_total{protocol="http"}', values: 2x20 3+6x70}
      - {series: 'tollbook_upstream_up{protocol="grpc"}', values: 1x5 0x85} # one stray call is no fault
      - {series: 'tollbook_upstream_failures_total{protocol="grpc"}', values: 0x5 3x85}
      - {series: tollbook_services_lacking_secrets, values: 0x20 1x70}
      - {series: tollbook_spool_age_seconds, values: 2x20 60+60x70}
      - {series: tollbook_spool_used_bytes, values: 10x20 60x70}
      - {series: tollbook_spool_full_bytes, values: 100x90}
      - {series: 'tollbook_requests_without_record_total{cause="refused"}', values: 7x20 8+1x70}
      - {series: 'tollbook_requests_without_record_total{cause="unrecorded"}', values: 7x20 8+1x70}
      - {series: 'tollbook_requests_without_record_total{cause="unknown"}', values: 0+100x90}
      - {series: tollbook_outcomes_overdue, values: 0 40x19 50+10x70} # streams that stay open are no fault
      - {series: tollbook_outcomes_received_total, values: 0+100x90}
      - {series: tollbook_outcomes_lost_total, values: 0x90}
      - {series: tollbook_events_spool_age_seconds, values: 2x20 60+60x70}
      - {series: tollbook_events_spool_ratio, values: 0.1x90}
      - {series: tollbook_events_refused_total, values: 3x20 4+1x70}
      - {series: tollbook_events_written_total, values: 0+600x20 12000x70}
      - {series: tollbook_events_topic_lag_messages, values: 0x5 50x85}
      # Two control processes report the same lag, which is 40 s of the consumers' work. Then those are gone.
      - {series: 'tollbook_consumer_lag_messages{topic="t", instance="a"}', values: 0x5 4000x85}
      - {series: 'tollbook_consumer_lag_messages{topic="t", instance="b"}', values: 0x5 4000x85}
      - {series: tollbook_consumed_messages_total, values: 0+6000x20 stale}
      - {series: 'tollbook_warehouse_shard_up{shard="1"}', values: 1x9 0 1x80} # a restart is no fault
      - {series: 'tollbook_warehouse_shard_up{shard="2"}', values: 1x20 0x70}
      - {series: tollbook_proof_lag_seconds, values: 3x20 60+60x70}
      - {series: 'tollbook_lost_streams{waiver="operator"}', values: 0x5 1x5 0x8 2x70} # a gateway that reboots is not lost
      - {series: 'tollbook_lost_streams{waiver="policy"}', values: 3x90}
      - {series: tollbook_dates_with_lost_records, values: 0x9 1 0x9 1x64 stale} # a rollup that is recomputed is no loss, and a restart no cure
      - {series: 'tollbook_dead_letters{cause="quarantined"}', values: 5x50 6x40}
      - {series: 'tollbook_snapshot_age_seconds{instance="a"}', values: 10x20 60+60x70}
      - {series: 'tollbook_snapshot_rejected{instance="a"}', values: 0x90}
      - {series: 'tollbook_snapshot_age_seconds{instance="b"}', values: 10x20 60+60x70}
      - {series: 'tollbook_snapshot_rejected{instance="b"}', values: 0x20 1x70}
      - {series: tollbook_lease_shards_down, values: 0x9 16 0x9 16x70} # nor is a takeover
      - {series: tollbook_standby_ratio, values: 0x2 0.125x17 0x70} # a new node has none at first
      - {series: tollbook_lease_decisions_total, values: 0+1000x90}
      - {series: tollbook_lease_timeouts_total, values: 0+1x20 70+50x70}
      - {series: 'tollbook_decisions_total{verdict="shed", scope="overload", tier="free"}', values: 0+100x90}
      - {series: 'tollbook_decisions_total{verdict="deny", tier="paid"}', values: 0+100x90}
      - {series: 'tollbook_decisions_total{verdict="shed", scope="overload", tier="paid"}', values: 0x20 1+1x70}
      - {series: 'tollbook_decisions_total{verdict="shed", scope="outage", tier="free"}', values: 3x20 4+1x70}
      - {series: 'tollbook_adjustments_lag_seconds{instance="a"}', values: 0+60x90}
      - {series: 'tollbook_adjustments_lag_seconds{instance="b"}', values: 1x20 61+60x70}
      - {series: 'tollbook_webhook_events{state="pending"}', values: 3x90}
      - {series: 'tollbook_webhook_events{state="failed"}', values: 0x20 1x70}
      - {series: tollbook_stripe_waiting, values: 0x20 1x70}
      - {series: 'tollbook_closes_total{result="done"}', values: 4x90}
      - {series: 'tollbook_closes_total{result="incomplete"}', values: 0x20 1x70}
      - {series: tollbook_last_close_timestamp_seconds, values: -3022740x90} # 35 days before minute 21
      - {series: tollbook_certificate_expiry_timestamp_seconds, values: 606060x90} # 7 days after it
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TollbookDown"}', value: 1}
          - {labels: '{alertname="TollbookNoControl"}', value: 1}
          - {labels: '{alertname="TollbookNotReady"}', value: 1}
          - {labels: '{alertname="TollbookTaskFailing"}', value: 1}
          - {labels: '{alertname="TollbookUpstreamDead"}', value: 1}
          - {labels: '{alertname="TollbookSecretUnreadable"}', value: 1}
          - {labels: '{alertname="TollbookDeliveryStalled"}', value: 1}
          - {labels: '{alertname="TollbookSpoolFilling"}', value: 1}
          - {labels: '{alertname="TollbookRequestsRefused"}', value: 1}
          - {labels: '{alertname="TollbookRequestsUnrecorded"}', value: 1}
          - {labels: '{alertname="TollbookOutcomesMissing"}', value: 1}
          - {labels: '{alertname="TollbookEventsStalled"}', value: 1}
          - {labels: '{alertname="TollbookEventsRefused"}', value: 1}
          - {labels: '{alertname="TollbookEventsTopicBehind"}', value: 1}
          - {labels: '{alertname="TollbookConsumersBehind"}', value: 1}
          - {labels: '{alertname="TollbookShardDown"}', value: 1}
          - {labels: '{alertname="TollbookProofBehind"}', value: 1}
          - {labels: '{alertname="TollbookStreamsLost"}', value: 1}
          - {labels: '{alertname="TollbookRecordsLost"}', value: 1}
          - {labels: '{alertname="TollbookDeadLetters"}', value: 1}
          - {labels: '{alertname="TollbookSnapshotStale"}', value: 1}
          - {labels: '{alertname="TollbookSnapshotRejected"}', value: 1}
          - {labels: '{alertname="TollbookDegraded"}', value: 1}
          - {labels: '{alertname="TollbookCeilingsUnknown"}', value: 1}
          - {labels: '{alertname="TollbookNoStandby"}', value: 1}
          - {labels: '{alertname="TollbookAllocatorSlow"}', value: 1}
          - {labels: '{alertname="TollbookSheddingPaid"}', value: 1}
          - {labels: '{alertname="TollbookBalancesStalled"}', value: 1}
          - {labels: '{alertname="TollbookWebhooksFailed"}', value: 1}
          - {labels: '{alertname="TollbookStripeStalled"}', value: 1}
          - {labels: '{alertname="TollbookCloseFailing"}', value: 1}
          - {labels: '{alertname="TollbookCloseOverdue"}', value: 1}
          - {labels: '{alertname="TollbookCertificateExpiring"}', value: 1}

  - name: a target that leaves discovery is down, unless another has replaced it
    interval: 1m
    input_series:
      # One of two vanishes, with no failed scrape first.
      - {series: 'up{job="tollbook-dns", instance="stays"}', values: 1x60}
      - {series: 'up{job="tollbook-dns", instance="vanishes"}', values: 1x20 stale}
      # The only one fails a scrape, and then vanishes.
      - {series: 'up{job="tollbook-alone", instance="last"}', values: 1x20 0 stale}
      # A rolling update runs the new pod beside the old one for a while.
      - {series: 'up{job="tollbook-rolled", instance="old"}', values: 1x20 stale}
      - {series: 'up{job="tollbook-rolled", instance="new"}', values: _x17 1x43}
      # A pod comes back under another address.
      - {series: 'up{job="tollbook-moved", instance="before"}', values: 1x20 stale}
      - {series: 'up{job="tollbook-moved", instance="after"}', values: _x30 1x30}
      - {series: 'up{job="other", instance="stranger"}', values: 1x20 stale}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertname="TollbookDown"}[20m])
        eval_time: 20m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="TollbookDown", alertstate="firing"})
        eval_time: 23m
        exp_samples:
          - {labels: '{instance="vanishes"}', value: 1}
          - {labels: '{instance="last"}', value: 1}
          - {labels: '{instance="before"}', value: 1}
      - expr: count by (instance) (ALERTS{alertname="TollbookDown", alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{instance="vanishes"}', value: 1}
          - {labels: '{instance="last"}', value: 1}

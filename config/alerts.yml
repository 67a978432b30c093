# Prometheus alert rules for Larch. List this file under `rule_files`, and scrape each broker's
# /metrics in a job named "larch". With several clusters, add their label to each `by`.
groups:
  - name: larch-brokers
    rules:
      - alert: LarchBrokerDown
        expr: up{job="larch"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: LarchBrokerNotReady
        expr: larch_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is fenced, or still recovering its logs."
      - alert: LarchVoterMissing
        expr: max by (job) (larch_voters_online) < max by (job) (larch_voters)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A metadata voter is away. `larch-admin cluster status` says which.
      - alert: LarchQuorumLost
        expr: 2 * max by (job) (larch_voters_online) <= max by (job) (larch_voters)
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: Most voters are away, so no leader can be elected and no topic changed.
      - alert: LarchLoginsFailing
        expr: rate(larch_login_failures_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing logins. Its log says whose."

  - name: larch-partitions
    rules:
      - alert: LarchPartitionsOffline
        expr: max by (job) (larch_partitions{state="offline"}) > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions have no leader."
      - alert: LarchPartitionsBelowMinimum
        expr: max by (job) (larch_partitions{state="under_min_isr"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} partitions have too few replicas in sync to commit records."
      - alert: LarchPartitionsUnderReplicated
        expr: max by (job) (larch_partitions{state="under_replicated"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} partitions have a replica that is out of sync."
      # A group's coordinator has its offsets, and each partition's leader has the end.
      - record: group:larch_lag:sum
        expr: >-
          sum by (job, group) (clamp_min(
            max by (job, topic, partition) (larch_partition_end_offset)
            - on (job, topic, partition) group_right ()
            max by (job, group, topic, partition) (larch_group_committed_offset), 0))
      - alert: LarchGroupFallingBehind
        expr: group:larch_lag:sum > 10000 and deriv(group:larch_lag:sum[15m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The group {{ $labels.group }} is {{ $value }} records behind, and losing ground."

  - name: larch-directories
    rules:
      - alert: LarchDirectoryOffline
        expr: larch_log_dir_online == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} is offline. `larch-admin dir list` says why."
      - alert: LarchDirectoryFlapping
        expr: changes(larch_log_dir_online[1h]) >= 4
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} keeps going offline and coming back."
      - alert: LarchDirectoryFull
        expr: larch_log_dir_state{state="full"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} is full, and refuses records."
      - alert: LarchDirectoryFillingUp
        expr: >-
          larch_log_dir_free_bytes / larch_log_dir_size_bytes < 0.15
          and predict_linear(larch_log_dir_free_bytes[6h], 86400) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} will be full within a day."
      - alert: LarchDirectorySlow
        expr: >-
          rate(larch_log_dir_call_seconds_total{op="sync"}[5m])
          / rate(larch_log_dir_calls_total{op="sync"}[5m]) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A sync of {{ $labels.dir }} on {{ $labels.instance }} takes {{ $value | humanizeDuration }}."
      - alert: LarchDirectoryRotting
        expr: increase(larch_repaired_bytes_total[1d]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Records in {{ $labels.dir }} on {{ $labels.instance }} had to be repaired. Check its disk."
      # For the default scrub_interval of a week.
      - alert: LarchScrubOverdue
        expr: time() - (larch_scrub_finished_timestamp_seconds > 0) > 15 * 86400
        labels: { severity: warning }
        annotations:
          summary: "No scrub of {{ $labels.dir }} on {{ $labels.instance }} has ended for {{ $value | humanizeDuration }}."
      - alert: LarchRecordsDamaged
        expr: larch_damaged_ranges - larch_lost_ranges > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has damage that is not yet repaired. `larch-admin dir damage` says why."
      - alert: LarchRecordsLost
        expr: larch_lost_ranges > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has records of which no replica has a good copy. See `larch-admin dir damage`."

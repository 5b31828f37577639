# Example alert rules for Prometheus, on the metrics of `pgreel status --prometheus`.
# The limits are those of `pgreel status --check`. They suit a daily backup and a server that is written to all day.
groups:
  - name: pgreel
    rules:
      - alert: PgreelUnhealthy
        expr: pgreel_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Cluster {{ $labels.system_id }} has a gap, damage, or a failed drill or verify."
          description: "`pgreel status --check` names the problem."

      - alert: PgreelWalIsOld
        expr: pgreel_last_wal_age_seconds > 3600 and pgreel_cluster_current == 1
        labels: { severity: critical }
        annotations:
          summary: "No WAL of cluster {{ $labels.system_id }} was stored for an hour."
          description: "`pgreel check` on the primary tests archiving. A server without any writes archives nothing."

      - alert: PgreelBackupIsOld
        expr: pgreel_last_backup_age_seconds > 26 * 3600 and pgreel_cluster_current == 1
        labels: { severity: critical }
        annotations:
          summary: "Cluster {{ $labels.system_id }} has no backup from the last 26 hours."
          description: "Run `pgreel backup`, and see why its timer did not."

      - alert: PgreelCopyIsBehind
        expr: pgreel_copy_lag_seconds > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "The copy {{ $labels.copy }} lacks WAL or a backup that is over 26 hours old."
          description: "Run `pgreel sync`."

      - alert: PgreelCopyIsIncomplete
        expr: pgreel_copy_faults > 0 or pgreel_last_sync_faults > 0
        labels: { severity: warning }
        annotations:
          summary: "The last sync of cluster {{ $labels.system_id }} could not copy everything."
          description: "Run `pgreel verify` on the original, then `pgreel sync`."

      - alert: PgreelRepositoryIsEmpty
        expr: pgreel_clusters == 0
        labels: { severity: critical }
        annotations:
          summary: "The repository holds no cluster."
          description: "Run `pgreel setup`."

      # The ages above are computed by `status`, so they stand still when it fails or is no longer run.
      - alert: PgreelMetricsAreStale
        expr: absent(pgreel_status_timestamp_seconds) or time() - pgreel_status_timestamp_seconds > 3600
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "`pgreel status --prometheus` has given no metrics for an hour."
          description: "Run it by hand. The repository may be out of reach."

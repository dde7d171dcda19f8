# Series are grouped by vhost and queue. Where one Prometheus watches several
# brokers, add the label that tells them apart to each "by" and "on".
groups:
  - name: shardproxy
    rules:
      - alert: ShardproxyShardUnread
        expr: |
          max by (vhost, queue, group, generation, shard) (shardproxy_shard_backlog) > 0
          unless max by (vhost, queue, group, generation, shard) (shardproxy_shard_reader_active + shardproxy_shard_gated) > 0
          and on (vhost, queue, group) sum by (vhost, queue, group) (shardproxy_queue_consumers) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nobody reads shard {{ $labels.shard }} of {{ $labels.queue }}"
          description: The queue has consumers and the shard has a backlog. Run shardproxy status and read the logs.
      - alert: ShardproxyNoConsumers
        expr: |
          sum by (vhost, queue, group) (shardproxy_queue_consumers) == 0
          and max by (vhost, queue, group) (shardproxy_shard_backlog) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has messages and no consumers"
          description: Start an app that consumes it through a sidecar.
      - alert: ShardproxyShardBlocked
        expr: |
          max by (vhost, queue, group, generation, shard) (shardproxy_shard_blocked_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "An app holds up shard {{ $labels.shard }} of {{ $labels.queue }}"
          description: A message has been unacked for over five minutes. Make the app settle it, or restart the app.
      - alert: ShardproxyShardLagging
        expr: |
          max by (vhost, queue, group, generation, shard) (shardproxy_shard_lag_messages) > 10000
          or max by (vhost, queue, group, generation, shard) (shardproxy_shard_lag_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.queue }} is behind"
          description: shardproxy status says which remedy fits.
      - alert: ShardproxyQueueSkewed
        expr: |
          max by (vhost, queue, generation) (sum by (vhost, queue, generation, shard) (rate(shardproxy_shard_published_total[10m])))
          > 3 * avg by (vhost, queue, generation) (sum by (vhost, queue, generation, shard) (rate(shardproxy_shard_published_total[10m])))
          > 10
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "One shard of {{ $labels.queue }} gets over three times the mean"
          description: shardproxy status shows the hot keys.
      - alert: ShardproxyLayoutChangeStuck
        expr: |
          max by (vhost, queue, group) (shardproxy_queue_change_blockers) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "A layout change of {{ $labels.queue }} is waiting"
          description: shardproxy status names what blocks it.
      - alert: ShardproxyHandoverChurn
        expr: |
          sum by (vhost, queue, group) (increase(shardproxy_queue_handovers_total[5m])) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "The shards of {{ $labels.queue }} keep moving"
          description: Look for members that restart, or consumers that come and go.
      - alert: ShardproxyMessagesParked
        expr: |
          sum by (vhost, queue, group) (increase(shardproxy_queue_parked_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages of {{ $labels.queue }} were parked"
          description: See them with shardproxy dlq list.
      - alert: ShardproxyLateMessages
        expr: |
          sum by (vhost, queue, group) (increase(shardproxy_queue_late_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages of {{ $labels.queue }} may be out of order"
          description: They reached an old shard after it was drained. Find the publisher that still writes to it.
      - alert: ShardproxyRetentionOvertook
        expr: |
          sum by (vhost, queue, group) (increase(shardproxy_queue_overtaken_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Retention removed unread messages of {{ $labels.queue }}"
          description: Keep the stream for longer, or add consumers.
      - alert: ShardproxyNotReady
        expr: |
          shardproxy_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Sidecar {{ $labels.instance }} is not ready"
          description: Its /readyz says why.

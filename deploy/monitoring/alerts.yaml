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
          unless on (vhost, queue, group) shardproxy_queue_paused == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Nobody reads shard {{ $labels.shard }} of {{ $labels.queue }}"
          description: The queue has consumers and the shard has a backlog. Run shardproxy status and read the logs.
      - alert: ShardproxyNoConsumers
        expr: |
          sum by (vhost, queue, group) (shardproxy_queue_consumers) == 0
          and max by (vhost, queue, group) (shardproxy_shard_backlog > 0 or shardproxy_queue_inlet_lag_messages > 0)
          unless on (vhost, queue, group) shardproxy_queue_paused == 1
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
          (max by (vhost, queue, group, generation, shard) (shardproxy_shard_lag_messages) > 10000
          or max by (vhost, queue, group, generation, shard) (shardproxy_shard_lag_seconds) > 300)
          unless on (vhost, queue, group, generation, shard) shardproxy_shard_paused == 1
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
          unless on (vhost, queue, group) shardproxy_queue_paused == 1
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
      - alert: ShardproxyRequeueLoop
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="requeue-loop"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A message of {{ $labels.queue }} keeps coming back"
          description: shardproxy status names it, and shardproxy park moves it away.
      - alert: ShardproxyMostlyKeyless
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="mostly-keyless"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Most messages of {{ $labels.queue }} have no key, and keep no order"
          description: Check the key with shardproxy advise, or set the order to none.
      - alert: ShardproxyAutoAck
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="auto-ack"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A consumer of {{ $labels.queue }} uses auto-ack, so order ends at delivery"
          description: Have the app ack after its work, or set the order to none.
      - alert: ShardproxyDirectConsumers
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="direct-consumers"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumers of {{ $labels.queue }} bypass the sidecars, so keys keep no order"
          description: shardproxy doctor names them. Point them at a sidecar.
      - alert: ShardproxyOrphanShards
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="orphan-shards"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No layout owns some shards of {{ $labels.queue }}"
          description: shardproxy doctor names them, and counts their messages.
      - alert: ShardproxyPauseIgnored
        expr: |
          max by (vhost, queue) (shardproxy_queue_problem{code="pause-ignored"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Older sidecars ignore the pause of {{ $labels.queue }}"
          description: Upgrade or stop the sidecars of the first release.
      - alert: ShardproxyInletLagging
        expr: |
          max by (vhost, queue) (shardproxy_queue_inlet_lag_messages) > 10000
          unless on (vhost, queue) shardproxy_queue_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The inlet of {{ $labels.queue }} is behind"
          description: shardproxy status says whether forwarding has stalled.
      - alert: ShardproxyLongPause
        expr: |
          max by (vhost, queue, group) (shardproxy_shard_paused) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Deliveries of {{ $labels.queue }} have been paused for an hour"
          description: shardproxy resume ends the pause.
      - alert: ShardproxyNotReady
        expr: |
          shardproxy_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Sidecar {{ $labels.instance }} is not ready"
          description: Its /readyz says why.

apiVersion: v2
name: orders
description: A worker with a shardproxy sidecar, beside a cluster of the RabbitMQ Cluster Operator.
version: 0.1.0
dependencies:
  - {name: shardproxy, version: 0.1.0, repository: "file://../shardproxy"}

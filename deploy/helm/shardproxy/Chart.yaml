apiVersion: v2
name: shardproxy
description: Adds the shardproxy sidecar to the pods of another chart.
type: library
version: 0.1.0

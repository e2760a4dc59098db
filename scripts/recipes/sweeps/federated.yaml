format_version: 1
description: Pooled training, training alone, the federated rules and auto, on ten skewed sites
dataset: fmnist
arch: lenet5
nodes: 10
alpha: 0.1
graph: ring
# An epoch is 200 steps, so every rule's round ends where the epoch does.
batch_size: 30
epochs: 4
schedule: cosine
warmup: 0.05
final_rounds: 0
bandwidth_mbps: 100
delay_ms: 20
# About what one core takes. A fixed value makes the modelled times the same on any machine.
step_seconds: 0.003
target_accuracy: 0.75
grid:
  algorithm: [pooled, local, fedavg, fedprox, scaffold, fedopt, diloco, noloco, auto]
  seed: [0, 1, 2]

format_version: 1
description: RelaySGD with LeNet-5, our most accurate setting for extreme skew
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: relay
epochs: 100
batch_size: 32
optimizer: nesterov
lr: 0.2
momentum: 0.9
weight_decay: 0.0015
schedule: cosine
warmup: 0.05

format_version: 1
description: RelaySGD with LeNet-5 and sparse messages, on 3% of the traffic
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: relay:compression=sparse,group=8
epochs: 100
batch_size: 32
optimizer: nesterov
lr: 0.2
momentum: 0.9
weight_decay: 0.001
schedule: cosine
warmup: 0.05

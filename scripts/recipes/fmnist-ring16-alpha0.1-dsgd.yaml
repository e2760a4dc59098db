format_version: 1
description: DSGD with LeNet-5 (published, 85.6%)
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: dsgd
epochs: 100
batch_size: 32
lr: 0.1

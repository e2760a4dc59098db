format_version: 1
description: Gradient tracking with LeNet-5 (published, 84.1%)
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: gradient-tracking
epochs: 100
batch_size: 32
lr: 0.01

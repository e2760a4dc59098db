format_version: 1
description: QG-DSGDm with LeNet-5 (published, 76.5%)
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: qg-dsgdm
epochs: 100
batch_size: 32
lr: 0.1

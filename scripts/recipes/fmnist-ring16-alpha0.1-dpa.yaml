format_version: 1
description: DPA with LeNet-5 (published, 90.1%)
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: dpa:beta1=0.95,beta2=0.85,b_decay=0.15
epochs: 100
batch_size: 32
lr: 0.1
schedule: constant
warmup: 0.25

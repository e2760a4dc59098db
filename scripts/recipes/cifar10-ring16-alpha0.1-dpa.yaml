format_version: 1
description: DPA with ResNet-20 (published, 86.7%)
dataset: cifar10
arch: resnet20
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: dpa:beta1=0.9,beta2=0.8,b_decay=0.15
epochs: 200
batch_size: 32
lr: 5
schedule: constant
warmup: 0.25

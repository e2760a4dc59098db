format_version: 1
description: QG-GUTm with ResNet-20
dataset: cifar100
arch: resnet20
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: qg-gutm:scaling=0.005
epochs: 200
batch_size: 32
lr: 0.1

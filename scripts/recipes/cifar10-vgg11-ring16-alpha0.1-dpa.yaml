format_version: 1
description: DPA with the slim VGG-11
dataset: cifar10
arch: vgg11-slim
norm: evonorm
strategy: gossip
nodes: 16
graph: ring
alpha: 0.1
algorithm: dpa:beta1=0.95,beta2=0.85,b_decay=0.15
epochs: 200
batch_size: 32
lr: 5
schedule: constant
warmup: 0.25

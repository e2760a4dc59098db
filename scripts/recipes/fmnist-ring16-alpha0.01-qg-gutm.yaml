format_version: 1
description: QG-GUTm with LeNet-5 (published, 76.4%)
dataset: fmnist
arch: lenet5
strategy: gossip
nodes: 16
graph: ring
alpha: 0.01
algorithm: qg-gutm:scaling=0.005
epochs: 100
batch_size: 32
lr: 0.1

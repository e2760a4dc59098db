# Tunes QG-GUTm on skewed Fashion-MNIST, on held-out data and on a seed that is not reported.
#   wandb sweep wandb_sweep.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID
name: fmnist-ring16-alpha0.1-qg-gutm
project: litflock
program: litflock
method: bayes
run_cap: 30
metric:
  name: result/node_accuracy
  goal: maximize
parameters:
  lr:
    distribution: log_uniform_values
    min: 0.01
    max: 0.2
  scaling:
    distribution: log_uniform_values
    min: 0.001
    max: 0.09
  warmup:
    values: [0.0, 0.05]
command:
  - ${interpreter}
  - -m
  - ${program}
  - train
  - --recipe=fmnist-ring16-alpha0.1-qg-gutm
  - --epochs=20
  - --val_split=0.1
  - --seed=100
  - --logger=wandb
  - ${args}

seed_everything: 0
model:
  class_path: litflock.lit_models.LitLeNet
  init_args: {lr: 0.03, momentum: 0.9}
data:
  class_path: litflock.datamodules.DirichletDataModule
  init_args:
    nodes: 4
    alpha: 0.1
    data:
      class_path: litflock.datamodules.SyntheticDataModule
      init_args: {batch_size: 16, train_size: 1024, val_size: 128}
trainer:
  devices: 1
  max_epochs: 1
  strategy:
    class_path: litflock.strategies.GossipStrategy
    init_args:
      nodes: 4
      graph: ring
      algorithm:
        class_path: litflock.strategies.GUT
        init_args: {scaling: 0.01}
  callbacks:
    - class_path: litflock.callbacks.LatencyProfiler
    - class_path: litflock.callbacks.PowerLimitOptimizer
      init_args: {max_slowdown: 1.1}

"""Sets up the back end in which the nodes meet inside a step, for a rule that shares the gradient."""

from lightning.pytorch.utilities import rank_zero_info
from torch.jit import ScriptModule

from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.adapter.steps import keeps_layers_apart
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.lockstep.backend import Lockstep
from litflock.strategies.gossip.site.round import Round
from litflock.strategies.gossip.site.rule import Rule


def lockstep_for(run: Run, round: Round, rule: Rule) -> Lockstep | None:
    """None where the nodes never meet. Under Opacus nothing may be pooled before the noise is on it."""
    module, nodes = run.trainer.lightning_module, run.nodes
    if not rule.algorithm.pools_gradients or rule.graph.nodes == 1 or rule.setup.is_private:
        return None
    for name, layer in module.named_modules():
        if isinstance(layer, ScriptModule) and layer.training and "BatchNorm" in getattr(layer, "original_name", ""):
            raise UnsupportedError(
                f"{name} is a BatchNorm in TorchScript, where the nodes cannot pool its statistics. Train the network "
                "before you script it, or use the rule 'auto:hops=1'."
            )
    variables = at_once = None
    fuse = False if keeps_layers_apart(nodes) else run.options.process.fuse
    if len(run.channel.held) > 1:
        from litflock.strategies.gossip.simulation.fusion.at_once import StepsAtOnce
        from litflock.strategies.gossip.simulation.fusion.own_variables import VariablesByNode

        variables = VariablesByNode(module, nodes)
        if run.channel.size == 1 and fuse is not False:
            at_once = StepsAtOnce(module, run.steps.fused)
    return Lockstep(module, round, rule, fuse, nodes.tensors.layout, variables, at_once, rank_zero_info)

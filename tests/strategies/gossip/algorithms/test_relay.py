import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import Model, fit, mlp, one_class_sites
from rule_fixtures import Quadratic, fit_quadratic, problem, weights_of

from litflock.strategies.gossip.algorithms import tree_sums


def test_long_rows_give_the_same_bits_as_short_ones(monkeypatch):
    h, c, x0 = problem(7)
    short = weights_of(fit_quadratic(h, c, Quadratic(x0, [0.1] * 6), algorithm="relay", graph="tree"))
    monkeypatch.setattr(tree_sums, "_LONG_ROW", 1)
    long = weights_of(fit_quadratic(h, c, Quadratic(x0, [0.1] * 6), algorithm="relay", graph="tree"))
    torch.testing.assert_close(long, short, rtol=0, atol=0)


def test_a_checkpoint_with_16_bit_messages_and_no_copy_of_what_was_sent_resumes(tmp_path):
    def run(**options):
        module = Model(mlp(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
        return fit(
            module, one_class_sites(4, 24), "relay", strategy={"message_dtype": "bfloat16"}, max_epochs=2, **options
        )

    whole = run(enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    saved = torch.load(tmp_path / "epoch=0.ckpt", weights_only=True)
    for record in saved["gossip"]["nodes"]:
        del record["link_state"]["sent"]
    torch.save(saved, tmp_path / "old.ckpt")
    torch.testing.assert_close(weights_of(run(resume=tmp_path / "old.ckpt")), weights_of(whole), rtol=0, atol=0.01)

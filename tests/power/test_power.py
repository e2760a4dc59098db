import json
import random
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace

import nvml_stand_in
import pytest
import torch
from energy_jobs import on_stand_in, slowdown, spend
from lightning.pytorch import Callback
from power_curves import random_curve

from litflock.power.curves import read_curves
from litflock.scripts.cli import main
from litflock.scripts.train import parse

HEADER = "dataset,network,batch_size,optimizer,power_limit,time_per_epoch,average_power"
ROWS = ["mnist,net,1024,adam,300,1500.5,280.25", "mnist,net,1024,adam,200,1600,199.5"]
TRAIN = ["--dataset", "synthetic:train_size=600,val_size=8", "--arch", "lenet5", "--lr", "0.01", "--epochs", "1"]


def stored(path):
    return json.loads(Path(path).read_text())


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        main(["power", *argv])
    assert stop.value.code == 2
    return capsys.readouterr().err


def wandb_media(folder):
    return sorted(
        path.name.split("_")[0] + path.suffix for path in Path(folder).glob("wandb/offline*/files/media/*/power/*")
    )


def test_replay_chooses_the_best_limit_of_each_curve(capsys):
    rng = random.Random(3)
    curves = [random_curve(rng) for _ in range(20)]
    rows = [f"d,$net{i}$,32,sgd,{w},{t},{p}" for i, curve in enumerate(curves) for w, (t, p) in curve.items()]
    rng.shuffle(rows)
    Path("curves.csv").write_text("\n".join([HEADER, *rows]))
    main(["power", "replay", "curves.csv", "--max_slowdown", "1.1", "--out", "out"])

    found = {row["network"]: row for row in stored("out/replay.json")["curves"]}
    for index, curve in enumerate(curves):
        row = found[f"$net{index}$"]
        energies = {w: t * p for w, (t, p) in curve.items() if t <= 1.1 * curve[max(curve)][0]}
        assert energies[row["power_limit"]] == pytest.approx(min(energies.values()), rel=0.01)
        assert row["energy_saved"] == pytest.approx(1 - energies[row["power_limit"]] / energies[max(curve)])
        assert (row["dataset"], row["batch_size"], row["optimizer"], row["probes"][0]) == ("d", 32, "sgd", max(curve))
    assert Path("out/replay.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in refusal(capsys, "replay", "curves.csv", "--out", "out")

    main(["power", "replay", "curves.csv", "--exhaustive", "--noise", "0.02", "--out", "out", "--overwrite"])
    assert all(set(row["probes"]) == set(row["limits"]) for row in stored("out/replay.json")["curves"])


@pytest.mark.parametrize(
    "content",
    [
        "\n".join([HEADER, *ROWS, ROWS[0]]).encode(),
        "\n".join([HEADER, ROWS[0], ROWS[1].upper(), "Total,,2048,,500,3100.5,479.75"]).encode(),
        "\r\n".join(["Our runs", "", HEADER.upper().replace("_", " "), ROWS[0], ",,,,,,", ROWS[1], ""]).encode(
            "utf-16"
        ),
        "\n".join(["sep=;", HEADER, *ROWS])
        .replace(",", ";")
        .replace(".", ",")
        .replace("1500", "1.500")
        .encode("utf-8-sig"),
        "\n".join([HEADER + " (W),", *ROWS]).replace("1024", '"1,024"').replace("1600", '"1,600"').encode(),
        "\n".join([HEADER, *ROWS]).replace(",", "\t").replace("300", "300.0").encode(),
    ],
)
def test_curve_files_as_people_save_them(content):
    Path("curves.csv").write_bytes(content)
    (curve,) = read_curves("curves.csv")
    assert (curve.dataset, curve.network, curve.batch_size, curve.optimizer) == ("mnist", "net", 1024, "adam")
    assert {w: (p.time, p.energy) for w, p in curve.points.items()} == {
        200: (1600, 1600 * 199.5),
        300: (1500.5, 1500.5 * 280.25),
    }


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], "has no column"),
        ([HEADER], "no rows"),
        ([HEADER.replace("power_limit", "power_limit (mW)"), *ROWS], "no column power_limit"),
        ([HEADER, ROWS[0], "mnist,net,8,adam,200,nan,100"], "line 3: time_per_epoch is 'nan'"),
        ([HEADER, "mnist,net,8,adam,200,5"], "line 2: average_power is ''"),
        ([HEADER, 'mnist,net,8,adam,200,"1,234",100'], "may be decimal"),
    ],
)
def test_a_bad_curve_file_is_refused_by_line(capsys, lines, words):
    Path("curves.csv").write_text("\n".join(lines))
    assert words in refusal(capsys, "replay", "curves.csv", "--out", "out")


def write_profile(name, per_sample, **changes):
    steps = [(size, watts, per_sample * size * slowdown(watts)) for size in (16, 128) for watts in (300, 200, 150)]
    rows = [{"batch_size": n, "power_limit": w, "time": t, "energy": t * w} for n, w, t in steps]
    header = {"format_version": 1, "gpus": {name: 1}, "network": "net", "precision": "32-true", "idle_watts": 60}
    Path(f"{name}.json").write_text(json.dumps({**header, "measurements": rows, **changes}))


def test_split_prints_flags_that_train_takes(capsys):
    write_profile("Big GPU", 0.001)
    write_profile("Small", 0.003)
    main(["power", "split", "Big GPU.json", "Small.json", "--out", "out"])
    split = stored("out/split.json")
    assert split["fastest"]["shares"] == [0.75, 0.25]
    # What is left of the slowdown moves one more sample to the GPU that needs less energy for it.
    assert (split["batch_sizes"], split["power_limits"]) == ([97, 31], [200, 200])
    assert split["joules"] == pytest.approx(1.08 * (200 * (0.097 + 0.093) + 60 * (0.097 - 0.093)))
    assert split["equal"]["joules"] == pytest.approx(300 * (0.064 + 0.192) + 60 * (0.192 - 0.064))
    advice = next(line for line in capsys.readouterr().out.splitlines() if "litflock train:" in line)
    config = parse(shlex.split(advice.partition(": ")[2]))
    assert (config.loader.batch_size, config.power.power_limits) == (64, {"Big GPU": [200], "Small": [200]})


def test_split_refuses_what_it_cannot_use(capsys):
    write_profile("a", 0.001)
    write_profile("other", 0.001, network="another")
    write_profile("restless", 0.001, idle_watts=None)
    Path("zeus.json").write_text('{"measurements": [{"power_limit": 300, "energy": 1, "time": 1}]}')
    for flags, words in [
        (["other.json"], "has the network another"),
        (["restless.json"], "--idle_watts"),
        (["zeus.json"], "litflock power profile"),
        (["absent.json"], "Cannot read"),
        (["a.json", "--batch_size", "500"], "does not fit"),
    ]:
        assert words in refusal(capsys, "split", "a.json", *flags, "--out", "out")
    assert "replay" in refusal(capsys, "reply")


def test_profile_measures_every_batch_size_and_limit_for_split_and_wandb(tmp_path):
    def job():
        from litflock.power import measuring

        def step(self, trainer, module, batch, batch_idx):
            spend([0], 0.02 * len(batch[0]) * slowdown(nvml_stand_in.gpus()[0].limit), 280)

        measuring._StopAfterSearch.on_train_batch_start = step
        measuring.time = SimpleNamespace(sleep=lambda seconds: spend([0], seconds, 55))
        flags = ["--batch_sizes", "2,4", "--pl_step", "100", "--warmup_steps", "1", "--profile_steps", "5"]
        main(
            [
                "power",
                "profile",
                "--arch",
                "lenet5",
                "--dataset",
                "synthetic",
                *flags,
                "--out",
                "p",
                "--logger",
                "wandb",
            ]
        )
        main(["power", "split", "p/profile.json", "p/profile.json", "--out", "s"])

    _, (gpu,) = on_stand_in(tmp_path, job)
    profile = stored("p/profile.json")
    assert gpu.limit == 260 and profile["idle_watts"] == pytest.approx(55, rel=0.03)
    rows = {(row["batch_size"], row["power_limit"]): row for row in profile["measurements"]}
    assert set(rows) == {(size, watts) for size in (2, 4) for watts in (100, 200, 260)}
    for (size, watts), row in rows.items():
        assert row["time"] == pytest.approx(0.02 * size * slowdown(watts))
        assert row["energy"] == pytest.approx(row["time"] * min(watts, 280), rel=0.04)
    assert wandb_media("p") == ["curve.json", "curve.png"]
    assert stored("s/split.json")["power_limits"] == [200, 200]


def test_profile_without_a_gpu_says_so(tmp_path):
    def job():
        from litflock.common.errors import UsageError
        from litflock.scripts import power

        with pytest.raises(UsageError, match="Profiling needs one"):
            power.main(["profile", "--arch", "lenet5", "--out", "p"])

    on_stand_in(tmp_path, job, env={"CUDA_VISIBLE_DEVICES": ""})


def train(flags):
    from litflock.runs import run

    class OnTheGpu(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            spend([trainer.global_rank], 0.023 * slowdown(nvml_stand_in.gpus()[0].limit), 280)

    return run(parse([*TRAIN, "--quiet", *flags]), [OnTheGpu()])


def test_train_searches_and_reports_energy_and_the_curve(tmp_path):
    flags = ["--batch_size", "4", "--power_limits", "300,200", "--max_slowdown", "1.1", "--power_profile", "power.json"]
    (results,), (gpu,) = on_stand_in(tmp_path, lambda: train([*flags, "--out", "run", "--logger", "wandb"]))
    assert results["power_limits"] == {"Stand-in": 200} and gpu.limit == 260
    assert stored("run/results.json")["energy_joules"] == pytest.approx(gpu.counter, abs=0.01)
    assert results["power_probes"] == stored("power.json")["measurements"]
    assert wandb_media("run") == ["curve.json", "curve.png"]
    assert {"energy/joules", "power/limit_watts"} <= set(Path("run/metrics.csv").read_text().split("\n")[0].split(","))


def test_train_without_a_gpu_warns_only_if_a_power_flag_is_given(tmp_path):
    def job():
        said = []
        for flags in (["--out", "plain"], ["--out", "capped", "--max_slowdown", "1.1"]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert train([*flags, "--trainer.max_steps", "1"])["energy_joules"] is None
            said.append(sum("no GPU energy" in str(each.message) for each in caught))
        return said

    assert on_stand_in(tmp_path, job, env={"CUDA_VISIBLE_DEVICES": ""})[0] == [[0, 1]]


def test_train_balanced_ends_where_one_process_does(tmp_path):
    exact = ["--trainer.precision", "64-true", "--trainer.max_steps", "6"]
    balanced = ["--strategy", "balanced", "--shares", "3,1", "--batch_size", "8", "--devices", "2", "--out", "two"]
    (results, _), gpus = on_stand_in(tmp_path, lambda: train([*exact, *balanced]), {}, {}, ranks=2)
    assert results["shares"] == [0.75, 0.25] and results["power_limits"] is None
    assert results["energy_joules"] == pytest.approx(sum(gpu.counter for gpu in gpus), abs=0.01)
    (alone,), _ = on_stand_in(
        tmp_path, lambda: train([*exact, "--batch_size", "16", "--energy", "false", "--out", "one"])
    )
    assert alone["energy_joules"] is None
    one, two = (torch.load(f"{name}/last.ckpt", weights_only=True)["state_dict"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-10)

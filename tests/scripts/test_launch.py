"""The launch and cloud scripts, run against programs that record how they were called."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gaudi_spec.gaudi.software import IMAGE

ROOT = Path(__file__).parents[2]
MANIFEST = ROOT / "scripts/cloud/kubernetes-job.yaml"
TOKEN = "hf_not_a_real_token"
AWKWARD = ["--prompt", "two  words", 'it\'s "quoted" $HOME `id` $(id) * ; \\', "", "line\nbreak", "--stop=é"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they are for Gaudi hosts")

RECORDER = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps([os.path.basename(sys.argv[0]), sys.argv[1:], dict(os.environ)]), file=calls)
"""
# Like the real one, it gives the command only the variables that it was told to.
DOCKER = f"""{RECORDER}
if sys.argv[1] == "info":
    print(os.environ.get("RUNTIMES", '{{"habana": {{}}}}'))
    sys.exit()
image = next(at for at, word in enumerate(sys.argv) if "gaudi-docker" in word)
os.environ["PIP_NO_CACHE_DIR"] = "on"  # as in the image
names = ["PATH", "CALLS", "PIP_NO_CACHE_DIR"]
names += [name for flag, name in zip(sys.argv[:image], sys.argv[1:]) if flag == "--env"]
os.execve(sys.argv[image + 1], sys.argv[image + 1 :], {{name: os.environ[name] for name in names if "=" not in name}})
"""
PROGRAMS = {
    "bin/docker": DOCKER,
    "bin/srun": '#!/bin/sh\nshift\nSLURM_NODEID=1 HABANA_VISIBLE_DEVICES=0,1 exec "$@"\n',
    "bin/scontrol": "#!/bin/sh\necho first\necho second\n",
    "bin/hl-smi": '#!/bin/sh\necho "${DRIVER-1.24.1-a1b2c3d}"\n',
    "bin/python3": RECORDER,
    "bin/deepspeed": RECORDER,
    "my project/scripts/setup_gaudi.sh": RECORDER,
}


class Machine:
    def __init__(self, folder):
        self.folder, self.project, self.storage = folder, folder / "my project", folder / "lasting storage"
        shutil.copytree(ROOT / "scripts", self.project / "scripts")
        for name, text in PROGRAMS.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)

    def run(self, script, *arguments, **variables):
        environment = {
            "PATH": f"{self.folder / 'bin'}:{os.defpath}",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "local disk"),
            "CALLS": str(self.folder / "calls"),
            "GAUDI_SPEC_STORAGE": str(self.storage),
            "HF_TOKEN": TOKEN,
            **{name: str(value) for name, value in variables.items()},
        }
        command = ["bash", self.project / script, *arguments]
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, input="")

    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    def check_job(self, result, program, arguments=AWKWARD):
        """Returns the last program's arguments as one line, and its environment."""
        assert result.returncode == 0, result.stderr
        name, words, environment = self.calls()[-1]
        assert name == program
        assert words[-len(arguments) :] == arguments
        assert str(self.project / "run_generation.py") in words
        assert words[words.index("--output_dir") + 1].startswith(f"{self.storage}/results/")
        recipes = Path(environment["GAUDI_SPEC_RECIPES"])
        assert (recipes.parent.name, recipes.stat().st_mode & 0o777) == ("local disk", 0o700)
        assert environment["HF_TOKEN"] == TOKEN
        assert TOKEN not in str([words for _, words, _ in self.calls()]) + result.stdout + result.stderr
        return " ".join(words), environment


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_shellcheck_finds_nothing():
    scripts = [*ROOT.glob("scripts/**/*.sh"), *ROOT.glob("scripts/**/*.sbatch"), *ROOT.glob("tests/**/*.sh")]
    shellcheck = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    result = subprocess.run([shellcheck, "--external-sources", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_one_card(machine):
    line, _ = machine.check_job(machine.run("scripts/run_one_card.sh", *AWKWARD), "python3")
    assert "--device hpu --bf16 --use_hpu_graphs" in line


def test_resuming_gets_no_new_folder(machine):
    assert machine.run("scripts/run_one_card.sh", "--prompt_file", "a", "--resume").returncode == 0
    assert "--output_dir" not in machine.calls()[-1][1]
    machine.check_job(machine.run("scripts/run_one_card.sh", "a --resume b"), "python3", ["a --resume b"])


@pytest.mark.parametrize(("compiler", "precision"), [("sh", "int8"), ("no-such-compiler", "none")])
def test_the_demo_quantizes_only_with_a_compiler(machine, compiler, precision):
    (machine.project / "scripts/setup.sh").write_text("#!/bin/sh\n")
    (machine.project / ".venv/bin").mkdir(parents=True)
    (machine.project / ".venv/bin/python").symlink_to(machine.folder / "bin/python3")
    assert machine.run("scripts/demo.sh", CC=compiler).returncode == 0
    assert f"--quantize {precision} " in " ".join(machine.calls()[-1][1])


@pytest.mark.parametrize(("variables", "cards"), [({}, 8), ({"CARDS": 4}, 4)])
def test_eight_cards(machine, variables, cards):
    line, _ = machine.check_job(machine.run("scripts/run_eight_cards.sh", *AWKWARD, **variables), "deepspeed")
    assert line.startswith(f"--num_nodes 1 --num_gpus {cards} ")


def test_several_nodes(machine):
    hostfile = ROOT / "ds_configs/hostfile.example"
    result = machine.run("scripts/run_nodes.sh", *AWKWARD, HOSTFILE=hostfile, NODE_RANK=1)
    assert "--no_ssh --node_rank 1 --master_addr gaudi-node-1 " in machine.check_job(result, "deepspeed")[0]


def test_the_users_recipe_cache_wins(machine):
    machine.run("scripts/run_one_card.sh", GAUDI_SPEC_RECIPES="mine")
    assert machine.calls()[-1][2]["GAUDI_SPEC_RECIPES"] == "mine"


def test_instance_sets_up_the_container_and_runs_the_command(machine):
    result = machine.run("scripts/cloud/instance.sh", "scripts/run_one_card.sh", *AWKWARD)
    _, environment = machine.check_job(result, "python3")
    assert environment["HF_HOME"] == f"{machine.storage}/huggingface"
    assert [name for name, _, _ in machine.calls()] == ["docker", "docker", "setup_gaudi.sh", "python3"]
    wanted = {"--runtime=habana", "--ipc=host", f"{IMAGE}:latest", f"{machine.storage}:{machine.storage}"}
    assert wanted <= set(machine.calls()[1][1])


@pytest.mark.parametrize(
    ("variables", "image"),
    [
        ({"DRIVER": "1.24.0-3e4f"}, "/1.24.0/ubuntu24.04/habanalabs/pytorch-installer-2.10.0:"),
        ({"GAUDI_SPEC_TORCH": "upstream"}, "/1.24.1/ubuntu24.04/habanalabs/pytorch-upstream-installer-2.11.0:"),
        ({"DRIVER": "1.25.0-1"}, "/1.25.0/"),
        ({"DRIVER": "", "GAUDI_IMAGE": "my/gaudi-docker"}, "my/gaudi-docker"),
    ],
)
def test_instance_takes_the_image_of_the_drivers_release(machine, variables, image):
    result = machine.run("scripts/cloud/instance.sh", **variables)
    assert image in machine.calls()[1][1][-2]
    assert ("set GAUDI_IMAGE" in result.stderr) == (image == "/1.25.0/")


def test_the_set_up_gets_its_flags_and_a_pip_cache_that_lasts(machine):
    machine.run("scripts/cloud/instance.sh", GAUDI_SPEC_SETUP="--no-optimum-habana --no-deepspeed")
    _, flags, environment = machine.calls()[2]
    assert flags == ["--no-optimum-habana", "--no-deepspeed"]
    assert environment["PIP_CACHE_DIR"] == f"{machine.storage}/pip" and "PIP_NO_CACHE_DIR" not in environment


def test_instance_runs_the_doctor_by_default(machine):
    machine.run("scripts/cloud/instance.sh")
    assert machine.calls()[-1][:2] == ["python3", ["-m", "gaudi_spec", "doctor"]]


def test_slurm_job_spans_its_nodes_with_the_cards_it_was_given(machine):
    slurm = {"SLURM_SUBMIT_DIR": machine.project, "SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "both", "CARDS": 2}
    line, environment = machine.check_job(machine.run("scripts/cloud/slurm.sbatch", *AWKWARD, **slurm), "deepspeed")
    assert "--node_rank 1 --master_addr first " in line
    assert Path(environment["HOSTFILE"]).read_text() == "first slots=2\nsecond slots=2\n"
    assert environment["HABANA_VISIBLE_DEVICES"] == "0,1"


def test_kubernetes_job_fits_the_schema_and_a_wrong_one_does_not():
    import kubernetes_validate

    job = yaml.safe_load(MANIFEST.read_text())
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(job, version, strict=True)
    job["spec"]["template"]["spec"]["hostIpc"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, version, strict=True)


def test_kubernetes_job_runs_on_the_cards_that_it_asks_for(machine):
    pod = yaml.safe_load(MANIFEST.read_text())["spec"]["template"]["spec"]
    assert pod["runtimeClassName"] == "habana"
    (container,) = pod["containers"]
    variables = {item["name"]: item.get("value") or item["valueFrom"] for item in container["env"]}
    assert container["image"] == f"{IMAGE}:latest"
    assert "secretKeyRef" in variables["HF_TOKEN"]
    assert variables["GAUDI_SPEC_STORAGE"] == container["volumeMounts"][0]["mountPath"]
    entry, script = container["command"]
    result = machine.run(entry.removeprefix("/storage/project/"), script, *container["args"], CARDS=variables["CARDS"])
    line, _ = machine.check_job(result, "deepspeed", container["args"])
    assert f"--num_gpus {container['resources']['limits']['habana.ai/gaudi']} " in line


@pytest.mark.parametrize(
    ("script", "variables", "message"),
    [
        ("run_eight_cards.sh", {"CARDS": "all"}, "CARDS must be"),
        ("run_nodes.sh", {}, "Set HOSTFILE"),
        ("run_nodes.sh", {"HOSTFILE": ROOT / "LICENSE", "NODE_RANK": 0}, "lists no machine"),
        ("run_nodes.sh", {"HOSTFILE": ROOT / "ds_configs/hostfile.example", "NODE_RANK": 2}, "from 0 to 1"),
        ("run_one_card.sh", {"TMPDIR": "bin/docker"}, "a folder on a local disk"),
        ("run_one_card.sh", {"GAUDI_SPEC_STORAGE": "bin/docker"}, "a folder that you can write to"),
        ("cloud/instance.sh", {"RUNTIMES": "{}"}, "no habana runtime"),
        ("cloud/instance.sh", {"DRIVER": ""}, "no driver version"),
        ("cloud/instance.sh", {"GAUDI_SPEC_TORCH": "mine"}, "intel or upstream"),
        ("cloud/slurm.sbatch", {"SLURM_SUBMIT_DIR": "bin"}, "from the project's folder"),
    ],
)
def test_mistakes_are_named(machine, script, variables, message):
    result = machine.run(f"scripts/{script}", **variables)
    assert result.returncode == 2
    assert message in result.stderr

"""`kvproof script` on programs that ship in PyPI packages, as they are. ci/nightly runs these."""

import subprocess
from pathlib import Path

import pytest

from kvproof import script

pytestmark = pytest.mark.programs

PINNED = ("transformers==5.27.1", "accelerate==1.16.0", "datasets==5.2.0", "trl==1.21.0", "peft==0.22.0")
STEPS = 4
COMMON = (
    "--model_name_or_path model --output_dir out --use_cpu --ddp_backend gloo --bf16 false --dtype float32 "
    "--report_to none --per_device_train_batch_size 4 --learning_rate 1e-3"
)
PROGRAMS = {
    "trl.scripts.sft": "--dataset_name texts --use_peft --lora_r 4 --lora_target_modules q_proj v_proj",
    "trl.scripts.dpo": "--dataset_name pairs",
    "trl.scripts.grpo": "--dataset_name prompts --num_generations 4 --max_completion_length 8 "
    "--reward_funcs rewards.variety",
}


@pytest.fixture(scope="module")
def check(python_with, tmp_path_factory):
    python, folder = python_with(*PINNED, on_torch=True), tmp_path_factory.mktemp("programs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}.items():
            patch.setenv(name, value)
        subprocess.run([python, Path(__file__).with_name("make_inputs.py")], check=True, timeout=600)
        yield lambda name, more="", **options: script.check(
            name, module=True, python=python, steps=STEPS, arguments=f"{COMMON} {PROGRAMS[name]} {more}", **options
        )


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_correct_program_passes_with_its_gradients_judged(check, name):
    record = check(name)
    script.assert_passes(record)
    assert [result.cause for result in record.results if result.cause] == []
    [gradient] = [result for result in record.results if result.check == "equivalence.gradient"]
    assert gradient.compared == {"steps": STEPS}


def test_a_setting_that_takes_each_ranks_own_token_mean_is_caught(check):
    record = check("trl.scripts.sft", "--average_tokens_across_devices false")
    assert [(result.verdict, result.cause) for result in record.results if result.cause] == [("fail", "mean-of-means")]


def test_a_restart_is_exact_and_the_validation_loss_counts_the_padding(check):
    saving = "--num_train_epochs 2 --save_steps 5 --eval_strategy steps --eval_steps 5 --per_device_eval_batch_size 4"
    record = check("trl.scripts.sft", saving, resume_with="--resume_from_checkpoint out/checkpoint-5", reach_s=60)
    assert [result.cause for result in record.results if result.cause] == ["padding-counted"]
    assert [result.verdict for result in record.results if result.check.startswith("resume")] == ["pass", "pass"]

import json
import subprocess
import sys

import pytest

from phi_qnn.errors import PhiQnnError

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from phi_qnn.compare.harness import HarnessModel  # noqa: E402

ROWS = [
    {"question": "Two and two make", "choices": ["four", "five", "4", "5"], "label": 0},
    {"question": "Snow is", "choices": ["hot", "white", "a", "b"], "label": 1},
    {"question": "A long one, " * 7 + "so it is", "choices": ["cut", "kept", "x", "y"], "label": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "{{ choices[label] }}",
        "generation_kwargs": {"until": ["\n", "<|end|>"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    return folder


@pytest.fixture(scope="module", autouse=True)
def offline():
    """datasets would report each load to its server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def ours(checkpoint):
    return HarnessModel.create_from_arg_string(
        f"path={checkpoint},on=float,prefill_ar_len=8,max_seq_len=64"
    )


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return HFLM(str(checkpoint), device="cpu", dtype="float32", max_length=56)


def evaluate(model, tasks, names, **options):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=names, task_manager=manager, bootstrap_iters=0, **options
    )


def answers(results, task):
    return [answer for row in results["samples"][task] for answer in row["filtered_resps"]]


@pytest.mark.parametrize("chat", [False, True])
def test_in_float_it_agrees_with_the_hugging_face_back_end(ours, theirs, tasks, chat):
    found, expected = (
        evaluate(model, tasks, list(TASKS), apply_chat_template=chat) for model in (ours, theirs)
    )
    for answer, wanted in zip(answers(found, "choose"), answers(expected, "choose"), strict=True):
        assert answer == (pytest.approx(wanted[0], abs=1e-3), wanted[1])
    assert answers(found, "read") == pytest.approx(answers(expected, "read"), abs=1e-2)
    # The last prompt is cut, and here keeps more of its tokens. A broken character waits for ever.
    written = [[text.rstrip("�") for text in answers(x, "write")[:2]] for x in (found, expected)]
    assert written[0] == written[1] and all(written[0])


def test_generation_ends_before_the_first_stop_text(ours):
    def generate(until):
        return ours.generate_until([Instance("generate_until", {}, ("Hi", {"until": until}), 0)])[0]

    whole = generate([])
    assert len(whole) > 8
    assert generate([whole[5:8], "never"]) == whole[: whole.index(whole[5:8])]


def test_bad_arguments_and_an_answer_longer_than_the_context_are_refused(ours, bundle):
    for arguments, cause in [("", "path"), (f"path={bundle},max_seq_len=99", "shape is fixed")]:
        with pytest.raises(PhiQnnError, match=cause):
            HarnessModel.create_from_arg_string(arguments)
    with pytest.raises(PhiQnnError, match="larger max_seq_len"):
        ours.loglikelihood([Instance("loglikelihood", {}, ("a", "b" * 57), 0)])


def test_the_command_line_scores_a_bundle_close_to_its_original(bundle, theirs, tasks, tmp_path):
    command = [sys.executable, "-m", "phi_qnn.compare.harness", "run", "--model", "phi-qnn"]
    command += ["--model_args", f"path={bundle}", "--tasks", str(tasks / "read.yaml")]
    subprocess.run([*command, "--output_path", str(tmp_path)], check=True)
    found = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    found, expected = (x["results"]["read"] for x in (found, evaluate(theirs, tasks, ["read"])))
    assert found["bits_per_byte,none"] == pytest.approx(expected["bits_per_byte,none"], rel=0.01)

import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import foretell
from foretell.api.control import ControlOptions, Observation
from foretell.api.errors import InputError, ModelError, OptionError
from foretell.api.options import ModelOptions
from foretell.decoding.jobs import complete
from foretell.kernels import select_backend
from foretell.models import checkpoint, repository
from foretell.vla.openvla.policy import load_openvla
from tests.tiny_openvla import ARM, CONFIG, END, NORMS, TEXT, TinyOpenVLA, write_json

TASK = "Pick up the Cup"


def picture(seed=0, size=(90, 61)):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def load(folder, precision="fp32"):
    return load_openvla(str(folder), select_backend("cpu", precision, 1))


def prompt(policy, image=None, instruction=TASK):
    return complete(policy.preprocess([image or picture()], instruction, ()))


def act(controller, image=None, instruction=TASK, **options):
    observation = Observation({"any": np.array(image or picture())}, instruction)
    return controller.act(observation, ControlOptions(**{"norm_key": "arm"} | options))


def start(folder, precision="fp32"):
    return foretell.Controller(ModelOptions(model=str(folder), precision=precision, device="cpu", threads=1))


@pytest.fixture(scope="module")
def oracle():
    return TinyOpenVLA()


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    return oracle.save(tmp_path_factory.mktemp("openvla"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def policy(folder):
    return load(folder)


@pytest.fixture(scope="module")
def controller(folder):
    with start(folder) as controller:
        yield controller


@pytest.mark.parametrize("strategy", ["resize-naive", "resize-crop", "letterbox"])
def test_visual_rows_equal_timm(oracle, copy, strategy):
    processor = {"tvf_normalize_params": NORMS, "image_resize_strategy": strategy}
    write_json(copy / "preprocessor_config.json", processor)
    policy = load(copy)
    for image in picture(), picture(size=(33, 70)):
        expected = oracle.visual(image, strategy)
        torch.testing.assert_close(prompt(policy, image).visual, expected, atol=1e-4, rtol=0)
    if strategy != "resize-naive":
        with pytest.raises(InputError, match="images has a picture of 30000 x 1"):
            prompt(policy, Image.new("RGB", (30_000, 1)))


@pytest.mark.parametrize("instruction", [TASK, "", "say </s> and <s> {}"])
def test_the_prompt_is_plain_text_that_ends_in_a_space(oracle, policy, instruction):
    before, _, after = prompt(policy, instruction=instruction)
    assert torch.equal(before, oracle.embed([1]))
    assert torch.equal(after, oracle.text(instruction))


@pytest.mark.parametrize("horizon", [1, 3])
@pytest.mark.parametrize("draft", ["none", "jacobi"])
def test_actions_equal_greedy_decoding_by_transformers(oracle, controller, horizon, draft):
    tokens = np.reshape(oracle.greedy(picture(), TASK, 7 * horizon), (horizon, 7))
    edges = np.linspace(-1, 1, 256)
    unit = ((edges[1:] + edges[:-1]) / 2)[np.clip(END - tokens - 1, 0, 254)]
    low, high = np.array(ARM["q01"]), np.array(ARM["q99"])
    chunk = act(controller, horizon=horizon, draft=draft)
    assert len(np.unique(tokens)) > 3
    np.testing.assert_allclose(
        chunk.actions, np.where(ARM["mask"], low + (unit + 1) / 2 * (high - low), unit)
    )
    assert (chunk.status, chunk.grippers, chunk.stats.lossy) == ("complete", (6,), ())


def test_the_picture_and_the_instruction_change_the_action(controller):
    chunks = act(controller), act(controller, picture(1)), act(controller, instruction="open the drawer")
    assert len({chunk.actions for chunk in chunks}) == 3


def test_bins_have_the_reference_values(policy):
    values = policy.action_space("unit").values[0]
    bins = [31999 - token for token in (31999, 31872, 31745, 31744)]
    np.testing.assert_allclose(values[bins], [-0.99608, 0, 0.99608, 0.99608], atol=1e-5)
    assert policy.action_space("unit").grippers == ()
    assert policy.action_space("arm").gripper_thresholds == (0.5,)


def test_crop_keeps_the_centre(controller):
    image = picture(size=(80, 60))
    cropped = act(controller, image, crop=0.25).actions
    assert cropped == act(controller, image.crop((20, 15, 60, 45))).actions != act(controller, image).actions


def test_gripper_values_split_at_half_open(controller):
    own = np.array(act(controller, horizon=12).actions)
    mapped = np.array(act(controller, horizon=12, gripper_values=(1, -1)).actions)
    assert set(mapped[:, 6]) == {1, -1}
    assert np.array_equal(mapped, np.column_stack([own[:, :6], np.where(own[:, 6] > 0.5, -1, 1)]))


@pytest.mark.parametrize("key", [None, "bridge"])
def test_a_norm_key_is_never_guessed(controller, key):
    with pytest.raises(OptionError, match=r"norm_key .* arm, unit"):
        act(controller, norm_key=key)


def test_too_long_an_instruction_is_refused(controller):
    with pytest.raises(InputError, match="instruction makes a prompt of"):
        act(controller, instruction="a" * 1600)


def test_a_statistics_file_replaces_those_of_the_config(copy):
    write_json(copy / "dataset_statistics.json", {"mine": {"action": {"q01": [0, 3], "q99": [1, 3]}}})
    policy = load(copy)
    assert policy.action_space(None).size == 2
    with pytest.raises(OptionError, match=r"has mine$"):
        policy.action_space("arm")


def test_int8_takes_the_real_head_sizes_and_stays_close(folder, policy):
    exact, rounded = prompt(policy).visual, prompt(load(folder, "int8")).visual
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.06
    with start(folder, "int8") as controller:
        assert np.shape(act(controller, horizon=2).actions) == (2, 7)


def statistics(**changes):
    return {"mine": {"action": ARM | changes}}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("action_head--150000_checkpoint.pt", {}, "OpenVLA-OFT.*no token loop"),
        ("config.json", {"type": "pi0"}, "pi0 policy.*no token loop"),
        ("config.json", {"type": "pi05"}, "pi0.5 policy"),
        ("config.json", {"type": "smolvla"}, "SmolVLA policy"),
        ("config.json", {"model_type": "gr00t_n1_5"}, "GR00T policy"),
        ("config.json", {"type": "act"}, "LeRobot policy of type 'act'"),
        ("config.json", {"model_type": "llama"}, "model_type 'llama'"),
        ("config.json", CONFIG | {"n_action_bins": 128}, "n_action_bins"),
        ("config.json", CONFIG | {"llm_backbone_id": "vicuna-v15-7b"}, "Vicuna"),
        ("config.json", CONFIG | {"quantization_config": {}}, "quantised"),
        ("config.json", CONFIG | {"timm_model_ids": ["resnet50"]}, "resnet50"),
        ("config.json", CONFIG | {"image_sizes": [224, 224]}, "image_sizes"),
        ("config.json", CONFIG | {"image_resize_strategy": "tile"}, "'tile'"),
        ("config.json", CONFIG | {"text_config": TEXT | {"num_hidden_layers": 1}}, "its 2 layers"),
        ("config.json", CONFIG | {"norm_stats": None}, "no action statistics"),
        ("adapter_config.json", {}, "both a whole model and adapter_config.json"),
        ("preprocessor_config.json", {"tvf_normalize_params": NORMS[:1]}, "for each tower"),
        ("dataset_statistics.json", {"mine": {}}, "'mine'.* lack 'action'"),
        ("dataset_statistics.json", statistics(q01=[math.nan] * 7), "finite"),
        ("dataset_statistics.json", statistics(mask=[True]), "one length"),
        ("dataset_statistics.json", statistics(q01=[9] * 7), "exceed"),
    ],
)
def test_refusals_say_why(copy, file, content, message):
    write_json(copy / file, content)
    with pytest.raises(ModelError, match=message):
        load(copy)


@pytest.mark.parametrize("cached", [False, True])
def test_oft_on_the_hub_is_refused_before_any_download(monkeypatch, cached):
    files = ["config.json", "action_head--1_checkpoint.pt"]

    def tree(name):
        if not cached:
            raise FileNotFoundError(name)
        return [SimpleNamespace(path=file) for file in files]

    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", tree, raising=False)
    monkeypatch.setattr(repository, "list_repo_files", lambda name: [] if cached else files)
    monkeypatch.setattr(repository, "hf_hub_download", None)
    with pytest.raises(ModelError, match="OpenVLA-OFT"):
        load("someone/tuned")


def test_a_hub_name_loads(monkeypatch, folder, policy):
    files = [SimpleNamespace(path=path.name) for path in folder.iterdir()]
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda name: files, raising=False)
    monkeypatch.setattr(repository, "hf_hub_download", lambda name, file, local_files_only: folder / file)
    monkeypatch.setattr(checkpoint, "snapshot_download", lambda name, **options: folder)
    assert torch.equal(prompt(load("someone/tuned")).visual, prompt(policy).visual)


def adapter(path, base, tensors, **config):
    path.mkdir()
    plain = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    write_json(path / "adapter_config.json", plain | config)
    named = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(named, path / "adapter_model.safetensors")
    return path


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_equals_its_merged_checkpoint(oracle, controller, folder, copy, tmp_path, rslora):
    torch.manual_seed(1)
    merged, tensors = oracle.tensors(), {"projector.fc3.base_layer.bias": torch.randn(128)}
    merged["projector.fc3.bias"] = tensors["projector.fc3.base_layer.bias"]
    for name, module in oracle.named_modules():
        if isinstance(module, torch.nn.Linear):
            rank, alpha = 2 if name.endswith(".q_proj") else 4, 6 if name.startswith("projector") else 2
            down, up = (
                0.1 * torch.randn(rank, module.in_features),
                0.1 * torch.randn(module.out_features, rank),
            )
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            merged[f"{name}.weight"] = module.weight + alpha / rank ** (0.5 if rslora else 1) * up @ down
    save_file(merged, copy / "model.safetensors")
    patterns = {"rank_pattern": {"proj": 4, "q_proj": 2}, "alpha_pattern": {r"projector\.fc\d": 6}}
    tuned = adapter(tmp_path / "tuned", folder, tensors, use_rslora=rslora, **patterns)
    write_json(tuned / "dataset_statistics.json", statistics())
    with start(tuned) as ours, start(copy) as theirs:
        actions = act(ours, horizon=2, norm_key=None).actions
        assert actions == act(theirs, horizon=2).actions != act(controller, horizon=2).actions


DOWN = {"projector.fc3.lora_A.weight": torch.ones(4, 128)}
PAIR = DOWN | {"projector.fc3.lora_B.weight": torch.ones(128, 4)}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (PAIR, {"use_dora": True}, "use_dora"),
        (PAIR, {"peft_type": "IA3"}, "peft_type 'IA3'"),
        (PAIR, {"init_lora_weights": "pissa"}, "pissa"),
        (PAIR, {"r": 8}, "rank of 8"),
        (PAIR, {"lora_alpha": None}, "lora_alpha None"),
        (PAIR, {"base_model_name_or_path": None}, "no base_model_name_or_path"),
        (PAIR | {"other.lora_A.weight": torch.ones(4, 4)}, {}, "other.lora_A.weight .* matches no tensor"),
        (DOWN, {}, "only one of"),
        ({}, {}, "holds no tensors"),
    ],
)
def test_an_adapter_is_never_ignored(folder, tmp_path, tensors, config, message):
    with pytest.raises(ModelError, match=message):
        load(adapter(tmp_path / "tuned", folder, tensors, **config))


def test_a_pickled_adapter_is_refused(folder, tmp_path):
    tuned = adapter(tmp_path / "tuned", folder, PAIR)
    (tuned / "adapter_model.safetensors").rename(tuned / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        load(tuned)


def test_the_adapter_inside_an_oft_checkpoint_is_refused(folder, tmp_path):
    (tmp_path / "action_head--1_checkpoint.pt").touch()
    with pytest.raises(ModelError, match="OpenVLA-OFT"):
        load(adapter(tmp_path / "lora_adapter", folder, PAIR))

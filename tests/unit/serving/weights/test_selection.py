import pytest

from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.selection import select
from tests.support.models import spec_of

SAFETENSORS = ["config.json", "model.safetensors"]
SPLIT = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-f16.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("fields", "paths", "action", "files"),
    [
        ({}, [*SAFETENSORS, "consolidated.safetensors", "a.gguf"], "serve-safetensors", SAFETENSORS),
        ({}, ["a.gguf", "README.md"], "serve-gguf", ["a.gguf"]),
        ({"quantization": "q4_k_m"}, GGUFS + SAFETENSORS, "serve-gguf", ["m-Q4_K_M.gguf"]),
        ({"quantization": "F16"}, GGUFS, "serve-gguf", ["m.f16.gguf"]),
        ({"model": "org/repo:q6_k"}, GGUFS, "serve-gguf", SPLIT),
        ({"quantization": "q8_0"}, GGUFS + SAFETENSORS, "convert", SAFETENSORS),
        ({"backend": "llama-cpp"}, SAFETENSORS, "convert", SAFETENSORS),
        ({"backend": "llama-cpp"}, [*SAFETENSORS, "m-Q2_K.gguf"], "convert", SAFETENSORS),
    ],
)
def test_files_follow_from_the_spec(fields, paths, action, files):
    selection = select(spec_of(**fields), paths)
    assert selection.action == action
    assert selection.files == files


@pytest.mark.parametrize(
    ("tag", "chosen", "other"),
    [
        (":UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"),
        (":Q4_K_M", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
        (":ud-q4_k_m", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
        (":F16", "m-f16.gguf", "m-f16-Q4_K_M.gguf"),
        (":Q8_0", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf"),
        (":Q8_0", "m-Q8_0.gguf", "m-dflash-Q8_0.gguf"),
        (":Q8_0", "m-Q8_0.gguf", "drafts/dspark-m-Q8_0.gguf"),
        (":Q8_0", "m-MTP-Q8_0.gguf", "m-Q4_K_M.gguf"),
        (":Q8_0", "m-mtp-Q8_0.gguf", "m-mtp-Q4_K_M.gguf"),
        (":Q8_0", "m-mtp-Q8_0.gguf", "m-Q4_K_M.gguf"),
        ("", "m-MXFP4.gguf", "m-eagle3-Q8_0.gguf"),
        ("", "m-MXFP4.gguf", "eagle3-m-Q8_0.gguf"),
        ("", "m-Q4_K_M.gguf", "m-Q8_0.gguf"),
        (":latest", "m-Q8_0.gguf", "m-F16.gguf"),
    ],
)
def test_tag_tells_the_model_from_its_neighbours(tag, chosen, other):
    assert select(spec_of(model=f"org/repo{tag}"), [chosen, other]).files == [chosen]


def test_naming_one_part_of_a_split_file_gives_all():
    assert select(spec_of(), GGUFS, SPLIT[1]).files == SPLIT


@pytest.mark.parametrize(
    ("fields", "paths", "message"),
    [
        ({}, GGUFS[1:], "m-BF16.gguf, m-Q4_K_S.gguf"),
        ({}, ["1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf", "3b-Q8_0.gguf"], "1b-Q4_K_M.gguf, 3b-Q4_K_M.gguf$"),
        ({"quantization": "q8_0"}, ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"], "no Q8_0 file"),
        ({"quantization": "Q4.K.M"}, GGUFS, "no Q4.K.M file"),
        ({"quantization": "q2_k"}, GGUFS, "no Q2_K file"),
        ({"quantization": "q9"}, SAFETENSORS, "Q4_K_M"),
        ({"backend": "transformers"}, ["a.gguf"], "needs the llama-cpp backend"),
        ({}, ["config.json", "pytorch_model.bin"], "Pickled weights"),
    ],
)
def test_impossible_choice_lists_the_alternatives(fields, paths, message):
    with pytest.raises(ModelServerError, match=message):
        select(spec_of(**fields), paths)


@pytest.mark.parametrize(
    ("fields", "paths", "projector"),
    [
        ({"quantization": "Q6_K"}, [*GGUFS, "m-UD-TQ1_0.gguf"], "mmproj-f16.gguf"),
        ({"quantization": "Q4_K_M"}, [*GGUFS, "mmproj-Q8_0.gguf"], "mmproj-Q8_0.gguf"),
        ({"quantization": "F16"}, [*GGUFS, "mmproj-Q8_0.gguf"], "mmproj-f16.gguf"),
        ({"quantization": "Q4_K_M", "images": {"enabled": False}}, GGUFS, None),
        ({"model": "org/repo/b.gguf"}, ["a.gguf", "b.gguf", "mmproj-a-f16.gguf"], None),
        ({"model": "org/repo/a.gguf"}, ["a.gguf", "b.gguf", "mmproj-a-f16.gguf"], "mmproj-a-f16.gguf"),
    ],
)
def test_projector_is_found_beside_its_own_model(fields, paths, projector):
    within = fields.get("model", "").removeprefix("org/repo/")
    assert select(spec_of(**fields | {"model": "org/repo"}), paths, within).projector == projector

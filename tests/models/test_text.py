"""Text towers and prompts, against each library's own model and tokenizer."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from support import CLASSES, call_main, weights_of
from tiny_clip import write_tiny_siglip
from torch.nn.functional import normalize

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.models import has_text
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.text import Prompts, load_prompts
from fedcausal_app.planning.resolve import resolve

CPU, PHOTO = torch.device("cpu"), "a photo of a {}."


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return write_tiny_siglip(tmp_path_factory.mktemp("siglip") / "tiny")


@pytest.fixture(params=["open_clip", "hf clip", "hf siglip"])
def tower(request, clip, hf_clip, siglip):
    """A backbone's name, and a function from texts to unit vectors that is not ours."""
    if request.param == "open_clip":
        model = open_clip.create_model(f"local-dir:{clip}").eval()
        tokenizer = open_clip.get_tokenizer(f"local-dir:{clip}")
        return f"open_clip:local-dir:{clip}", lambda x: normalize(model.encode_text(tokenizer(x)))
    folder = hf_clip if request.param == "hf clip" else siglip
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def encode(texts):
        tokens = tokenizer(texts, padding="max_length", max_length=24, return_tensors="pt")
        return normalize(model.get_text_features(tokens["input_ids"]).pooler_output)

    return f"hf:local-dir:{folder}", encode


@pytest.mark.parametrize("ending", [".", "", " under glass."])
def test_context_vectors_stand_exactly_where_the_words_would(tower, ending):
    (name, encode), classes = tower, ["one", "Small_Cell of two"]
    other = load_prompts(name, True, CPU, "the small blue ink {}", classes).context()
    anchors = load_prompts(name, True, CPU, "a photo of a {}" + ending, classes).anchors(other)
    texts = [f"the small blue ink {one}{ending}" for one in ("one", "Small Cell of two")]
    assert len(other) == 4
    assert torch.allclose(anchors, encode(texts), atol=1e-5)


def test_siglips_scale_and_bias_give_its_own_logits(siglip, on_clip, domains):
    model = transformers.AutoModel.from_pretrained(siglip)
    path, name = domains / "blue/one/00.png", f"hf:local-dir:{siglip}"
    inputs = transformers.AutoProcessor.from_pretrained(siglip)(
        text=[PHOTO.format(one) for one in CLASSES],
        images=Image.open(path),
        padding="max_length",
        max_length=24,
        return_tensors="pt",
    )
    with torch.no_grad():
        theirs = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    prompts = load_prompts(name, True, CPU, PHOTO, CLASSES)
    ours = prompts.scale * theirs.image_embeds @ prompts.anchors().T + prompts.bias
    assert torch.allclose(ours, theirs.logits_per_image, atol=1e-5)
    (predicted,) = fedcausal_app.load(on_clip(method="zero-shot", backbone=name)).predict(path)
    expected = theirs.logits_per_image.log_softmax(dim=1)[0].numpy()
    assert predicted.log_probabilities == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["zero-shot", "caufed-clip", "promptfl", "fedcausal"])
def test_both_libraries_make_the_same_model_of_the_same_weights(on_clip, hf_clip, method):
    first = on_clip(method=method, rounds=1)
    second = on_clip(method=method, rounds=1, backbone=f"hf:local-dir:{hf_clip}")
    key = "head.weight" if method == "fedcausal" else "head.anchors"
    np.testing.assert_allclose(weights_of(second)[key], weights_of(first)[key], atol=1e-3)
    assert second.result["tests"]["blue"] == pytest.approx(first.result["tests"]["blue"], abs=1e-3)


def test_presets_ask_the_encoder_and_not_its_name(clip, hf_clip):
    def settings(backbone):
        flags = {"method": "fedavg", "data": "pacs", "preset": "paper", "backbone": backbone}
        return resolve(flags | {"out": "out"}).model_copy(update={"backbone": ""})

    assert settings(f"hf:local-dir:{hf_clip}") == settings(f"open_clip:local-dir:{clip}")
    assert settings(f"hf:local-dir:{hf_clip}").lr == 5e-5 != settings("cnn").lr


def test_without_a_text_tower_methods_refuse_or_say_so(hf_clip, domains, capsys, monkeypatch):
    folder = Path(shutil.copytree(hf_clip, "no tokenizer", ignore=shutil.ignore_patterns("tok*")))
    assert not has_text(f"hf:local-dir:{folder}")
    flags = "run", "--data", domains, "--backbone", f"hf:local-dir:{folder}", "--rounds", 0
    flags += "--engine", "inline", "--set", "report=false", "--set", "descriptions.one=a stroke"
    for method in ("caufed-clip", "fedcausal"):
        status, output, _ = call_main(capsys, monkeypatch, *flags, "--method", method)
        assert status == 0
        assert f"has no text tower, so {method} goes without prompts" in output
        assert "'prompt' and 'descriptions' do nothing" in output
    status, _, errors = call_main(capsys, monkeypatch, *flags, "--method", "fedclip")
    assert (status, "needs a text encoder" in errors) == (2, True)


@pytest.fixture
def coded(domains):
    """The digits, in folders whose names say nothing."""
    data = Path(shutil.copytree(domains, "coded"))
    for folder in list(data.glob("*/*")):
        folder.rename(folder.with_name({"one": "C_1", "two": "C_2", "zero": "c3.x"}[folder.name]))
    return data


def test_descriptions_and_the_template_make_the_prompts(on_clip, coded):
    expected = on_clip(method="zero-shot")
    Path("words.yaml").write_text("C_1: one\nc 2: two\nc3.x: zero\n")
    texts = {"C_1": "a one", "C_2": "a two", "c3.x": "a zero"}
    for words in (
        {"descriptions": "words.yaml"},
        {"descriptions": texts, "prompt": "a photo of {}."},
    ):
        run = on_clip(method="zero-shot", data=coded, **words)
        assert run.result["final_weights_sha256"] == expected.result["final_weights_sha256"]
        assert run.result["classes"] == ["C_1", "C_2", "c3.x"]
    Path("words.yaml").unlink()  # the run's own settings hold the words
    trained = on_clip(method="caufed-clip", data=coded, **words)
    trained = fedcausal_app.resume(trained, rounds=3, progress=False)
    assert trained.result["zero_shot"]["tests"] == expected.result["tests"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "a photo"}, "needs one {} where the class goes"),
        ({"descriptions": {"onee": "a stroke"}}, "Did you mean 'one'"),
        ({"descriptions": {"one": "two"}}, "'two' and 'two' as the same"),
        ({"descriptions": {"one": "very " * 40}}, "does not fit the text tower's 32 tokens"),
        ({"prompt": "{} in ink"}, "no words to learn"),
    ],
)
def test_prompts_that_cannot_work_are_refused(on_clip, settings, message):
    with pytest.raises(InputError, match=message):
        on_clip(method="caufed-clip", **settings)


def test_anchors_that_are_all_alike_are_refused(clip):
    tower = find_network(f"open_clip:local-dir:{clip}").build_text(pretrained=True)
    deaf = replace(tower, encode=lambda tokens: tower.encode(tokens[:1]).expand(len(tokens), -1))
    with pytest.raises(InputError, match="every class the same anchor"):
        Prompts(deaf, PHOTO, CLASSES).distinct_anchors()


def test_the_default_method_does_without_names_that_the_tokenizer_cannot_tell_apart(
    on_clip, siglip, coded
):
    result = on_clip(data=coded, backbone=f"hf:local-dir:{siglip}", rounds=0).result
    assert result["selected_round"] == 0
    assert any("Zero-shot was not scored" in text for text in result["warnings"])

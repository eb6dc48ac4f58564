from tests.support.models import tiny, weights
from tests.support.server import Server


def test_template_beside_a_gguf_file_takes_the_place_of_its_own(tmp_path):
    (tmp_path / "a.gguf").symlink_to(weights(tiny("full"), quantization="f16").path)
    (tmp_path / "a.gguf.jinja").write_text("{{ messages[-1].content }}")
    with Server(model=str(tmp_path / "a.gguf")) as server:
        assert server.chat("Hello", max_tokens=1).usage.prompt_tokens == len(server.tokenize("Hello"))
